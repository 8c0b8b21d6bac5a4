"""Demonstrations from a function. It plays first, and then labels the states that the clone reaches.

That is DAgger (Ross, Gordon and Bagnell, 2011).
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from paceline.closing import Closeable
from paceline.envs import Adapter, EnvFactory, EnvInfo, RolloutOptions, StepError
from paceline.envs.adapter import AdapterWrapper
from paceline.envs.steps import ACT, SOLO_AGENT, Steps
from paceline.errors import InputError, suggest
from paceline.evaluation.saved_run import SavedRun
from paceline.policy import Policy
from paceline.policy.actor import Actor
from paceline.rollout.actors import Controllers, observations_for_script
from paceline.rollout.collector import Collector
from paceline.rollout.experience import RolloutData
from paceline.rollout.policy_set import look_up
from paceline.runs.loading import run_and_checkpoint
from paceline.spaces import Array, Layout
from paceline.spaces.stacking import stack_frames
from paceline.training.request import PathLike
from paceline.training.setup import RunSetup

Teacher = Callable[..., Any] | Mapping[str, Callable[..., Any]]


class PolicyTeacher:
    """A trained policy as a controller. It acts in its own way, with random numbers that follow the seed."""

    def __init__(self, policy: Policy, agent: str, seed: int) -> None:
        self._policy, self._agent = policy, agent
        self._generator = np.random.default_rng([seed, *agent.encode()])
        self.reset()

    def __deepcopy__(self, memo: Any) -> "PolicyTeacher":
        return copy.copy(self)

    def reset(self) -> None:
        self._rnn_state: Array | None = None
        self._frames: list[Any] = []

    def __call__(self, observation: Any, mask: Array) -> Any:
        architecture = self._policy.snapshot.architecture
        layout = architecture.layout
        stacked, self._frames = stack_frames(
            layout.observation, architecture.frame_stack, observation, self._frames
        )
        request = self._policy.request(
            stacked, self._rnn_state, action_mask=mask if layout.action.logits else None, agent=self._agent
        )
        request.keys[0] = self._generator.integers(2**63)
        response = self._policy.decide(request)
        self._rnn_state = None if response.memory is None else response.memory[0]
        return layout.action.unstack(layout.action.read_batch(response.actions))[0]


def teachers_from(source: Policy | PathLike, seed: int, env_info: EnvInfo, trust: bool) -> Teacher:
    """Return a teacher for each agent, from a policy or from the one that played the agent in a run."""
    saved = (
        None if isinstance(source, Policy) else SavedRun.open(*run_and_checkpoint(source, None), trust=trust)
    )
    teachers: dict[str, Any] = {}
    for agent, layout in env_info.layouts.items():
        player = saved.policies[saved.policy_of(agent)] if saved else source
        if isinstance(player, Policy):
            _check_fits(player.snapshot.architecture.layout, layout)
            player = PolicyTeacher(player, agent, seed)
        teachers[agent] = player
    return teachers if env_info.multi_agent else teachers[SOLO_AGENT]


def _check_fits(own: Layout, given: Layout) -> None:
    """A teacher may have other frames than its clone, and read fewer keys. Acting checks the shapes."""
    paths = {part.path for codec in (given.observation, given.critic) if codec for part in codec.parts}
    with_actions = Layout.of_reduced(own.observation.space, given.action.space, own.dropped, own.critic)
    if (
        own.reordering(given)
        or not with_actions.fits(own)
        or {part.path for part in own.observation.parts} - paths
    ):
        raise InputError(f"The teacher has {own}, but the environment has {given}.{own.reordering(given)}")


def function_for(teacher: Teacher, agent: str) -> Callable[..., Any]:
    function = look_up(teacher, agent) if isinstance(teacher, Mapping) else teacher
    if not callable(function):
        raise InputError(
            "teacher must be a function of the observation, or a dict of those by agent. "
            f"For the agent {agent!r} it is {function!r:.60}."
        )
    return function


def checked_teacher(teacher: Teacher, env_info: EnvInfo) -> Teacher:
    """Validate a teacher. A dict gets an entry for each agent, under the agent's own name."""
    functions = {agent: function_for(teacher, agent) for agent in env_info.layouts}
    if not isinstance(teacher, Mapping):
        return teacher
    for name in teacher:
        if env_info.knows_all_agents and not any(look_up({name: True}, agent) for agent in functions):
            raise InputError(f"teacher has an entry {name!r}, which is no agent.{suggest(name, functions)}")
    return functions


