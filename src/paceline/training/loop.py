"""The training loop, wherever the steps come from: environments in workers, or simulators on the network."""

import copy
import dataclasses
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from time import perf_counter
from typing import Any, Self

from paceline.config.values import DATA, checked, table
from paceline.envs.facts import Facts
from paceline.errors import ClosedError, InputError, import_extra, suggest
from paceline.experience.episodes import Episodes
from paceline.experience.rollout import Rollout
from paceline.policy.policy import Policy
from paceline.runs.folder import RunFolder
from paceline.runs.writer import RunWriter
from paceline.signals import sigterm_raises
from paceline.training import metrics
from paceline.training.callbacks import Callback
from paceline.training.core import LearnerCore
from paceline.training.diagnostics.watch import RunWatch
from paceline.training.footprint import check_fits, estimate
from paceline.training.init_from import initial_states
from paceline.training.lineup import Lineup
from paceline.training.selfplay import next_pool, past_name
from paceline.training.standing import Standing
from paceline.training.unused_settings import unused_by_networks
from paceline.workers.pool import Pool
from paceline.workers.worker import Job

PathLike = str | os.PathLike[str]


class TrainingLoop(ABC):
    """Collect, learn, record. A subclass says where batches come from, and then calls `_open` once."""

    def __init__(
        self, core: LearnerCore, several_agents: bool, callbacks: Sequence[Callback], progress: bool
    ) -> None:
        self.config = core.config
        """The settings, with the defaults that were chosen."""
        self.metrics: dict[str, Any] = {}
        """Those of the latest update."""
        self._core, self._several_agents = core, several_agents
        self._callbacks: list[Any] = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        for callback in self._callbacks:
            if not isinstance(callback, Callback):
                raise InputError(
                    f"A callback must be an instance of paceline.Callback, not {callback!r:.60}."
                )
        if progress:
            from paceline.training.progress import Progress

            self._callbacks.append(Progress())
        self._standing = self._saved = Standing(core.states)
        self._writer: RunWriter | None = None
        self._stopping = self._closed = False

    def _add_policies(self, lineup: Lineup, facts: Facts) -> None:
        """Their memory is estimated before any is reserved."""
        core, config = self._core, self.config
        core.networks.check_names(dict.fromkeys(lineup.learning))
        architectures = {
            name: core.architecture(name, lineup.policy_map.layouts[name], facts.roster, facts.state_size)
            for name in lineup.learning
        }
        steps, agents = (config.num_envs or 1) * (config.rollout_steps or 1), facts.agents_a_step
        self._memory_bytes = check_fits(estimate(config, list(architectures.values()), steps, agents))
        for name, architecture in architectures.items():
            core.add_policy(name, architecture)
        self._standing = Standing(core.states)
        self._unused = unused_by_networks(config, architectures.values())

    @abstractmethod
    def _feed(self) -> AbstractContextManager[Pool]:
        """The batches for one call of `train`, going on from `_standing`. An empty one ends training."""

    @abstractmethod
    def _description(self) -> dict[str, Any]:
        """What a checkpoint says of the run: at least `env`, `needs`, `seats` and `frozen`."""

    def _prepared(self, rollout: Rollout) -> Rollout:
        return rollout

    def _evaluation(self, before: Standing, after: Standing) -> dict[str, Any]:
        """Metrics to add to the update's. An `eval_return` among them decides the best checkpoint."""
        return {}

    @property
    def version(self) -> int:
        return self._standing.version

    @property
    def env_steps(self) -> int:
        return self._standing.env_steps

    @property
    def out(self) -> Path | None:
        return self._writer.folder.path if self._writer else None

    @property
    def reset_options(self) -> dict[str, Any] | None:
        """Those of the last `set_reset_options`, also from before a resume."""
        return copy.deepcopy(self._standing.options)

    def train(self) -> dict[str, Any]:
        """Train until `config.steps`, a target, the time budget or `stop`. Returns the latest metrics.

        However it ends, by Ctrl-C and SIGTERM too, the last finished update is saved.
        """
        if self._closed:
            raise ClosedError("The trainer is closed.")
        if self._writer and self._writer.displaced:
            raise ClosedError(f"A newer trainer has taken over {self.out}.")
        self._stopping = False
        self._core.restore(self.version, self._standing.policies)
        with sigterm_raises(), ExitStack() as stack:
            self._hold_folder(1)
            stack.callback(self._hold_folder, -1)
            stack.callback(self._notify, "on_end")
            self._notify("on_start")
            feed = None if self._finished() else stack.enter_context(self._feed())
            stack.callback(self._save)
            self._clock = perf_counter()
            while feed and not self._finished() and self._update(feed):
                self._notify("on_update", self.metrics)
                if self._standing.passed(self.config.checkpoint_every, since=self._saved):
                    self._save()
            self._watch.finish()
        return self.metrics

    def _update(self, feed: Pool) -> bool:
        before, started = self._standing, perf_counter()
        harvests = feed.collect(self._job())
        if not harvests:
            return False
        for retired in (harvest.cursors["env"].tolist() for harvest in harvests if harvest.exhausted):
            logging.getLogger("paceline").warning(f"Environments {retired} have retired.")
        rollouts = [self._prepared(harvest.rollout) for harvest in harvests]
        if any(type(callback).on_rollout is not Callback.on_rollout for callback in self._callbacks):
            self._notify("on_rollout", Rollout.join(rollouts))
        collected = perf_counter()
        for rollout in rollouts:
            self._core.add(rollout)
        result = self._core.learn(self._core.take(), before.env_steps)
        self._core.apply(result)

        steps = sum(rollout.env_steps for rollout in rollouts)
        tallies = [harvest.tally for harvest in harvests]
        finished = Episodes.concatenate([rollout._finished for rollout in rollouts])
        timing = metrics.time_metrics(tallies, steps, collected - started, perf_counter() - collected)
        self._watch.add(rollouts, tallies)
        self._record(feed, steps, finished, result.metrics, timing | metrics.info_metrics(tallies))
        return True

    def _record(
        self, feed: Pool, steps: int, finished: Episodes, by_policy: Mapping[str, Any], more: dict[str, Any]
    ) -> None:
        before, core, now = self._standing, self._core, perf_counter()
        returns, recent = metrics.episode_metrics(finished, before.recent)
        after = before.replace(
            policies=core.states,
            version=core.version,
            env_steps=before.env_steps + steps,
            episodes=before.episodes + len(finished),
            elapsed_s=before.elapsed_s + now - self._clock,
            recent=recent,
            cursors=feed.cursors,
            pool=next_pool(before.pool, core.snapshots.values(), self.config.pool_every),
        )
        self._clock = now
        line: dict[str, Any] = {
            **{name: getattr(after, name) for name in ("version", "env_steps", "elapsed_s", "episodes")},
            **returns,
            **metrics.learning_metrics(by_policy, finished, self._several_agents),
            **more,
            "dropped_rows": sum(buffer.dropped for buffer in core.buffers.values()),
            "queue_depth": feed.waiting,
            **self._evaluation(before, after),
        }
        score = line.get("eval_return")
        if score is not None and (after.best_return is None or score >= after.best_return):
            after = after.replace(best_return=score)
            if self._writer:
                self._writer.save_best(self._checkpoint(after))
        if self._writer:
            self._writer.log(line)
        self._standing, self.metrics = after, line

    def _job(self) -> Job:
        standing = self._standing
        past = {past_name(index): snapshot for index, snapshot in enumerate(standing.pool)}
        return Job(
            self._core.snapshots | past, standing.version, self.config.rollout_steps or 1, standing.options
        )

    def _finished(self) -> bool:
        config, standing = self.config, self._standing
        training = (
            self.metrics.get("episode_return") if standing.episodes >= metrics.RECENT_EPISODES else None
        )
        reached = standing.best_return if config.eval_every else training
        return (
            self._stopping
            or standing.env_steps >= config.steps
            or (config.max_seconds is not None and standing.elapsed_s >= config.max_seconds)
            or (config.target_return is not None and reached is not None and reached >= config.target_return)
        )

    def stop(self) -> None:
        """End `train` after the update in progress. Any thread may call this."""
        self._stopping = True

    def set_reset_options(self, options: Mapping[str, Any] | None) -> None:
        """The `options` of every environment's resets from the next rollout on. Plain data only."""
        plain = None if options is None else checked("options", table(DATA), options)
        self._standing = self._standing.replace(options=plain)

    def policy(self, name: str | None = None) -> Policy:
        """A learning policy as it is now. `name` says which, where there are several."""
        policies = self._standing.policies
        if name is None and len(policies) == 1:
            (name,) = policies
        if name is None or name not in policies:
            raise InputError(f"Name one of the policies that learn, not {name!r}.{suggest(name, policies)}")
        return Policy(self._core.backends[name].network(policies[name].snapshot))

    def close(self) -> None:
        """Let go of the run folder."""
        self._closed = True
        if self._writer:
            self._writer.close()

    def __enter__(self) -> Self:
        self._hold_folder(1)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _hold_folder(self, users: int) -> None:
        if self._writer:
            self._writer.users += users

    def _open(
        self,
        out: PathLike | None,
        overwrite: bool,
        init_from: PathLike | Policy | None,
        saved: Mapping[str, Any] | None,
    ) -> None:
        """Take up the checkpoint `saved`, or begin a new run. Nothing is written before all is checked."""
        if saved:
            self._standing = Standing.from_data(saved)
        elif init_from is not None:
            self._standing = Standing(initial_states(init_from, self._core.snapshots, self.config))
        self._core.restore(self.version, self._standing.policies)
        if self.config.self_play and not saved:
            self._standing = self._standing.replace(
                pool=(*self._core.snapshots.values(),) * self.config.pool_size
            )
        self._saved = self._standing
        self._watch = RunWatch(self.config.log_info, from_scratch=init_from is None and not self.version)
        if self.config.tensorboard:
            if out is None:
                raise InputError("tensorboard writes into the run folder, so it needs out.")
            module = import_extra("paceline.training.tensorboard", "tensorboard", "TensorBoard output")
            self._callbacks.insert(0, module.TensorBoard(RunFolder(out)))
        if out is None:
            return
        self._writer = writer = RunWriter(out)
        with ExitStack() as on_failure:
            on_failure.callback(writer.close)
            if not saved:
                writer.check_free(out, overwrite)
                writer.clear()
            elif writer.folder.versions()[-1] != saved["latest"]:
                raise InputError(f"Another trainer has just written to {out}. Try again.")
            writer.begin(self.config, self._checkpoint(self._standing))
            on_failure.pop_all()
        self.metrics = (writer.folder.metrics() or [{}])[-1]

    def _checkpoint(self, standing: Standing) -> dict[str, Any]:
        return {"config": dataclasses.asdict(self.config), **self._description(), **standing.to_data()}

    def _save(self) -> None:
        standing = self._standing
        if self._writer and standing is not self._saved:
            self._writer.save(self._checkpoint(standing), self.config.keep_checkpoints)
        self._saved = standing

    def _notify(self, event: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(self, *arguments)
