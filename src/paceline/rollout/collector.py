"""The loop that steps environments: receive, record, decide, send."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, cast

import numpy as np

from paceline.backends.compiled.backend import CompiledNetwork
from paceline.envs import Adapter, RolloutOptions, StepError
from paceline.envs.compiled.adapter import CompiledAdapter
from paceline.envs.results import as_number, numbers_in
from paceline.envs.steps import NONE, Steps
from paceline.errors import EnvError, InputError
from paceline.policy.actor import Actor, Request, Response
from paceline.rollout.actors import Controllers, ScriptedActor, ScriptRequest, has_state
from paceline.rollout.experience import CollectStats, RolloutData
from paceline.rollout.fused import FusedDecisions, FusedLoop, empty_plan, extend_plan
from paceline.rollout.policy_set import AgentRule, EpisodeId, EpisodeRule, PolicySet, Rule
from paceline.rollout.recorder import Recorder
from paceline.rollout.tables import GONE, RESTING
from paceline.spending import spend


class Collector:
    """Steps an adapter's environments with one actor per policy. It owns the adapter."""

    def __init__(
        self, adapter: Adapter, policies: PolicySet, options: RolloutOptions, first_env: int = 0
    ) -> None:
        self.adapter, self.policies, self.options = adapter, policies, options
        self.compiled_adapter = cast(CompiledAdapter, adapter) if adapter.info.compiled else None
        self.actors = dict(policies.actors)
        self.reset_options: dict[str, Any] | None = None
        """The `options` for each environment's next reset."""
        self.episode_options = np.full(adapter.num_envs, None, object)
        self.fixed_policies: dict[tuple[int, str], str] = {}
        """Policies by environment and agent that override the map, for episodes that are being replayed."""
        self._controllers: dict[Any, Controllers] = {}
        self.stats = CollectStats()
        self.rounds = 0
        """The number of `adapter.receive` calls so far."""
        specs = list(policies.specs.values())
        adapter.configure(options)
        self.recorder = Recorder(
            specs,
            adapter.num_envs,
            dataclasses.replace(options, history_length=0)
            if adapter.info.lockstep or adapter.info.compiled
            else options,
            assign=self._assign if adapter.info.multi_agent or len(specs) > 1 else None,
            solo=not adapter.info.multi_agent,
            first_env=first_env,
            horizon=check_horizon(adapter, options.horizon),
            info_names=self.compiled_adapter.declaration.info_names if self.compiled_adapter else (),
            checks_critic_keys=adapter.info.has_critic_keys,
        )
        if self.compiled_adapter:
            agents, rule = self.compiled_adapter.declaration.agents, policies.rule
            self.recorder.fix_slots(agents, assign_once=isinstance(rule, AgentRule))
            self._plan = empty_plan(adapter.num_envs, len(agents), isinstance(rule, EpisodeRule))

    @property
    def exhausted(self) -> bool:
        """Whether the adapter has retired all its environments."""
        return bool((self.recorder.envs["phase"] == GONE).all())

    def run(self, steps: Any = None, episodes: Any = None) -> None:
        """Run until each environment has taken `steps` more steps or finished `episodes` more episodes.

        Each is a number, a number per environment, or None. Environments in lockstep cannot wait for each
        other, so they meet `steps` on average.
        """
        before = self.recorder.env_steps
        try:
            self._run(steps, episodes)
        finally:
            if self.options.purpose:
                spend(self.options.purpose, self.recorder.env_steps - before)

    def _run(self, steps: Any, episodes: Any) -> None:
        recorder, adapter, started = self.recorder, self.adapter, perf_counter()
        if adapter.lease.displaced:
            adapter.lease.renew(in_episode=not np.isin(recorder.envs["phase"], (RESTING, GONE)).all())
        together = steps is not None and adapter.info.lockstep
        goal = recorder.env_steps + steps * adapter.num_envs if together else None
        recorder.allow(None if together else steps, episodes)
        policies = [
            (index, decide, recorder.specs[index].layout.action.read_batch)
            for index, decide in enumerate(self._deciders())
        ]
        networks = self._compiled_networks()
        fused = self._fused_loop(networks) if networks and self.compiled_adapter else None
        decisions = FusedDecisions(recorder, networks) if networks and not fused else None
        self._begin_episodes()
        if fused and recorder.outstanding:
            self._record(self._receive())
        while goal is None or recorder.env_steps < goal:
            if fused and (unrecorded := self._run_fused(fused)):
                self._record(unrecorded)
                continue
            for index, decide, read_actions in policies:
                if decisions and (decided := decisions.decide(index)):
                    if len(decided[0]):
                        adapter.send(decided[0], read_actions(decided[1]))
                elif asked := recorder.request(index):
                    slots, request = asked
                    adapter.send(slots, read_actions(recorder.commit(index, slots, decide(request))))
            if not recorder.outstanding:
                break
            self._record(self._receive())
        self.stats.seconds += perf_counter() - started

    def set_rule(self, rule: Rule) -> None:
        """Change which policy plays which agent. Episodes in progress keep their policies."""
        self.policies = dataclasses.replace(self.policies, rule=rule)
        if self.compiled_adapter:
            self._plan.episodes[:] = NONE

    def cut(self, version: int = 0) -> RolloutData:
        """Take what has been collected since the last call."""
        stats, self.stats = self.stats, CollectStats()
        return dataclasses.replace(self.recorder.cut(version), stats=stats, exhausted=self.exhausted)

    def restart(self) -> None:
        """Drop what was collected and the episodes in progress. The next run begins new ones."""
        while self.recorder.outstanding and not (self.adapter.info.lockstep or self.adapter.info.multi_agent):
            self.recorder.record(self._receive())
        self.discard()

    def discard(self) -> None:
        """Do what `restart` does without waiting for any environment, as after an error within a step."""
        self.recorder.abandon(np.arange(self.adapter.num_envs))
        with suppress(EnvError):  # The invalid observation may be in the storage.
            self.cut()

    def _deciders(self) -> list[Callable[[Request], Response]]:
        """Return each policy's `decide`. The requests of a script that has a state carry its controllers."""
        policies, earlier, self._controllers = self.policies, self._controllers, {}
        # In training, other workers and the evaluations have the same script, so none gets the original.
        lends = policies.actors.keys() == policies.specs.keys()
        deciders: list[Callable[[Request], Response]] = []
        for index, spec in enumerate(self.recorder.specs):
            decide, script = self.actors[spec.name].decide, policies.actors.get(spec.name)
            if isinstance(script, ScriptedActor) and has_state(source := script.source):
                key = source if inspect.ismethod(source) else id(source)
                controllers = self._controllers.setdefault(
                    key, earlier.get(key) or Controllers(source, lends)
                )
                deciders.append(partial(self._decide_by_controllers, decide, index, controllers))
            else:
                deciders.append(decide)
        return deciders

    def _decide_by_controllers(
        self, decide: Callable[[Request], Response], policy: int, controllers: Controllers, request: Request
    ) -> Response:
        slots, envs = self.recorder.buffers[policy].filled[0], self.recorder.requested_envs(policy)
        seats = zip(envs.tolist(), self.recorder.envs["episode"][envs].tolist(), slots.tolist(), strict=True)
        columns = {name: getattr(request, name) for name in Request.__slots__}
        return decide(ScriptRequest(**columns, scripts=[controllers.get(*seat) for seat in seats]))

    def _record(self, steps: Steps) -> None:
        """Record the steps.

        Resets are received at once, so that their first observations join the next batch of requests.
        """
        while True:
            if steps.infos and self.options.log_info:
                self._count_infos(_numbers_in_infos(steps, self.options.log_info))
            if not (self.recorder.record(steps) and self._begin_episodes()):
                return
            steps = self._receive()

    def _compiled_networks(self) -> list[CompiledNetwork]:
        """Return the actors if all are compiled networks, and otherwise none."""
        actors = [self.actors[spec.name] for spec in self.recorder.specs]
        networks = [actor for actor in actors if isinstance(actor, CompiledNetwork)]
        return networks if networks == actors else []

    def _fused_loop(self, networks: Sequence[CompiledNetwork]) -> FusedLoop:
        adapter = cast(CompiledAdapter, self.adapter)
        adapter.programs.follow(slice(None), self.reset_options)
        return FusedLoop(adapter, self.recorder, networks, self._plan)

    def _run_fused(self, fused: FusedLoop) -> Steps | None:
        """Return the results that it has left for Python to record."""
        episodes, started = self.recorder.envs["episode"].copy(), perf_counter()
        extend_plan(self._plan, self.recorder, self.adapter.info.roster, self._assign)
        try:
            steps = fused.run()
        except StepError as error:
            raise self.recorder.fault(error.env, error.agent, str(error)) from None
        finally:
            self.episode_options[self.recorder.envs["episode"] != episodes] = self.reset_options
        self.stats.env_seconds += perf_counter() - started
        self._count_infos(fused.take_infos().items())
        return steps

    def _begin_episodes(self) -> int:
        envs, seeds = self.recorder.begin()
        if len(envs):
            self.episode_options[envs] = self.reset_options
            self.adapter.reset(envs, seeds, self.reset_options)
        return len(envs)

    def _receive(self) -> Steps:
        started = perf_counter()
        try:
            steps = self.adapter.receive()
        except StepError as error:
            raise self.recorder.fault(error.env, error.agent, str(error)) from None
        self.rounds += 1
        self.stats.env_seconds += perf_counter() - started
        return steps

    def _count_infos(self, totals: Iterable[tuple[str, Sequence[float]]]) -> None:
        """Add to the totals of `log_info`, from names with the sum and the count of some of their values."""
        for name, (total, count) in totals:
            if count and name in self.options.log_info:
                self.stats.add_info(name, total, int(count))

    def _assign(self, agent: str, env: int, episode: int) -> tuple[int, int]:
        policies = self.policies
        name = self.fixed_policies.get((env, agent)) or policies.rule(agent, EpisodeId(env, episode))
        policies.check(name, agent, self.adapter.layout_of(agent))
        return policies.assign(agent, name)


