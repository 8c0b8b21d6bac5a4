"""A `Source` whose environments have named agents, and its adapter."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from paceline.envs.adapter import StepError
from paceline.envs.global_state import joint_state
from paceline.envs.infos import read_info
from paceline.envs.source import Source, SourceAdapter
from paceline.envs.steps import Steps
from paceline.errors import InputError
from paceline.spaces import Array, Layout, ObservationOptions, Space


class Slot(NamedTuple):
    """An agent in one environment. Agents of the same name have the same spaces."""

    env: int
    agent: str
    observation_space: Space
    action_space: Space


class AgentStep(NamedTuple):
    slot: int
    status: int
    reward: float
    observation: Any
    """At an ending it may be None, and the agent's previous one then takes its place."""
    info: Any
    episode_over: bool = False


class AgentSource(Source):
    """`reset` takes environments' numbers, and `send` takes indices into `slots` with a list of actions.

    Build the result of `receive` with `report_agents`. If every environment has the same one agent, the
    source trains like any other.
    """

    agents_apart = False
    godot_logits: bool | None = None
    """Both as for `Adapter`."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        super().__init__(slots[-1].env + 1, slots[0].observation_space, slots[0].action_space)
        self.slots = list(slots)
        self.multi_agent = len({slot.agent for slot in slots}) > 1
        self.layouts: dict[str, Layout] = {}
        """By agent. The adapter sets them, with the run's options."""
        self.warnings: list[str] = []
        """What is added here before the end of a `reset` is logged, once in a run."""

    def report_agents(self, results: Sequence[AgentStep]) -> Steps:
        """An environment that is among `results` needs one for each agent that is still playing."""
        steps = self._steps
        steps.clear()
        steps.count = len(results)
        events = steps.events[["reward", "env", "slot", "status", "observed", "episode_over"]]
        for event, (slot, status, reward, observation, info, episode_over) in enumerate(results):
            env, agent = self.slots[slot][:2]
            layout, observed = self.layouts[agent], observation is not None
            events[event] = reward, env, slot, status, observed, episode_over
            try:
                if observed:
                    layout.observation.write(observation, steps.observations[event])
                read_info(steps, event, layout, layout.observation.mask_in(observation), info)
            except InputError as error:
                raise StepError(error, env, agent if self.multi_agent else None) from None
        return steps


class AgentSourceAdapter(SourceAdapter):
    _inner: AgentSource

    def __init__(
        self, inner: AgentSource, options: ObservationOptions, warn_once: Callable[[str], None]
    ) -> None:
        super().__init__(inner, options)
        self.multi_agent, self.agents_apart, self._warn_once = (
            inner.multi_agent,
            inner.agents_apart,
            warn_once,
        )
        self.godot_logits = inner.godot_logits
        spaces = {slot.agent: (slot.observation_space, slot.action_space) for slot in inner.slots}
        inner.layouts = {agent: Layout.of(*pair, options) for agent, pair in spaces.items()}
        for layout in inner.layouts.values():
            self._steps.reserve(len(inner.slots), layout.observation.width, layout.action.logits)
        if self.multi_agent:
            self.roster = tuple(spaces)
            self._steps.agents = {index: slot.agent for index, slot in enumerate(inner.slots)}
        self._log_warnings()

    def layout_of(self, agent: str) -> Layout:
        if not self.multi_agent:
            return self.layout
        if agent not in self._inner.layouts:
            raise InputError(f"The environment has no spaces for the agent {agent!r}.")
        return self._inner.layouts[agent]

    def reset(self, envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
        super().reset(envs, seeds, options)
        self._log_warnings()

    def send(self, envs: Array, actions: Any) -> None:
        """Here `envs` holds the slots of one policy's agents."""
        codec = self._inner.layouts[self._inner.slots[envs[0]].agent].action
        self._inner.send(envs, codec.unstack(actions))

    def _add_states(self, steps: Steps) -> None:
        """The agents' joined observations. A `state` in an info is not read: it may be the next episode's."""
        if not self.multi_agent:
            return
        codecs = {agent: self.layout_of(agent).observation for agent in self.adapter_options.roster}
        seen: dict[int, dict[str, Array]] = {}
        for event, (env, slot, observed) in enumerate(
            steps.events[["env", "slot", "observed"]][: steps.count]
        ):
            agent, rows = steps.agents[slot], seen.setdefault(int(env), {})
            if observed:
                rows[agent] = steps.observations[event, : self.layout_of(agent).observation.numbers]
        for env, rows in seen.items():
            steps.set_state(env, joint_state(codecs, rows))

    def _log_warnings(self) -> None:
        while self._inner.warnings:
            self._warn_once(self._inner.warnings.pop(0))
