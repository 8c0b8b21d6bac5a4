"""A worker: some of a run's environments with their actors. It is the same class wherever it runs."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline.backends import BackendChoice
from paceline.envs.recipe import Recipe
from paceline.errors import InputError
from paceline.experience.exchange import Actor
from paceline.experience.log import Lane
from paceline.experience.recorder import Recorder
from paceline.experience.rollout import Rollout
from paceline.experience.steps import Steps
from paceline.policy.backend import Network
from paceline.policy.snapshot import Snapshot
from paceline.sampling.collector import Collector, Plan, Tally
from paceline.sampling.replay import Cursors, restore, take_cursors


@dataclass(frozen=True)
class Blueprint:
    """All that a worker of a run is built from."""

    recipe: Recipe
    plan: Plan
    choices: Mapping[str, BackendChoice]
    """For the policies that arrive as snapshots."""
    actors: Mapping[str, Actor]
    """Scripted and random policies."""
    servers: Mapping[str, Any] = field(default_factory=dict)
    """Handles of the inference servers that act for policies instead of a local copy."""


@dataclass(frozen=True)
class Job:
    """One rollout to collect."""

    snapshots: Mapping[str, Snapshot]
    """Those that the worker does not have yet."""
    version: int
    steps: int
    options: dict[str, Any] | None = None


@dataclass(frozen=True)
class Harvest:
    """A job's result."""

    rollout: Rollout
    tally: Tally
    cursors: Cursors
    exhausted: bool = False


class Worker:
    """Its methods are called in this order. Only `prepare` may take long without an environment's step."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._networks: dict[str, Network] = {}
        self._collector: Collector | None = None

    @property
    def progress(self) -> int:
        """Changes whenever an environment steps. Any thread may read it."""
        return self._collector.source._progress + self._collector.rounds if self._collector else 0

    def prepare(self, snapshots: Mapping[str, Snapshot]) -> None:
        """Build the networks, and load or compile the kernels by acting once on zeros."""
        self._install(snapshots)
        for name, network in self._networks.items():
            layout = network.snapshot.architecture.layout
            recorder = Recorder([Lane(name, layout, network.memory_size)], 1, seed=0)
            steps = Steps(1, layout.observation.width, layout.action.logits)
            steps.count, steps.observations[0, : layout.observation.numbers] = 1, layout.observation.starts
            recorder.begin()
            recorder.record(steps)
            if asked := recorder.request(0):
                recorder.commit(0, asked[0], network.decide(asked[1]))
            recorder.cut()

    def start(self, envs: range, cursors: Sequence[Cursors], skipped: int = 0) -> list[str]:
        """Make the environments and bring them to their cursors, or `skipped` episodes past them.

        Returns warnings.
        """
        blueprint = self._blueprint
        resumed = max((int(np.max(each["episode"])) + 1 for each in cursors), default=0)
        source = blueprint.recipe.open(envs, blueprint.plan.seed + resumed + skipped)
        with ExitStack() as on_failure:
            on_failure.callback(source.close)
            if source.num_envs != len(envs):
                raise InputError(
                    f"The factory made a batch of {source.num_envs}, but {len(envs)} are needed."
                )
            self._collector = Collector(source, blueprint.plan, envs.start)
            on_failure.pop_all()
        return restore(self._collector, cursors, skipped)

    def collect(self, job: Job) -> Harvest:
        collector = self._collector
        assert collector is not None
        self._install(job.snapshots)
        collector.options = job.options
        collector.recorder.expect(2 * job.steps * collector.source.num_envs)
        with ExitStack() as stack:
            # A client is registered only while it acts, so that a resting worker holds up no batch.
            clients = {
                name: stack.enter_context(closing(each.client()))
                for name, each in self._blueprint.servers.items()
            }
            collector.actors = {**self._blueprint.actors, **self._networks, **clients}
            collector.run(job.steps)
        return Harvest(*collector.cut(job.version), take_cursors(collector), collector.exhausted)

    def cancel(self) -> None:
        """From any thread: end a rollout in progress at its next step."""
        if collector := self._collector:
            collector.recorder.allow(0, 0)

    def close(self) -> None:
        collector, self._collector = self._collector, None
        if collector:
            collector.source.close()

    def _install(self, snapshots: Mapping[str, Snapshot]) -> None:
        for name, snapshot in snapshots.items():
            if name not in self._networks:
                self._networks[name] = (
                    self._blueprint.choices[name].build(snapshot.architecture).network(snapshot)
                )
            elif snapshot is not self._networks[name].snapshot:
                self._networks[name] = self._networks[name].rebuild(snapshot)
