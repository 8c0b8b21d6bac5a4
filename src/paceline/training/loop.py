"""The training loop: collect, learn, commit, evaluate, log."""

import copy
import dataclasses
import numbers
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import numpy as np

from paceline.algorithms.interface import RECENT_EPISODES, TrainState
from paceline.closing import Closeable
from paceline.config.settings import is_off_policy
from paceline.config.values import DATA, SCHEDULES, Points, checked, table
from paceline.diagnostics.health import RunWatch
from paceline.diagnostics.unused_settings import warn_of_unused
from paceline.errors import ClosedError, InputError, logger, suggest
from paceline.jit import working_clock
from paceline.policy import Policy
from paceline.rollout.experience import RolloutData
from paceline.rollout.resume import policies_in_play
from paceline.rollout.views import Rollout
from paceline.runs.folder import RunFolder
from paceline.runs.format import RunInfo, run_name
from paceline.runs.writer import RunWriter
from paceline.serialization import DamagedError
from paceline.signals import sigterm_raises, uninterrupted
from paceline.spending import spend
from paceline.training.callbacks import Callback, Progress, custom_metrics
from paceline.training.checkpoints import checkpoint_entries
from paceline.training.metrics import collection_metrics
from paceline.training.request import RunRequest
from paceline.training.setup import RunSetup
from paceline.training.sources import RolloutSource
from paceline.training.trackers import tracker_callbacks
from paceline.training.update import learn

_SECONDS_BETWEEN_CHECKPOINTS = 60.0
_SECONDS_FOR_CALLBACKS = 3.0
_BY_AGENT = ("policies", "agents", "teams")

Evaluate = Callable[[TrainState], dict[str, Any]]
"""Returns metrics of a state's policies. An `eval_return` among them decides the best checkpoint."""


