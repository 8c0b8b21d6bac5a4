"""Gymnasium vector environments in all three autoreset modes, and EnvPool, with no loop over environments."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from paceline.envs.adapter import Adapter, EnvInfo, StepError
from paceline.envs.introspection import outermost_method, registered_time_limit, state_method
from paceline.envs.results import (
    STATE_KEY,
    TRAINING_KEY,
    SoloStates,
    as_columns,
    as_vector_info,
    info_of,
    locate_bad_env,
    read_info,
    unpack,
)
from paceline.envs.single import STEP_RESULT, reset_keywords
from paceline.envs.steps import COST_KEY, SUCCESS_KEY, Steps
from paceline.errors import InputError
from paceline.spaces import MASK_KEY, Array, ObservationOptions

# The values of Gymnasium's AutoresetMode, which its version 1.0 lacks.
_MODES = _NEXT_STEP, _SAME_STEP, _DISABLED = "NextStep", "SameStep", "Disabled"
# These packages' vector environments default to next-step autoreset. Gymnasium 1.0's declare no mode.
_NEXT_STEP_PACKAGES = {"gymnasium", "ale_py"}
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
_DECLARE = f'Set its metadata["autoreset_mode"] to one of {", ".join(map(repr, _MODES))}.'


class VectorAdapter(Adapter):
    """Steps all environments of a vector environment together.

    Idle environments get dummy actions, and their transitions are discarded.
    """

    def __init__(self, env: Any, options: ObservationOptions) -> None:
        self._envpool = _is_envpool(env)
        prefix = "" if self._envpool else "single_"
        count = env.config["num_envs"] if self._envpool else env.num_envs
        self._set_spaces(
            count, getattr(env, f"{prefix}observation_space"), getattr(env, f"{prefix}action_space"), options
        )
        self._env = env
        self._inner = inner = env if self._envpool else env.unwrapped
        self._mode = _NEXT_STEP if self._envpool else _autoreset_mode(env, inner)
        if self._envpool:
            if env.config["batch_size"] != count:
                raise InputError("EnvPool's batch_size must equal its num_envs. Leave batch_size out.")
            time_limit = env.config["max_episode_steps"]
        else:
            spec = getattr(getattr(inner, "envs", [inner])[0], "spec", None) or inner.spec
            time_limit = registered_time_limit(spec)
        restartable = self._mode == _DISABLED
        self.info = EnvInfo(time_limit=time_limit, batched=True, restartable=restartable, lockstep=True)
        self._mask_method = _mask_method(env, inner)
        self._wanted = np.zeros(count, bool)  # The collector waits for the environment's next episode.
        self._playing = np.zeros(count, bool)  # Its steps are reported to the collector.
        self._due = np.zeros(count, bool)  # It is playing and has no action yet.
        self._fresh = np.zeros(count, bool)  # Its current observation is an episode's first.
        self._finished = np.zeros(count, bool)  # Its current observation is an episode's last.
        self._seeds = np.zeros(count, np.int64)
        self._lengths = np.zeros(count, np.int64)
        self._options: dict[str, Any] | None = None
        self._rows = np.zeros((count, self.layout.observation.width), np.float32)
        self._masks: Array | None = None
        self._first_info: Mapping[str, Any] = {}
        self._had_integer_costs = self._had_fractional_costs = False
        self._state_reader = SoloStates()
        self._states: dict[int, Array | None] = {}
        self._actions = self.layout.action.first_legal(np.ones((count, self.layout.action.logits), bool))

    def reset(self, envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
        self._wanted[envs] = True
        self._seeds[envs] = seeds
        self._options = options
        self._playing[envs] = self._due[envs] = False
        self._lengths[envs] = 0
        if options and self._envpool:
            raise InputError("EnvPool takes no reset options. Leave them out.")
        if options and not self.info.restartable and self._playing.any():
            raise InputError(
                "Reset options cannot reach the episodes that a vector environment begins by itself. "
                "Disable its autoreset, or use single environments."
            )

    def send(self, envs: Array, actions: Any) -> None:
        rows = np.empty((len(envs), self._actions.shape[1]), np.float32)
        self.layout.action.write_batch(actions, rows)
        self._actions[envs] = rows
        self._due[envs] = False

    def receive(self) -> Steps:
        try:
            self._reset_where_needed()
            starting = self._wanted & self._fresh
            if starting.any() or self._due.any():
                steps = self._report(starting, self._rows, 0.0, False, False)
                if self._first_info and steps.keeps_infos:
                    for event, env in enumerate(np.flatnonzero(starting).tolist()):
                        steps.set_info(event, info_of(self._first_info, env, self.num_envs))
                self._first_info = {}
                return steps
            return self._step()
        except InputError as error:
            raise StepError(error) from None

    def _reset_where_needed(self) -> None:
        waiting = self._wanted & ~self._fresh
        # An episode that the environment begins by itself would not get the options.
        needs_options = bool(self._options) and not self.info.restartable and self._wanted.any()
        if needs_options or ((self._wanted.all() or not self.progress) and (waiting & ~self._finished).any()):
            seed = {} if self._envpool else {"seed": int(self._seeds[0]), **reset_keywords(self._options)}
            self._take_reset(self._env.reset(**seed), np.ones_like(waiting))
        elif self.info.restartable and (chosen := waiting | self._finished).any():
            # These resets get no seeds: not every vector environment takes a list of them.
            options = {**(self._options or {}), "reset_mask": chosen.copy()}
            self._take_reset(self._env.reset(**reset_keywords(options)), chosen)

    def _take_reset(self, result: Any, chosen: Array) -> None:
        observations, info = unpack(result, "reset", "observation, info")
        self._observe(observations, info := as_vector_info(info, self.num_envs))
        self._observe_states(info, chosen)
        self._first_info = info
        self._fresh |= chosen
        self._finished &= ~chosen

    def _step(self) -> Steps:
        action = self.layout.action
        if self._masks is not None and not self._playing.all():
            self._actions[~self._playing] = action.first_legal(self._masks[~self._playing])
        result = self._env.step(action.read_batch(self._actions.copy()))
        observations, rewards, terminated, truncated, info = unpack(result, "step", STEP_RESULT)
        try:
            rewards, terminated, truncated = as_columns(self.num_envs, rewards, terminated, truncated)
        except InputError as error:
            raise self._locate_bad_env(
                error, rewards=rewards, terminated=terminated, truncated=truncated
            ) from None
        self.progress += 1
        self._observe(observations, info := as_vector_info(info, self.num_envs))
        ended = np.logical_or(terminated, truncated)
        rows = self._rows
        final_states = self._final_states(ended, info)
        self._observe_states(info, np.ones_like(ended))
        if self._mode == _SAME_STEP:
            self._fresh = ended
            rows = self._with_final_observations(ended, info)
        else:
            self._fresh, self._finished = self._finished, ended
            if info and not info.keys().isdisjoint(_FINAL_KEYS) and ended.any():
                self._check_not_reset(ended, info)
        stepped = self._playing.copy()
        if self.options.horizon and not self.info.restartable:
            self._check_horizon(stepped, self.options.horizon)
        # With next-step autoreset, this step was the reset of those that had finished: it is no transition.
        starting = self._wanted & self._fresh & ~ended
        steps = self._report(stepped | starting, rows, np.where(stepped, rewards, 0), terminated, truncated)
        steps.states |= {env: state for env, state in final_states.items() if env in steps.states}
        self._playing &= ~ended
        self._due &= ~ended
        if info:
            self._read_infos(info, ended)
        return steps

    def _check_not_reset(self, ended: Array, info: Mapping[str, Any]) -> None:
        """Raise if `info` has a final observation that `step` did not return, as in same-step autoreset."""
        try:
            if self._with_final_observations(ended, info).tobytes() == self._rows.tobytes():
                return
        except InputError:  # The entry has that name, but is not an observation.
            return
        problem = "info holds a final observation, so the vector environment seems to reset in the same step"
        if isinstance(self._inner, SyncVectorEnv | AsyncVectorEnv):
            raise InputError(f"{problem}. The environments inside it must not reset themselves.")
        raise InputError(f"{problem}, but does not declare that autoreset mode. {_DECLARE}")

    def _check_horizon(self, stepped: Array, horizon: int) -> None:
        """Raise if an episode outlasts the horizon. A wrapper may extend episodes beyond the spec's limit."""
        self._lengths[stepped] += 1
        if self._lengths.max() > horizon:
            raise StepError(
                f"the episode has outlasted horizon={horizon}, and a vector environment that resets itself "
                "cannot be cut short. Disable its autoreset, or use single environments.",
                int(self._lengths.argmax()),
            )

    def _observe(self, observations: Any, info: Mapping[str, Any]) -> None:
        codec = self.layout.observation
        try:
            codec.write_batch(observations, self._rows)
        except InputError as error:
            raise self._locate_bad_env(error, observations=observations) from None
        masks = codec.mask_in(observations)
        known = True
        if masks is None and self._mask_method:
            masks = self._mask_method()
        elif masks is None:
            masks = info.get(MASK_KEY)
            known = info.get(f"_{MASK_KEY}", True)
        if masks is None or not self.layout.action.logits:
            self._masks = None
            return
        encode = self.layout.action.encode_masks
        gathered = isinstance(masks, np.ndarray) and masks.dtype == object  # Lists are gathered as objects.
        if gathered:
            filler = np.ones(self.layout.action.logits, bool)
            masks = [filler if mask is None else mask for mask in masks]
        try:
            encoded = np.array(list(map(encode, masks))) if gathered else masks
            self._masks = encode(encoded, (self.num_envs,)) | ~np.reshape(known, (-1, 1))
        except InputError as error:
            raise self._locate_bad_env(error, masks=masks) from None

    def _observe_states(self, info: Mapping[str, Any], chosen: Array) -> None:
        if not self.options.state:
            return
        columns = {STATE_KEY: self._state_method()} if self._state_method else info
        for env in np.flatnonzero(chosen).tolist():
            self._states[env] = self._state_reader.read(
                info_of(columns, env, self.num_envs).get(STATE_KEY), env
            )

    def _final_states(self, ended: Array, info: Mapping[str, Any]) -> dict[int, Any]:
        """Under same-step autoreset, each ended episode's state in `final_info`, else its previous one."""
        if not self.options.state or self._mode != _SAME_STEP:
            return {}
        final = as_vector_info(info.get("final_info"), self.num_envs)
        states = {}
        for env in np.flatnonzero(ended).tolist():
            given = None if self._state_method else info_of(final, env, self.num_envs).get(STATE_KEY)
            states[env] = self._states[env] if given is None else self._state_reader.read(given, env)
        return states

    @cached_property
    def _state_method(self) -> Callable[[], Any] | None:
        """A function that returns all environments' states, or None. Read this only after a reset."""
        if (method := state_method(self._env)) or not isinstance(self._inner, SyncVectorEnv):
            return method
        methods: list[Any] = [state_method(env) for env in self._inner.envs]
        return (lambda: [own_state() for own_state in methods]) if all(methods) else None

    def _locate_bad_env(self, error: InputError, **columns: Any) -> StepError:
        return locate_bad_env(error, range(self.num_envs), self.layout, **columns)

    def _with_final_observations(self, ended: Array, info: Mapping[str, Any]) -> Array:
        if not ended.any():
            return self._rows
        key = next((key for key in _FINAL_KEYS if key in info), None)
        if key is None:
            raise InputError(
                "With same-step autoreset, info must hold the final observations as 'final_obs'."
            )
        rows = self._rows.copy()
        finals = info[key]
        codec = self.layout.observation
        if isinstance(finals, list) or getattr(finals, "dtype", None) == np.object_:
            for env in np.flatnonzero(ended):
                codec.write(finals[env], rows[env])
        else:
            codec.write_batch(finals, rows)
            rows[~ended] = self._rows[~ended]
        return rows

    def _report(self, chosen: Array, rows: Array, *columns: Any) -> Steps:
        envs = np.flatnonzero(chosen)
        steps = self._steps
        steps.fill(
            envs, rows[envs], *(np.asarray(column)[envs] if np.ndim(column) else column for column in columns)
        )
        if self._masks is not None:
            steps.set_masks(slice(len(envs)), self._masks[envs])
            if self._mode == _SAME_STEP:  # The mask of one that has ended is already its next episode's.
                steps.events["masked"][: len(envs)] &= ~self._fresh[envs] | ~self._playing[envs]
        if self._states:
            for env in envs.tolist():
                if (state := self._states[env]) is not None:
                    steps.set_state(env, state)
        self._wanted &= ~chosen
        self._playing |= chosen
        self._due |= chosen
        return steps

    def _read_infos(self, info: Mapping[str, Any], ended: Array) -> None:
        final = info
        if self._mode == _SAME_STEP and "final_info" in info:
            final = as_vector_info(info["final_info"], self.num_envs)
        if self.needs_costs and isinstance(self._inner, SyncVectorEnv | AsyncVectorEnv):
            self._check_cost_types(info.get(COST_KEY), final.get(COST_KEY))
        has_results = SUCCESS_KEY in final and (self.options.horizon or ended.any())
        if self.options.infos or has_results or TRAINING_KEY in info or TRAINING_KEY in final:
            for event, env in enumerate(self._steps.env[: self._steps.count].tolist()):
                own = info_of(final if ended[env] else info, env, self.num_envs)
                try:
                    read_info(self._steps, event, self.layout, None, own, masked=True)
                except InputError as error:
                    raise StepError(error, env) from None

    def _check_cost_types(self, *columns: Any) -> None:
        """Raise if costs mix integers and fractions. Gymnasium casts them to the type of a step's first."""
        for costs in columns:
            if isinstance(costs, np.ndarray) and costs.dtype != object:
                self._had_integer_costs |= costs.dtype.kind in "biu"
                self._had_fractional_costs |= costs.dtype.kind == "f" and bool((costs % 1).any())
        if self._had_integer_costs and self._had_fractional_costs:
            raise InputError(
                f"info[{COST_KEY!r}] is sometimes an integer and sometimes a fraction, which Gymnasium's "
                "vector environments then round down. Always give a float."
            )


