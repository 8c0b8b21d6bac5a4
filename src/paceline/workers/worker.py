"""A worker: some of a run's environments with their actors. It is the same class wherever it runs."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

from paceline.backends import BackendChoice
from paceline.envs import Adapter, EnvFactory, RolloutOptions
from paceline.errors import InputError
from paceline.jit import working_clock
from paceline.policy import Network, Snapshot
from paceline.rollout.collector import Collector, warm_up
from paceline.rollout.experience import Cursors, RolloutData
from paceline.rollout.policy_set import PolicySet, Rule
from paceline.rollout.resume import episodes_begun, restore, take_cursors


@dataclass(frozen=True)
class WorkerSpec:
    """Everything needed to build a worker."""

    env_factory: EnvFactory
    policies: PolicySet
    options: RolloutOptions
    choices: Mapping[str, BackendChoice]
    """The backend of each policy that arrives as snapshots."""
    servers: Mapping[str, Any] = field(default_factory=dict)
    """Handles of the inference servers that act for policies instead of a local copy."""

    def build(self) -> "Worker":
        return Worker(self)


@dataclass(frozen=True)
class Job:
    """One rollout to collect."""

    snapshots: Mapping[str, Snapshot]
    """The snapshots that the worker does not have yet."""
    version: int
    steps: int
    reset_options: dict[str, Any] | None = None
    rule: Rule | None = None
    """From now on, which policy plays which agent in a new episode. None keeps the rule."""


class Worker:
    """Methods are called in the order below. Only `prepare` may run long without stepping an environment."""

    def __init__(self, worker_spec: WorkerSpec) -> None:
        self._spec = worker_spec
        self._networks: dict[str, Network] = {}
        self._collector: Collector | None = None

    @property
    def progress(self) -> int:
        """Changes whenever an environment steps. Any thread may read it."""
        return self._collector.adapter.progress + self._collector.rounds if self._collector else 0

    @property
    def compiled(self) -> bool:
        return bool(self._collector and self._collector.adapter.info.compiled)

    @property
    def adapter(self) -> Adapter:
        assert self._collector
        return self._collector.adapter

    def prepare(self, snapshots: Mapping[str, Snapshot]) -> None:
        """Build the networks, and load or compile the kernels by acting once on zeros."""
        self._install(snapshots)
        if self._networks:
            warm_up(self._spec.policies, self._networks)

    def start(self, envs: range, cursors: Sequence[Cursors], skipped: int = 0) -> list[str]:
        """Make the environments and bring them to their cursors, or `skipped` episodes past them.

        Returns warnings.
        """
        adapter = self._spec.env_factory.open(
            envs, self._spec.options.seed + episodes_begun(cursors) + skipped
        )
        with ExitStack() as on_failure:
            on_failure.callback(adapter.close)
            if adapter.num_envs != len(envs):
                raise InputError(
                    f"The factory made a batch of {adapter.num_envs}, but {len(envs)} are needed."
                )
            self._collector = Collector(adapter, self._spec.policies, self._spec.options, envs.start)
            on_failure.pop_all()
        return restore(self._collector, cursors, skipped)

    def collect(self, job: Job) -> RolloutData:
        collector = self._collector
        assert collector is not None
        started = working_clock()
        self._install(job.snapshots)
        collector.reset_options = job.reset_options
        if job.rule:
            collector.set_rule(job.rule)
        collector.recorder.expect((job.steps + job.steps // 8 + 4) * collector.adapter.num_envs)
        with ExitStack() as stack:
            # A client is registered only while it acts, so that an idle worker delays no batch.
            clients = {
                name: stack.enter_context(closing(each.client())) for name, each in self._spec.servers.items()
            }
            collector.actors = {**collector.policies.actors, **self._networks, **clients}
            collector.run(job.steps)
        rollout = collector.cut(job.version)
        rollout = dataclasses.replace(rollout, cursors=take_cursors(collector))
        rollout.stats.job_seconds = working_clock() - started
        return rollout

    def cancel(self) -> None:
        """End a rollout in progress at its next step. Any thread may call this."""
        if collector := self._collector:
            collector.recorder.allow(0, 0)

    def close(self) -> None:
        collector, self._collector = self._collector, None
        if collector:
            collector.adapter.close()

    def _install(self, snapshots: Mapping[str, Snapshot]) -> None:
        for name, snapshot in snapshots.items():
            if name not in self._networks:
                self._networks[name] = self._spec.choices[name].build(snapshot.architecture).network(snapshot)
            elif snapshot is not self._networks[name].snapshot:
                self._networks[name] = self._networks[name].rebuild(snapshot)