class Labeller(AdapterWrapper):
    """Has the teacher's action recorded in place of the policy's. While it `plays`, that is also taken."""

    def __init__(self, inner: Adapter, teacher: Teacher) -> None:
        super().__init__(inner)
        self.plays = True
        self._teacher, self._episodes = teacher, np.zeros(inner.num_envs, np.int64)
        self._controllers: dict[int, Controllers] = {}
        """By the id of the teacher's function."""
        self._labels: dict[int, tuple[int, Array]] = {}
        """The environment and the teacher's action, for each slot that has not had its action's result."""

    def layout_of(self, agent: str) -> Layout:
        return self._inner.layout_of(agent)

    def reset(self, envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
        self._labels = {slot: each for slot, each in self._labels.items() if each[0] not in envs}
        self._episodes[envs] += 1
        super().reset(envs, seeds, options)

    def send(self, envs: Array, actions: Any) -> None:
        if self.plays:
            codec = self.layout_of(self._steps.agents.get(envs[0], SOLO_AGENT)).action
            actions = codec.read_batch(np.array([self._labels[slot][1] for slot in envs.tolist()]))
        super().send(envs, actions)

    def receive(self) -> Steps:
        inner, steps = self._inner.receive(), self._steps
        vars(steps).update(vars(inner), taken=[])
        for event, (env, slot, status) in enumerate(
            steps.events[["env", "slot", "status"]][: steps.count].tolist()
        ):
            slot = slot if self.info.multi_agent else env
            if slot in self._labels:
                steps.set_taken(event, self._labels.pop(slot)[1])
            if status == ACT:
                self._labels[slot] = env, self._label(event, env, slot, steps.agents.get(slot, SOLO_AGENT))
        return steps

    def _label(self, event: int, env: int, slot: int, agent: str) -> Array:
        steps, layout = self._steps, self.layout_of(agent)
        function = function_for(self._teacher, agent)
        if id(function) not in self._controllers:
            self._controllers[id(function)] = Controllers(function)
        script = self._controllers[id(function)].get(env, int(self._episodes[env]), slot)
        rows = steps.observations[event : event + 1, : layout.observation.width].copy()
        masks = steps.masks[event : event + 1, : layout.action.logits] | ~steps.events["masked"][event]
        (observation,) = observations_for_script(
            layout.observation, layout.observation.read_batch(rows), masks
        )
        action = script(observation, masks[0].copy())
        try:
            label = layout.action.encode(action)
            layout.action.check_masks(masks, label[np.newaxis])
        except InputError as error:
            problem = f"The teacher returned {action!r:.60}, but {error}"
            raise StepError(problem, env, agent if self.info.multi_agent else None) from None
        return label


class CloneRollouts(Closeable):
    """One environment of each factory plays, so that a teacher with a state sees an episode in order."""

    def __init__(self, factory: EnvFactory, run: RunSetup, teacher: Teacher | None = None) -> None:
        self._labeller: Labeller | None = None

        def labelled(inner: Adapter) -> Adapter:
            self._labeller = None if teacher is None else Labeller(inner, teacher)
            return self._labeller or inner

        config = run.config
        factory = dataclasses.replace(factory, inspector=labelled)
        self._adapter = factory.open(range(len(factory.factories)), config.seed)
        self._options = RolloutOptions(
            seed=config.seed,
            horizon=config.horizon,
            seed_once=not config.seed_each_episode,
            purpose="demonstrations" if teacher else "checks",
        )
        self._policies = run.policies
        self._collector: Collector | None = None

    def collect(self, clones: Mapping[str, Actor], steps: int, teacher_plays: bool = False) -> RolloutData:
        """Play some steps. Only the rows that are `no_log_prob` have a label."""
        self._collector = self._collector or Collector(self._adapter, self._policies, self._options)
        self._collector.actors |= clones
        if self._labeller:
            self._labeller.plays = teacher_plays
        self._collector.run(-(-steps // self._adapter.num_envs))
        return self._collector.cut()

    def close(self) -> None:
        self._adapter.close()
