"""The one protocol that every kind of environment speaks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.envs.claims import Claim
from paceline.envs.infos import TRAINING_KEY, as_info, split_infos
from paceline.errors import EnvError, InputError
from paceline.experience.steps import Steps
from paceline.experience.tables import ACT, RETIRED, TERMINATED, TRUNCATED
from paceline.spaces import MASK_KEY, Array, Codec, Layout
from paceline.spaces.codec import Space


@dataclass(frozen=True)
class Wants:
    """What the sampler needs of a source besides observations, rewards and endings."""

    infos: bool = False
    state: bool = False
    horizon: int | None = None
    roster: tuple[str, ...] = ()
    seed_once: bool = False
    """Whether only an environment's first reset gets a seed, because seeding it is slow."""


class StepError(EnvError):
    """Something unusable from one environment of a source. The sampler adds the episode and the step."""

    def __init__(self, problem: object, env: int = 0, agent: str | None = None) -> None:
        super().__init__(str(problem).removesuffix("."))
        self.env, self.agent = env, agent


class Source(ABC):
    """Numbered environments that are reset and sent actions, and report back when they are ready.

    Subclass it to plug in a batched simulator, and build what `receive` returns with `report`.
    """

    lockstep = False
    """True if no environment can step until all that are in an episode have their actions."""
    restartable = True
    """False if an environment cannot be reset in the middle of an episode, or at all."""
    time_limit: int | None = None
    """The environments' own limit on an episode's length."""

    _batched = True
    """False for an adapter of separate environments, each with a reset seed of its own."""
    _multi_agent = False
    _roster: tuple[str, ...] = ()
    _wants = Wants()
    _claim: Claim | None = None
    _progress = 0
    """Rises with each environment's step, so that a slow round is not taken for a hang."""

    def __init__(self, num_envs: int, observation_space: Space, action_space: Space) -> None:
        if not isinstance(num_envs, int | np.integer) or num_envs < 1:
            raise InputError(f"num_envs must be a whole number of at least 1, not {num_envs!r:.60}.")
        self.num_envs: int = num_envs
        self._layout = Layout.of(observation_space, action_space)
        self._steps = Steps(num_envs, self._layout.observation.width, self._layout.action.logits)

    @abstractmethod
    def reset(self, envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
        """Begin a new episode in these environments. A later `receive` reports their first observations."""

    @abstractmethod
    def send(self, envs: Array, actions: Any) -> None:
        """Take these environments' actions, stacked leaf by leaf and in bounds. `envs` is reused."""

    @abstractmethod
    def receive(self) -> Steps:
        """Report on any of the environments that were reset or sent an action, waiting for at least one."""

    def close(self) -> None:  # noqa: B027 - optional
        """Release the environments."""

    def report(
        self,
        envs: Any,
        observations: Any = None,
        rewards: Any = 0.0,
        terminated: Any = False,
        truncated: Any = False,
        *,
        masks: Any = None,
        infos: Sequence[Mapping[str, Any]] | Mapping[str, Any] = (),
        actions_taken: Mapping[int, Any] | None = None,
        retired: Sequence[int] = (),
    ) -> Steps:
        """The result of `receive`, from columns with one entry for each of `envs`.

        Where an episode ended, the observation is the final one. `infos` is a dict for each, or one dict of
        such columns. `actions_taken` gives, by environment, an action that was taken in place of the
        policy's. `retired` lists further environments, which will never be reset again.
        """
        envs, retired = _as_envs(envs, "envs", self.num_envs), _as_envs(retired, "retired", self.num_envs)
        observation, action = self._layout.observation, self._layout.action
        steps, count = self._steps, len(envs)
        if len({*envs, *retired}) < count + len(retired):
            raise EnvError(f"The source reported on an environment twice in one step: {envs + retired}.")
        if not isinstance(actions_taken, Mapping | None):
            raise EnvError(f"actions_taken must be a dict by environment, not {actions_taken!r:.60}.")
        try:
            rows = np.zeros((count, observation.width), np.float32)
            if count:
                observation.write_batch(observations, rows)
            self._fill(envs, rows, *as_columns(count, rewards, terminated, truncated))
            masks = observation.mask_in(observations) if masks is None else masks
            if masks is not None and count:
                steps.set_masks(slice(count), action.encode_masks(masks, (count,)))
            for event, info in enumerate(split_infos(infos, count)):
                self._read_info(event, self._layout, None, info, masked=masks is not None)
            for env, taken in (actions_taken or {}).items():
                if env not in envs:
                    raise InputError(f"actions_taken names environment {env}, which is not in this report.")
                steps.set_taken(envs.index(env), action.encode(taken))
        except ValueError as error:
            raise StepError(error, envs[0] if count else 0) from None
        steps.reserve(count + len(retired))
        steps.count += len(retired)
        steps.env[count : steps.count], steps.reward[count : steps.count] = retired, 0
        steps.status[count : steps.count] = RETIRED
        return steps

    def _layout_of(self, agent: str) -> Layout:
        return self._layout

    def _want(self, wants: Wants) -> None:
        self._wants = wants
        self._seeded_envs: set[int] = set()

    def _reset_seed(self, env: int, seed: int) -> int | None:
        """The seed to pass to this environment's `reset`. Call it once for each reset."""
        if not self._wants.seed_once:
            return seed
        first = env not in self._seeded_envs
        self._seeded_envs.add(env)
        return seed if first else None

    def _fill(self, envs: Any, rows: Array, rewards: Any, terminated: Any, truncated: Any) -> Steps:
        steps, count = self._steps, len(envs)
        steps.clear()
        steps.count = count
        steps.env[:count], steps.reward[:count], steps.observations[:count] = envs, rewards, rows
        steps.status[:count] = np.where(terminated, TERMINATED, np.where(truncated, TRUNCATED, ACT))
        return steps

    def _read_info(self, event: int, layout: Layout, mask: Any, info: Any, masked: bool = False) -> None:
        """Take the event's mask, which `info` holds unless it is given, and whatever else `info` says.

        `info` may be anything, so callers must not ask for its truth value.
        """
        if (info := as_info(info)) is not None:
            mask = info.get(MASK_KEY) if mask is None and not masked else mask
            if TRAINING_KEY in info and not as_flag(info[TRAINING_KEY], TRAINING_KEY):
                self._steps.set_untrained(event)
            if self._wants.infos:
                self._steps.set_info(event, info)
        if mask is not None and layout.action.logits and self._steps.status[event] == ACT:
            self._steps.set_masks(event, layout.action.encode_masks(mask))


def as_reward(reward: Any) -> float:
    array = Codec.as_numbers(reward, "reward")
    if array.size != 1:
        raise InputError(f"reward must be one number, but has the shape {array.shape}.")
    return float(array.item())


def as_flag(value: Any, name: str) -> bool:
    """One truth value: a bool, 0 or 1, alone or as the only entry of a list or array. None is False."""
    if value is None or (isinstance(value, (int, np.bool_)) and int(value) in (0, 1)):
        return bool(value)
    with suppress(InputError):
        array = Codec.as_numbers(value, name)
        if array.size == 1 and array.item() in (0, 1):
            return bool(array.item())
    raise InputError(f"{name} must be True or False, not {value!r:.60}.")


def as_status(terminated: Any, truncated: Any) -> int:
    terminated, truncated = as_flag(terminated, "terminated"), as_flag(truncated, "truncated")
    return TERMINATED if terminated else TRUNCATED if truncated else ACT


def as_columns(count: int, rewards: Any, terminated: Any, truncated: Any) -> list[Array]:
    """Each as `count` numbers. It may come as a list, with further axes of length 1, or as one for all."""
    columns = []
    for name, values in (("reward", rewards), ("terminated", terminated), ("truncated", truncated)):
        array = Codec.as_numbers(values, name)
        if array.ndim and (array.size != count or count not in array.shape):
            raise InputError(f"{name} has the shape {array.shape}, but needs {(count,)}.")
        if name != "reward" and array.dtype != bool and (wrong := array != array.astype(bool)).any():
            raise InputError(f"{name} must be True or False, not {array[wrong][0]}.")
        columns.append(array.ravel() if array.ndim else np.full(count, array))
    return columns


def _as_envs(values: Any, name: str, num_envs: int) -> list[int]:
    """Environments' numbers from a list or a flat array. A mask of booleans is not taken for 0 and 1."""
    with suppress(InputError):
        array = Codec.as_numbers(values, name)
        if array.ndim == 1 and not array.size:
            return []
        if array.ndim == 1 and (array.dtype.kind in "iu" or (array.dtype.kind == "f" and _whole(array))):
            envs = array.astype(np.int64, copy=False).tolist()
            if min(envs) >= 0 and max(envs) < num_envs:
                return envs
    raise EnvError(f"{name} must be a list of whole numbers from 0 to {num_envs - 1}, not {values!r:.60}.")


def _whole(array: Array) -> bool:
    return all(value.is_integer() for value in array.tolist())


def unpack(result: Any, method: str, names: str) -> tuple[Any, ...]:
    """The result of `reset` or `step`, if it has as many parts as `names`."""
    if not isinstance(result, tuple | list) or len(result) != names.count(",") + 1:
        raise InputError(f"{method}() must return ({names}), not {result!r:.80}.")
    return tuple(result)


def close_all(envs: Sequence[Any]) -> None:
    """Close every environment, even if one of them raises."""
    with ExitStack() as stack:
        for env in envs:
            stack.callback(getattr(env, "close", lambda: None))