def _numbers_in_infos(steps: Steps, names: Sequence[str]) -> Iterator[tuple[str, Sequence[float]]]:
    """Yield each finite number that an info has under one of `names`, as a sum of one value."""
    for info in steps.infos.values():
        for name in names:
            value = dict(numbers_in(info)).get(name) if "." in name else as_number(info.get(name))
            if value is not None:
                yield name, (value, 1)


def check_horizon(adapter: Adapter, horizon: int | None) -> int | None:
    """Return the horizon for the recorder to apply. An adapter applies its own time limit itself."""
    if adapter.info.restartable:
        return horizon
    if horizon and not (adapter.info.time_limit and adapter.info.time_limit <= horizon):
        raise InputError(
            "horizon needs environments that can be reset in the middle of an episode, and these cannot. "
            "Set the environment's own time limit instead, or for a Godot game add --env-arg autoreset=false."
        )
    return None


def warm_up(policies: PolicySet, actors: Mapping[str, Actor], state_size: int = 0) -> RolloutData:
    """Load the kernels: each of the `actors` plays two steps on zeros, in an environment of its own."""
    specs = [policies.specs[name] for name in actors]
    recorder = Recorder(specs, len(specs), RolloutOptions(), assign=lambda _, env, __: (env, 0))
    steps = Steps(len(specs), recorder.storage.observations.shape[1], recorder.storage.masks.shape[1])
    steps.count, steps.env[:] = len(specs), recorder.begin()[0]
    for index, spec in enumerate(specs):
        steps.observations[index, : spec.layout.observation.width] = spec.layout.observation.blank_row()
        steps.set_state(index, np.zeros(state_size))
    for _ in range(3):
        recorder.record(steps)
        for index, actor in enumerate(actors.values()):
            if asked := recorder.request(index):
                recorder.commit(index, asked[0], actor.decide(asked[1]))
    recorder.storage.rows["external_log_prob"] = (
        True  # Makes the update run its extra forward pass for lagged data.
    )
    return recorder.cut()
