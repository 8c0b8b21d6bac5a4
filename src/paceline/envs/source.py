"""`Source`, which users subclass for a batched simulator, and the adapter that validates its reports."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from time import monotonic, sleep
from typing import Any, NamedTuple

import numpy as np

from paceline.envs.adapter import Adapter, EnvInfo, StepError
from paceline.envs.results import (
    SoloStates,
    as_columns,
    joint_state,
    locate_bad_env,
    read_info,
    split_infos,
    states_in_infos,
)
from paceline.envs.steps import ACT, RETIRED, TRUNCATED, Steps
from paceline.errors import EnvError, InputError, logger
from paceline.spaces import Array, Codec, Layout, ObservationOptions, Space

# A source that reports no environment is polled again at once, and after a while once a millisecond.
_SPIN_SECONDS, _POLL_SECONDS = 0.005, 0.001
_WARN_SECONDS, _GIVE_UP_SECONDS = 10.0, 600.0


class Slot(NamedTuple):
    """An agent in one environment. Agents of the same name have the same spaces."""

    env: int
    agent: str
    observation_space: Space
    action_space: Space


class AgentStep(NamedTuple):
    """One agent's result from one environment step."""

    slot: int
    status: int
    reward: float
    observation: Any
    """May be None at an ending. The agent's previous observation is then used."""
    info: Any
    episode_over: bool = False


@dataclass
class NamedAgents:
    """The agents of a `Source` that names them. This is not public yet.

    Such a source sets `_named_agents` and builds the result of `receive` with `_report_agents`. Its `reset`
    still takes environments' numbers, but `send` takes indices into `slots` and a list of actions. If every
    environment has the same one agent, it trains as a single-agent environment.
    """

    slots: list[Slot]
    agents_apart: bool = False
    godot_logits: bool | None = None
    """These two become the fields of the same names in `EnvInfo`."""
    warnings: list[str] = field(default_factory=list)
    """The adapter logs and removes these when it opens the source."""
    layouts: dict[str, Layout] = field(default_factory=dict)
    """By agent. The adapter sets them, with the run's options."""