def _is_envpool(env: Any) -> bool:
    return any(base.__module__.startswith("envpool.") for base in type(env).__mro__)


def _autoreset_mode(env: Any, inner: Any) -> str:
    """The mode that a wrapper declares, else that of the environment beneath."""
    outer, own = ((layer.metadata or {}).get("autoreset_mode") for layer in (env, inner))
    # Some environments share one `metadata` among instances, so their attribute is more reliable.
    mode = outer if outer and outer != own else getattr(inner, "autoreset_mode", None) or own
    if not mode:
        bases = [base for base in type(inner).__mro__ if VectorEnv in base.__mro__[1:]]
        if _is_envpool(inner) or {base.__module__.partition(".")[0] for base in bases} & _NEXT_STEP_PACKAGES:
            return _NEXT_STEP
        raise InputError(
            f"The vector environment {type(inner).__name__} declares no autoreset mode, so it is not known "
            f"whether it resets in the step that ends an episode, or in the next. {_DECLARE}"
        )
    if (name := getattr(mode, "value", mode)) not in _MODES:
        raise InputError(f"The vector environment has the unknown autoreset mode {mode!r}. {_DECLARE}")
    return name


def _mask_method(env: Any, inner: Any) -> Callable[[], Any] | None:
    if method := outermost_method(env, "action_masks"):
        return method
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) and all(
        inner.call("has_wrapper_attr", "action_masks")
    ):
        return lambda: np.fromiter(inner.call("action_masks"), object)
    return None
