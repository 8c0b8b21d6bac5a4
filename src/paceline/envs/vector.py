"""Gymnasium vector environments in all three autoreset modes, and EnvPool, with no loop over environments."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from paceline.envs.single import STEP_RESULT, reset_keywords
from paceline.envs.source import Source, StepError, as_columns, unpack
from paceline.errors import InputError
from paceline.experience.steps import Steps
from paceline.spaces import MASK_KEY, Array


class VectorSource(Source):
    """All environments step together, so one that rests plays legal stand-in actions that nobody hears of."""

    lockstep = True

    def __init__(self, env: Any) -> None:
        self._envpool = any(base.__module__.startswith("envpool.") for base in type(env).__mro__)
        prefix = "" if self._envpool else "single_"
        count = env.config["num_envs"] if self._envpool else env.num_envs
        super().__init__(
            count, getattr(env, f"{prefix}observation_space"), getattr(env, f"{prefix}action_space")
        )
        self._env = env
        inner = env if self._envpool else env.unwrapped
        mode = getattr(inner, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self.restartable = self._mode == AutoresetMode.DISABLED
        if self._envpool:
            if env.config["batch_size"] != count:
                raise InputError("EnvPool's batch_size must equal its num_envs. Leave batch_size out.")
            self.time_limit = env.config["max_episode_steps"]
        else:
            spec = getattr(getattr(inner, "envs", [inner])[0], "spec", None) or inner.spec
            self.time_limit = getattr(spec, "max_episode_steps", None)
        self._ask_masks = _mask_method(env, inner)

        def flags() -> Array:
            return np.zeros(count, bool)

        self._wanted = flags()  # The sampler waits for the environment's next episode.
        self._playing = flags()  # The sampler hears of the environment's steps.
        self._due = flags()  # It is playing and has no action yet.
        self._fresh = flags()  # Its present observation is an episode's first.
        self._finished = flags()  # Its present observation is an episode's last.
        self._seeds = np.zeros(count, np.int64)
        self._options: dict[str, Any] | None = None
        self._rows = np.zeros((count, self._layout.observation.width), np.float32)
        self._masks: Array | None = None
        self._actions = self._layout.action.first_legal(np.ones((count, self._layout.action.logits), bool))

    def reset(self, envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
        self._wanted[envs], self._seeds[envs], self._options = True, seeds, options
        self._playing[envs] = self._due[envs] = False

    def send(self, envs: Array, actions: Any) -> None:
        rows = np.empty((len(envs), self._actions.shape[1]), np.float32)
        self._layout.action.write_batch(actions, rows)
        self._actions[envs], self._due[envs] = rows, False

    def receive(self) -> Steps:
        try:
            self._reset_where_needed()
            starting = self._wanted & self._fresh
            if starting.any() or self._due.any():
                return self._report(starting, self._rows, 0.0, False, False)
            return self._step()
        except InputError as error:
            raise StepError(error) from None

    def _reset_where_needed(self) -> None:
        waiting = self._wanted & ~self._fresh
        if (self._wanted.all() or not self._progress) and (waiting & ~self._finished).any():
            seed = {} if self._envpool else {"seed": int(self._seeds[0]), **reset_keywords(self._options)}
            self._take_reset(self._env.reset(**seed), np.ones_like(waiting))
        elif self.restartable and (chosen := waiting | self._finished).any():
            # One seed must do for all: not every vector environment takes a list.
            options = {**(self._options or {}), "reset_mask": chosen.copy()}
            self._take_reset(self._env.reset(**reset_keywords(options)), chosen)

    def _take_reset(self, result: Any, chosen: Array) -> None:
        observations, info = unpack(result, "reset", "observation, info")
        self._observe(observations, _as_vector_info(info))
        self._fresh |= chosen
        self._finished &= ~chosen

    def _step(self) -> Steps:
        action = self._layout.action
        if self._masks is not None and not self._playing.all():
            self._actions[~self._playing] = action.first_legal(self._masks[~self._playing])
        result = self._env.step(action.read_batch(self._actions.copy()))
        observations, *columns, info = unpack(result, "step", STEP_RESULT)
        rewards, terminated, truncated = as_columns(self.num_envs, *columns)
        self._progress += 1
        self._observe(observations, info := _as_vector_info(info))
        ended, rows = np.logical_or(terminated, truncated), self._rows
        if self._mode == AutoresetMode.SAME_STEP:
            self._fresh, rows = ended, self._with_final_observations(ended, info)
        else:
            self._fresh, self._finished = self._finished, ended
        stepped = self._playing.copy()
        # With next-step autoreset, this step was the reset of those that had finished: it is no transition.
        starting = self._wanted & self._fresh & ~ended
        steps = self._report(stepped | starting, rows, np.where(stepped, rewards, 0), terminated, truncated)
        self._playing &= ~ended
        self._due &= ~ended
        if isinstance(info, Mapping) and info:
            self._read_infos(info, ended)
        return steps

    def _observe(self, observations: Any, info: Any) -> None:
        codec = self._layout.observation
        codec.write_batch(observations, self._rows)
        masks, known = codec.mask_in(observations), True
        if masks is None and self._ask_masks:
            masks = self._ask_masks()
        elif masks is None and isinstance(info, Mapping):
            masks, known = info.get(MASK_KEY), info.get(f"_{MASK_KEY}", True)
        if masks is None or not self._layout.action.logits:
            self._masks = None
            return
        if isinstance(masks, np.ndarray) and masks.dtype == object:  # Lists are gathered as objects.
            filler = np.ones(self._layout.action.logits, bool)
            masks = np.array(
                [filler if each is None else self._layout.action.encode_masks(each) for each in masks]
            )
        self._masks = self._layout.action.encode_masks(masks, (self.num_envs,)) | ~np.reshape(known, (-1, 1))

    def _with_final_observations(self, ended: Array, info: Any) -> Array:
        if not ended.any():
            return self._rows
        if "final_obs" not in info:
            raise InputError(
                "With same-step autoreset, info must hold the final observations as 'final_obs'."
            )
        rows, finals, codec = self._rows.copy(), info["final_obs"], self._layout.observation
        if isinstance(finals, list) or getattr(finals, "dtype", None) == np.object_:
            for env in np.flatnonzero(ended):
                codec.write(finals[env], rows[env])
        else:
            codec.write_batch(finals, rows)
            rows[~ended] = self._rows[~ended]
        return rows

    def _report(self, chosen: Array, rows: Array, *columns: Any) -> Steps:
        envs = np.flatnonzero(chosen)
        steps = self._fill(
            envs, rows[envs], *(np.asarray(each)[envs] if np.ndim(each) else each for each in columns)
        )
        if self._masks is not None:
            steps.set_masks(slice(len(envs)), self._masks[envs])
        self._wanted &= ~chosen
        self._playing |= chosen
        self._due |= chosen
        return steps

    def _read_infos(self, info: Mapping[str, Any], ended: Array) -> None:
        final = info.get("final_info", {}) if self._mode == AutoresetMode.SAME_STEP else info
        if self._wants.infos or "training_enabled" in info or "training_enabled" in final:
            for event, env in enumerate(self._steps.env[: self._steps.count].tolist()):
                own = _info_of(final if ended[env] else info, env)
                self._read_info(event, self._layout, None, own, masked=True)

    def close(self) -> None:
        self._env.close()


def _as_vector_info(info: Any) -> Any:
    """A list with a dict per environment as one dict of columns. Anything else as it is."""
    if not isinstance(info, list | tuple):
        return info
    columns: dict[str, Any] = {}
    for key in {key for each in info for key in each or ()}:
        values = [(each or {}).get(key) for each in info]
        columns[key] = _as_vector_info(values) if key == "final_info" else np.fromiter(values, object)
        columns[f"_{key}"] = np.array([key in (each or ()) for each in info])
    return columns


def _info_of(info: Mapping[str, Any], env: int) -> dict[str, Any]:
    """One environment's share of a vector `info`, where `_key` says who has `key`."""
    return {
        key: _info_of(values, env)
        if isinstance(values, Mapping)
        else values[env]
        if np.ndim(values)
        else values
        for key, values in info.items()
        if not key.startswith("_") and (f"_{key}" not in info or info[f"_{key}"][env])
    }


def _mask_method(env: Any, inner: Any) -> Callable[[], Any] | None:
    for owner in (env, inner):
        if callable(method := getattr(owner, "action_masks", None)):
            return method
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) and all(
        inner.call("has_wrapper_attr", "action_masks")
    ):
        return lambda: np.fromiter(inner.call("action_masks"), object)
    return None