class Source(ABC):
    """The base class for a batched simulator with one agent per environment.

    Its environments are numbered from 0. They are reset and sent actions, and report back when they are
    ready. Implement `reset`, `send` and `receive`, and build the result of `receive` with `report`.

    Args:
        num_envs: The number of environments.
        observation_space: The observation space of one environment.
        action_space: The action space of one environment.

    Attributes:
        lockstep: Set it to True if no environment can step until all that are in an episode have their
            actions.
        restartable: Set it to False if an environment cannot be reset in the middle of an episode, or at all.
        time_limit: The most steps in an episode, or None. If the source is restartable, Paceline
            truncates episodes at this length, or at a `horizon` that is shorter.
    """

    lockstep = False
    restartable = True
    time_limit: int | None = None
    _named_agents: NamedAgents | None = None

    def __init__(self, num_envs: int, observation_space: Space, action_space: Space) -> None:
        if not isinstance(num_envs, int | np.integer) or num_envs < 1:
            raise InputError(f"num_envs must be a whole number of at least 1, not {num_envs!r:.60}.")
        self.num_envs: int = num_envs
        self._space_pair = observation_space, action_space

    @cached_property
    def _layout(self) -> Layout:
        """The default layout, for a source that is used alone. An adapter replaces it with the run's."""
        return Layout.of(*self._space_pair)

    @cached_property
    def _steps(self) -> Steps:
        return Steps(self.num_envs, self._layout.observation.width, self._layout.action.logits)

    @abstractmethod
    def reset(self, envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
        """Begin a new episode in some environments. A later `receive` reports their first observations.

        Args:
            envs: The environments' numbers. Drop any action that is still pending for them.
            seeds: A seed for each of `envs`.
            options: The reset options from `set_reset_options`, or None.
        """

    @abstractmethod
    def send(self, envs: Array, actions: Any) -> None:
        """Accept an action for some environments. It may be called several times before `receive`.

        Args:
            envs: The environments' numbers. The array is reused, so copy it if you keep it.
            actions: An action for each of `envs`, within bounds and stacked as for a vector environment.
        """

    @abstractmethod
    def receive(self) -> Steps:
        """Wait until at least one environment that was reset or sent an action is ready.

        Returns:
            The result of `report` for any of the environments that are ready.
        """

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
        """Build the result of `receive` from arrays with one entry for each of `envs`.

        Args:
            envs: The numbers of the environments that are ready, each at most once.
            observations: Stacked as from a vector environment. Where an episode ended, its final observation.
            rewards: One for each environment, or one value for all.
            terminated: One flag for each environment, or one for all. It must be False after a reset.
            truncated: Like `terminated`, for episodes that a time limit ended.
            masks: An action mask for each environment, True where a choice is legal. Defaults to the
                `action_mask` entry of the observations or infos.
            infos: A dict for each environment, or one dict of arrays. It may hold a `cost`, and a `state`
                for mappo's critic.
            actions_taken: By environment number, an action that was taken in place of the policy's. That
                transition trains only the critic.
            retired: Environments, not in `envs`, that have stopped for good and will never be reset again.

        Raises:
            EnvError: An argument has the wrong shape or type, or names an environment that does not exist.
        """
        envs, retired = _as_envs(envs, "envs", self.num_envs), _as_envs(retired, "retired", self.num_envs)
        observation, action = self._layout.observation, self._layout.action
        steps = self._steps
        count = len(envs)
        if len({*envs, *retired}) < count + len(retired):
            raise EnvError(f"The source reported on an environment twice in one step: {envs + retired}.")
        if not isinstance(actions_taken, Mapping | None):
            raise EnvError(f"actions_taken must be a dict by environment, not {actions_taken!r:.60}.")
        try:
            rows = np.zeros((count, observation.width), np.float32)
            if count:
                observation.write_batch(observations, rows)
            steps.fill(envs, rows, *as_columns(count, rewards, terminated, truncated))
            masks = observation.mask_in(observations) if masks is None else masks
            if masks is not None and count:
                steps.set_masks(slice(count), action.encode_masks(masks, (count,)))
            infos = split_infos(infos, count)
            if absent := [env for env in actions_taken or () if env not in envs]:
                raise InputError(f"actions_taken names environment {absent[0]}, which is not in this report.")
        except ValueError as error:
            columns = {"rewards": rewards, "terminated": terminated, "truncated": truncated, "masks": masks}
            raise locate_bad_env(error, envs, self._layout, observations=observations, **columns) from None
        try:
            for event, info in enumerate(infos):
                read_info(steps, event, self._layout, None, info, masked=masks is not None)
            for env, taken in (actions_taken or {}).items():
                event = envs.index(env)
                steps.set_taken(event, action.encode(taken))
        except ValueError as error:
            raise StepError(error, envs[event]) from None
        steps.count += len(retired)
        steps.env[count : steps.count] = retired
        steps.reward[count : steps.count] = 0
        steps.status[count : steps.count] = RETIRED
        return steps

    def _report_agents(self, results: Sequence[AgentStep]) -> Steps:
        """`report` for named agents. An environment in `results` needs one for each agent still playing."""
        agents = self._named_agents
        steps = self._steps
        assert agents is not None
        steps.clear()
        steps.count = len(results)
        events = steps.events[["reward", "env", "slot", "status", "observed", "episode_over"]]
        for event, (slot, status, reward, observation, info, episode_over) in enumerate(results):
            env, agent = agents.slots[slot][:2]
            layout = agents.layouts[agent]
            observed = observation is not None
            events[event] = reward, env, slot, status, observed, episode_over
            try:
                if observed:
                    layout.observation.write(observation, steps.observations[event])
                read_info(steps, event, layout, layout.observation.mask_in(observation), info)
            except InputError as error:
                raise StepError(error, env, agent if len(agents.layouts) > 1 else None) from None
        return steps


class SourceAdapter(Adapter):
    """Validates a source's reports, applies its time limit, and waits while it reports nothing."""

    def __init__(self, inner: Source, options: ObservationOptions, warn_once: Callable[[str], None]) -> None:
        self._inner = inner
        self._name = type(inner).__name__
        if not hasattr(inner, "_space_pair"):
            raise InputError(
                f"{self._name}.__init__ must call "
                "super().__init__(num_envs, observation_space, action_space)."
            )
        limit = inner.time_limit
        if limit is not None and not (isinstance(limit, int | float | np.number) and limit >= 0):
            raise InputError(f"{self._name}.time_limit must be a number of steps or None, not {limit!r:.60}.")
        layout = Layout.of(*inner._space_pair, options)
        if vars(inner).get("_layout") != layout:
            inner._layout = layout
            vars(inner).pop("_steps", None)
        self.num_envs = inner.num_envs
        self.layout = inner._layout
        self.info = EnvInfo(
            time_limit=math.ceil(limit) if limit and limit < math.inf else None,
            batched=True,
            restartable=inner.restartable,
            lockstep=inner.lockstep,
        )
        self._steps = inner._steps
        self._ticks = np.zeros(self.num_envs, np.int64)
        self._empty_since: float | None = None
        self._warned_of_waiting = False
        self._states = SoloStates()
        self._agents = inner._named_agents
        if self._agents:
            self._set_up_agents(self._agents, options)
            while self._agents.warnings:
                warn_once(self._agents.warnings.pop(0))

    def _set_up_agents(self, agents: NamedAgents, options: ObservationOptions) -> None:
        spaces = {slot.agent: (slot.observation_space, slot.action_space) for slot in agents.slots}
        agents.layouts = {agent: Layout.of(*pair, options) for agent, pair in spaces.items()}
        for layout in agents.layouts.values():
            self._steps.reserve(len(agents.slots), layout.observation.width, layout.action.logits)
        self.info = replace(self.info, agents_apart=agents.agents_apart, godot_logits=agents.godot_logits)
        if len(spaces) > 1:
            self.info = replace(self.info, multi_agent=True, roster=tuple(spaces))
            self._steps.agents = {index: slot.agent for index, slot in enumerate(agents.slots)}

    def layout_of(self, agent: str) -> Layout:
        if not (self._agents and self.info.multi_agent):
            return self.layout
        if agent not in self._agents.layouts:
            raise InputError(f"The environment has no spaces for the agent {agent!r}.")
        return self._agents.layouts[agent]

    def reset(self, envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
        self._ticks[envs] = -1
        self._empty_since = None
        self._inner.reset(envs, seeds, options)

    def send(self, envs: Array, actions: Any) -> None:
        """With named agents, `envs` holds the slots of one policy's agents."""
        if self._agents:
            agent = self._agents.slots[envs[0]].agent
            actions = self._agents.layouts[agent].action.unstack(actions)
        self._inner.send(envs, actions)

    def receive(self) -> Steps:
        steps = self._inner.receive()
        if not isinstance(steps, Steps) or steps.observations.shape[1] != self._steps.observations.shape[1]:
            raise EnvError(f"{self._name}.receive() must return self.report(...), not {steps!r:.60}.")
        if not steps.count:
            self._wait()
            return steps
        self._empty_since = None
        envs = steps.env[: steps.count]
        status = steps.status[: steps.count]
        self._ticks[envs] = ticks = self._ticks[envs] + 1
        if status.any() and (unplayed := (ticks == 0) & (status != ACT) & (status != RETIRED)).any():
            raise StepError("terminated and truncated must be False after a reset", int(envs[unplayed][0]))
        if self.info.time_limit and self.info.restartable:
            status[(ticks >= self.info.time_limit) & (status == ACT)] = TRUNCATED
        if self.options.state:
            self._add_states(steps)
        return steps

    def _add_states(self, steps: Steps) -> None:
        """Set each environment's global state: the `state` in its info, or its agents' joined observations.

        With named agents a `state` in an info is not read, since it may be the next episode's.
        """
        if not self._agents:
            self._states.write(steps, states_in_infos(steps))
        elif self.info.multi_agent:
            self._join_observations(steps)

    def _join_observations(self, steps: Steps) -> None:
        codecs = {agent: self.layout_of(agent).observation for agent in self.options.roster}
        events = steps.events[["env", "slot", "observed"]][: steps.count]
        rows_by_env: dict[int, dict[str, Array]] = {}
        for event, (env, slot, observed) in enumerate(events):
            rows = rows_by_env.setdefault(int(env), {})
            if observed:
                agent = steps.agents[slot]
                rows[agent] = steps.observations[event, : self.layout_of(agent).observation.numbers]
        for env, rows in rows_by_env.items():
            steps.set_state(env, joint_state(codecs, rows))

    def _wait(self) -> None:
        if self._empty_since is None:
            self._empty_since = monotonic()
        waited = monotonic() - self._empty_since
        problem = (
            f"{self._name}.receive() has reported no environment for {waited:.0f} s. "
            "It must report each one that was reset or sent an action, and may wait until one is ready."
        )
        if waited > _GIVE_UP_SECONDS:
            raise EnvError(problem)
        if waited > _WARN_SECONDS and not self._warned_of_waiting:
            self._warned_of_waiting = True
            logger.warning(f"{problem} Giving up after {_GIVE_UP_SECONDS:g} s.")
        if waited > _SPIN_SECONDS:
            sleep(_POLL_SECONDS)


def _as_envs(values: Any, name: str, num_envs: int) -> list[int]:
    """Environments' numbers from a list or a flat array. A boolean mask is refused, not read as 0 and 1."""
    try:
        array = Codec.as_numbers(values, name)
    except InputError as error:
        raise EnvError(str(error)) from None
    whole = array.dtype.kind in "iu" or (array.dtype.kind == "f" and (array == array.round()).all())
    if array.ndim != 1 or (array.size and not whole):
        raise EnvError(f"{name} must be a list of whole numbers, not {values!r:.60}.")
    envs = array.tolist()
    if envs and (min(envs) < 0 or max(envs) >= num_envs):
        wrong = min(envs) if min(envs) < 0 else max(envs)
        raise EnvError(f"{name} names environment {wrong}, but the source has only 0 to {num_envs - 1}.")
    return array.astype(np.int64).tolist() if array.dtype.kind == "f" else envs