class TrainingLoop(Closeable):
    """What `Trainer` and `Server` share: the state, the run folder, and the loop that advances both."""

    def __init__(
        self,
        request: RunRequest,
        run: RunSetup,
        progress: bool,
        env_name: str | None = None,
        serve: Mapping[str, Any] | None = None,
    ) -> None:
        self.config = run.config
        """The settings, with defaults filled in."""
        self._run, self._state, self._saved = run, run.first_state, run.first_state
        self._extensions = run.extensions
        self._best: TrainState | None = None
        """The state at its best, if this trainer has reached that."""
        self._saved_best: TrainState | None = None
        needs = request.required_on_resume(env_name)
        frozen = {name: network.snapshot for name, network in run.frozen.items()}
        self._info = RunInfo(
            env_name,
            needs,
            run.agent_policies,
            frozen,
            serve,
            request.parent_entry,
            opponent=run.opponent,
            parent_policies={} if serve else run.parent_policies,  # A server has no final evaluation.
        )
        self._callbacks = _callbacks(request, progress, env_name)
        self._has_callbacks = "callbacks" in needs
        self._stopping = self._closed = False
        self._writer = None if request.out is None else self._open_folder(request, request.out)
        history = self._writer.folder.metrics() if self._writer else []
        self.metrics: dict[str, Any] = history[-1] if history else {}
        """The metrics of the latest update."""
        self._logged = self.metrics
        self._watch = RunWatch(self.config, history, inherited=self._info.parent is not None)
        self._watch.final_evaluation = self._state.final_evaluation
        warn_of_unused(self.config, run.unused_settings, request.changed)

    def _train(
        self, rollout_source: AbstractContextManager[RolloutSource], evaluate: Evaluate | None
    ) -> None:
        """Run the loop. The last finished update is saved however it ends, including Ctrl-C and SIGTERM."""
        if self._closed:
            raise ClosedError("The trainer is closed.")
        self._stopping, self._dropped_rows = False, 0
        # `on_end` has a stack of its own, so that `sys.exception()` there includes a failure to save.
        with sigterm_raises(), ExitStack() as ending, ExitStack() as stack:
            if self._writer:
                ending.enter_context(self._writer.in_use())
            ending.callback(self._notify, "on_end")
            self._notify("on_start")
            collecting = stack.enter_context(ExitStack())
            source = None if self._finished() else collecting.enter_context(rollout_source)
            for backend in self._run.backends.values():
                stack.enter_context(backend.training())
            stack.callback(self._save)
            self._clock, self._saved_at = working_clock(), perf_counter()
            is_unreported = self._state.evaluation_due or self._state.callbacks_due
            if is_unreported and self.metrics.get("version") == self.version:
                self._recall_best()  # An interrupt came between the last update and its report.
                self._report(evaluate)

            while source and not self._finished() and self._advance(source):
                self._report(evaluate)
            self._save()
            collecting.close()
            self._finish()
            if self._state.final_evaluation:
                self._watch.ships_within_limit = self._state.default_checkpoint is not None
            self._watch.final_evaluation = self._state.final_evaluation
            self._watch.finish()

    def _recall_best(self) -> None:
        """If the saved best is this version, have it written again, with what the callbacks change."""
        folder = self._writer and self._writer.folder
        if self._best is None and folder and folder.best_file.exists():
            with suppress(DamagedError):
                if folder.read("best")["version"] == self.version:
                    self._best = self._extensions.as_validated(self._state)

    def _before_learning(self) -> None:
        """Called when a batch has been collected."""

    def _finish(self) -> None:
        """Called when training has ended by itself, is saved, and has closed its source."""

    def _advance(self, source: RolloutSource) -> bool:
        """Collect a batch, learn from it, and commit the result. Returns False if the source has ended."""
        started = working_clock()
        rollouts = source.collect(self._state)
        if not rollouts:
            return False
        spend("training", sum(rollout.env_steps for rollout in rollouts))
        spend("returning to the saved episodes", sum(rollout.stats.replayed_steps for rollout in rollouts))
        started += source.startup_s
        self._clock += source.startup_s
        if any(type(callback).on_rollout is not Callback.on_rollout for callback in self._callbacks):
            self._notify("on_rollout", Rollout(RolloutData.join(rollouts)))
        self._before_learning()
        collected = working_clock()
        state, metrics = learn(
            self._state, rollouts, self._run.backends, self.config, self._run.env_info.compute_reward
        )
        metrics |= collection_metrics(rollouts, collected - started, working_clock() - collected)
        self._commit(state.replace(cursors=source.cursors), metrics | {"queue_depth": source.waiting})
        return True

    def _commit(self, state: TrainState, metrics: dict[str, Any]) -> None:
        """Adopt the new state. It is then saved even if evaluation or a callback fails."""
        before, every, now = self._state, self.config.eval_every, working_clock()
        state = state.replace(
            elapsed_s=before.elapsed_s + now - self._clock,
            evaluation_due=bool(
                every and (state.passed(every, before) or state.env_steps >= self.config.steps)
            ),
            callbacks_due=True,
            reset_options=before.reset_options,  # Another thread may have set these two meanwhile.
            schedules=before.schedules,
        )
        self._clock, self._dropped_rows = now, self._dropped_rows + metrics["dropped_rows"]
        metrics |= {"elapsed_s": state.elapsed_s, "dropped_rows": self._dropped_rows}
        if not self._run.env_info.multi_agent:
            metrics = {name: each for name, each in metrics.items() if name not in _BY_AGENT}
        state, best = self._extensions.nominate(before, state, metrics)
        if best is None or not (best.version or self._info.parent):  # An untrained policy is never the best.
            best = self._best
        self._state, self._best, self.metrics = state, best, metrics

    def _report(self, evaluate: Evaluate | None) -> None:
        """Evaluate, log, call back and save."""
        is_scheduled = self._state.passed(self.config.checkpoint_every, since=self._saved)
        if self._state.evaluation_due and self._is_save_overdue:  # On a slow simulator, that may take hours.
            self._save(timed=True)
        if evaluate and self._state.evaluation_due:
            self._commit_evaluation(evaluate(self._state))
        # What a callback changes, such as a curriculum's level, belongs to this update's checkpoint.
        with uninterrupted(_SECONDS_FOR_CALLBACKS) if self._has_callbacks else nullcontext():
            self._state = self._state.replace(callbacks_due=False)
            if custom := custom_metrics(self._callbacks, self, self.metrics):
                self.metrics = self.metrics | {"custom": custom}
            self._log()
            self._notify("on_update", self.metrics)
        if (
            self._extensions.rates_versions or self._state.best_return is not None
        ):  # Any other changes too often.
            self._save_best()
        if is_scheduled or self._is_save_overdue:
            self._save(timed=not is_scheduled)

    def _commit_evaluation(self, results: Mapping[str, Any]) -> None:
        state = self._state.replace(evaluation_due=False)
        state, best = self._with_score(state, self._extensions.as_validated(state), results)
        self._state, self._best, self.metrics = state, best, self.metrics | dict(results)

    def _with_score(
        self, state: TrainState, played: TrainState, results: Mapping[str, Any]
    ) -> tuple[TrainState, TrainState | None]:
        """Return the state and the best state, given the results of an evaluation of `played`."""
        score = results.get("eval_return")
        if score is None or not self._extensions.admits(results, "eval"):
            return state, self._best
        if state.best_return is not None and score < state.best_return:
            return state, self._best
        best = self._best if self._extensions.rates_versions else played.replace(best_return=score)
        return state.replace(best_return=score), best

    @property
    def _is_save_overdue(self) -> bool:
        return perf_counter() - self._saved_at >= _SECONDS_BETWEEN_CHECKPOINTS

    def _finished(self) -> bool:
        config, state = self.config, self._state
        training = self.metrics.get("episode_return") if state.episodes >= RECENT_EPISODES else None
        if not self._extensions.admits(self.metrics, "episode"):
            training = None
        reached = state.best_return if config.eval_every else training
        return (
            self._stopping
            or state.env_steps >= config.steps
            or (config.max_seconds is not None and state.elapsed_s >= config.max_seconds)
            or (config.target_return is not None and reached is not None and reached >= config.target_return)
        )

    @property
    def version(self) -> int:
        """The number of updates so far."""
        return self._state.version

    @property
    def env_steps(self) -> int:
        """The number of environment steps collected for those updates."""
        return self._state.env_steps

    @property
    def findings(self) -> dict[str, str]:
        """What the metrics and the final evaluation show to be wrong: a message for each kind of finding."""
        return self._watch.findings

    @property
    def out(self) -> Path | None:
        """The run folder, or None."""
        return self._writer.folder.path if self._writer else None

    @property
    def reset_options(self) -> dict[str, Any] | None:
        """The options of the last `set_reset_options`. They survive a resume."""
        return copy.deepcopy(self._state.reset_options)

    def stop(self) -> None:
        """End `train` after the update in progress. Any thread may call this."""
        self._stopping = True

    def set_reset_options(self, options: Mapping[str, Any] | None) -> None:
        """Set the `options` that environments get at their resets, starting with the next rollout.

        Args:
            options: A dict of plain data (numbers, strings, lists and dicts), or None for no options. An
                array among its values becomes a list.
        """
        if isinstance(options, Mapping):
            options = {
                key: each.tolist() if isinstance(each, np.ndarray) else each for key, each in options.items()
            }
        plain = None if options is None else checked("options", table(DATA), options)
        self._state = self._state.replace(reset_options=plain)

    def set_schedule(self, name: str, value: float | Points | str) -> None:
        """Change a hyperparameter from the next update on. The change survives a resume.

        Args:
            name: "learning_rate", "clip_range" or "entropy_coef".
            value: A number, which then stays, or points of environment steps and a value, joined by lines.
        """
        points = [[0, value]] if isinstance(value, numbers.Real) else value
        if is_off_policy(self.config) and name != "learning_rate":
            raise InputError(f"With algo {self.config.algo}, only learning_rate can follow a schedule.")
        changed = checked("The schedule", SCHEDULES, {name: points})
        self._state = self._state.replace(schedules={**self._state.schedules, **changed})

    def policy(self, name: str | None = None) -> Policy:
        """Return a learning policy with its current weights, which later updates do not change.

        Args:
            name: The policy's name. Required if several policies learn.
        """
        return self._policy_in(self._state, name)

    def _policy_in(self, state: TrainState, name: str | None, is_over_limit: bool = False) -> Policy:
        snapshots = state.snapshots
        if name is None and len(snapshots) == 1:
            (name,) = snapshots
        if name is None or name not in snapshots:
            raise InputError(f"Name one of the policies that learn, not {name!r}.{suggest(name, snapshots)}")
        metadata = dataclasses.replace(
            self._info.metadata(self.config, snapshots),
            is_over_limit=is_over_limit,
            run=run_name(self.out) if self.out else None,
        )
        return Policy(self._run.backends[name].network(snapshots[name]), metadata)

    def close(self) -> None:
        """Release the run folder's lock. `train` cannot be called afterwards."""
        self._closed = True
        if self._writer:
            self._writer.close()

    def __enter__(self) -> Self:
        if self._writer:
            self._writer.users += 1
        return self

    def _open_folder(self, request: RunRequest, out: Any) -> RunWriter:
        writer = RunWriter(out)
        with ExitStack() as on_failure:
            on_failure.callback(writer.close)
            if not request.checkpoint:
                writer.make_room(request.overwrite)
            elif writer.folder.versions() != request.versions:
                raise InputError(f"Another trainer has just written to {out}. Try again.")
            else:
                self._say_where_it_resumes(writer.folder)
            writer.begin(self.config, self._entries(self._state))
            on_failure.pop_all()
        return writer

    def _say_where_it_resumes(self, folder: RunFolder) -> None:
        start = f"Resuming {folder.path} from update {self.version}, at {self.env_steps:,} steps."
        reached = max((line.get("env_steps", 0) for line in folder.metrics()), default=0)
        if reached > self.env_steps:
            logger.warning(f"{start} It had reached {reached:,}, and trains the rest again.")
        else:
            logger.info(start)

    def _entries(self, state: TrainState) -> dict[str, Any]:
        agent_policies = self._info.agent_policies or policies_in_play(state.cursors)
        info = dataclasses.replace(self._info, agent_policies=agent_policies)
        return checkpoint_entries(self.config, info, state)

    def _log(self) -> None:
        if self.metrics is self._logged:
            return
        if self._writer:
            self._writer.log(self.metrics)
        self._logged = self.metrics
        self._watch.add(self.metrics)

    def _save_best(self) -> None:
        best = self._best
        if self._writer and best and best is not self._saved_best:
            # Of the present version, it gets what callbacks have changed since, as a resume needs.
            state = self._state.replace(policies=best.policies) if best.version == self.version else best
            self._writer.save_best(self._entries(state.replace(default_checkpoint="latest")))
        self._saved_best = best

    def _save(self, timed: bool = False) -> None:
        """Save a checkpoint. It comes last, so that it is never ahead of metrics.jsonl or of `best`."""
        with uninterrupted():
            self._log()
            self._save_best()
            state = self._state
            if self._writer and state is not self._saved:
                self._writer.save(self._entries(state), self.config.keep_checkpoints, timed)
            self._saved, self._saved_at = state, perf_counter()

    def _notify(self, event: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(self, *arguments)


def _callbacks(request: RunRequest, progress: bool, env_name: str | None) -> list[Callback]:
    given = request.code.get("callbacks") or ()
    callbacks: list[Any] = list(given) if isinstance(given, Iterable) else [given]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise InputError(f"A callback must be an instance of paceline.Callback, not {callback!r:.60}.")
    callbacks = [*tracker_callbacks(request.config, request.out, env_name), *callbacks]
    return [*callbacks, Progress()] if progress else callbacks
