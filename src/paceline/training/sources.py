"""Where the training loop gets its batches: the interface, and environments that Paceline steps itself."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol, Self

from paceline.algorithms.interface import TrainState
from paceline.backends import BackendChoice
from paceline.config import Settings
from paceline.diagnostics.unused_settings import unmet_by_workers, unused_settings, warn_of_unused
from paceline.envs import EnvInfo, RolloutOptions
from paceline.errors import logger
from paceline.inference.server import InferenceServer
from paceline.jit import working_clock
from paceline.machine import usable_cores
from paceline.policy import Policy
from paceline.rollout.experience import Cursors, RolloutData
from paceline.rollout.policy_set import reward_teams
from paceline.rollout.resume import HISTORY_LENGTH
from paceline.rollout.views import postprocess_rollout
from paceline.spending import spend
from paceline.training.environments import Environments
from paceline.training.memory import workers_that_fit
from paceline.training.request import RunRequest
from paceline.training.setup import RunSetup
from paceline.workers.group import InlineWorker
from paceline.workers.placing import compiled_worker_count, default_worker_count, open_workers
from paceline.workers.worker import Job, WorkerSpec


class RolloutSource(Protocol):
    startup_s: float
    """The part of the last `collect` in which workers started and compiled, which is not training."""

    @property
    def cursors(self) -> list[Cursors]:
        """Where the environments stood after the last `collect`."""

    @property
    def waiting(self) -> int:
        """Environment steps that are under way or collected, and not yet handed out."""

    def collect(self, state: TrainState) -> list[RolloutData]:
        """Act with the state's policies from now on, and wait for a batch. An empty one ends training."""


class EnvRollouts:
    """The `RolloutSource` of a `Trainer`. Its workers run inside a `with` block, and start from `state`."""

    def __init__(self, request: RunRequest, envs: Environments, run: RunSetup, state: TrainState) -> None:
        self._envs, self._run, self._config, self._first_state = envs, run, run.config, state
        self._postprocess: Callable[..., Any] | None = request.code.get("postprocess")
        # Warn of each unused setting once: when a run first trains, or when a resume changes it.
        first_call = state.version == run.first_state.version
        to_check = request.changed if state.version else None  # None means all.
        self._settings_to_check = to_check if first_call else ()
        self._is_evaluated_here = run.config.final_eval and request.code.get("eval_env") is None
        self._servers: dict[str, InferenceServer] = {}
        self.startup_s = 0.0

    def __enter__(self) -> Self:
        config, backends, state = self._config, self._run.backends, self._first_state
        spec = self._worker_spec()
        count = self._worker_count(spec) if config.workers is None else config.workers
        warn_of_unused(config, unused_settings(unmet_by_workers(config, count)), self._settings_to_check)
        if config.workers is None and self._run.env_info.compiled:  # Their kernels release the GIL.
            config = config.replace(worker_kind="thread")
        if config.ray or (count and config.worker_kind != "thread"):  # Other processes open their own.
            self._envs.close()
        else:
            self._envs.close_probed(inline=not (count or config.max_lag))
        on_device = any(backend.device != "cpu" for backend in backends.values())
        with ExitStack() as stack:
            if config.inference == "server" or (config.inference == "auto" and on_device and not config.ray):
                for name, snapshot in state.snapshots.items():
                    policy = Policy(backends[name].network(snapshot))
                    self._servers[name] = stack.enter_context(InferenceServer(policy))
            spec = dataclasses.replace(
                spec, servers={name: each.handle() for name, each in self._servers.items()}
            )
            self._workers = stack.enter_context(
                open_workers(spec, config, count, state.cursors, self._job(state))
            )
            self._opens_late = bool(count or config.max_lag)
            if not self._opens_late:
                self._envs.check_evaluation_opens()
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        spend("rollouts that were begun ahead", self.waiting)
        with self._resources:
            # The final evaluation goes on with them, since a simulator may open slowly, or only once.
            if self._is_evaluated_here and isinstance(self._workers, InlineWorker) and exception[0] is None:
                factory = dataclasses.replace(self._envs.factory, cache=self._envs.eval_factory.cache)
                factory.keep(self._workers.adapter, range(self._config.num_envs), self._config.seed)

    @property
    def waiting(self) -> int:
        return self._workers.waiting

    @property
    def cursors(self) -> list[Cursors]:
        return self._workers.cursors

    def collect(self, state: TrainState) -> list[RolloutData]:
        started, self.startup_s = working_clock(), 0.0
        rollouts = self._workers.collect(self._job(state))
        if self._opens_late:  # Workers open their environments with their first job.
            self._opens_late = False
            self._envs.check_evaluation_opens()
            slowest = max((rollout.stats.job_seconds for rollout in rollouts), default=0.0)
            self.startup_s = max(working_clock() - started - slowest, 0.0)
        for rollout in rollouts:
            if rollout.exhausted:
                logger.warning(f"Environments {rollout.cursors['env'].tolist()} have retired.")
        return [postprocess_rollout(rollout, self._postprocess) for rollout in rollouts]

    def _job(self, state: TrainState) -> Job:
        frozen = {name: network.snapshot for name, network in self._run.frozen.items()}
        opponents = {name: snapshot for name, (_, snapshot) in self._run.extensions.opponents(state).items()}
        snapshots = state.snapshots | opponents | frozen
        for name, server in self._servers.items():
            server.update(snapshots.pop(name))
        rule = self._run.extensions.rule(self._run.policies.rule, state)
        new_rule = None if rule is self._run.policies.rule else rule
        return Job(snapshots, state.version, self._config.rollout_steps, state.reset_options, new_rule)

    def _worker_spec(self) -> WorkerSpec:
        config, run, info = self._config, self._run, self._run.env_info
        # Workers act on the CPU, and with an MLP on the compiled backend whatever the loss is.
        device = config.device if config.worker_gpus else "cpu"
        choices = {
            name: BackendChoice(config.backend, device, each.modules) for name, each in run.backends.items()
        }
        choices |= {
            name: choices[policy] for name, (policy, _) in run.extensions.opponents(self._first_state).items()
        }
        choices |= {
            name: BackendChoice("auto", device, each.backend.modules) for name, each in run.frozen.items()
        }
        scripts = {name: actor for name, actor in run.policies.actors.items() if name not in choices}
        policies = dataclasses.replace(
            run.policies, actors=scripts, rule=run.extensions.rule(run.policies.rule, self._first_state)
        )
        if self._postprocess:  # It may look at any agent's segments.
            policies = policies.recording(True)
        options = RolloutOptions(
            seed=config.seed,
            seed_once=not config.seed_each_episode,
            horizon=config.horizon,
            roster=info.roster,
            state=bool(info.state_size),
            infos=bool(config.log_info) or config.cost_limit is not None,
            team_reward=config.team_reward,
            teams=reward_teams(config, info),
            chunk_length=config.chunk_length,
            history_length=HISTORY_LENGTH if config.seed_each_episode else 0,
            stagger=_stagger_steps(config, info),
            log_info=config.log_info,
            purpose=None,
        )
        return WorkerSpec(self._envs.factory, policies, options, choices)

    def _worker_count(self, spec: WorkerSpec) -> int:
        """Return the default number of workers.

        If results depend on the worker count, it must not depend on a timing or on the machine.
        """
        config, state = self._config, self._first_state
        if self._run.env_info.batched:
            return 1 if config.ray else 0
        if config.ray:
            return min(config.num_envs, usable_cores())
        snapshots = self._job(state).snapshots
        on_torch = any(spec.choices[name].uses_torch(each.architecture) for name, each in snapshots.items())
        if self._run.env_info.compiled:
            return 0 if on_torch or spec.policies.actors else compiled_worker_count(config)
        workers = default_worker_count(spec, config, config.steps - state.env_steps)
        networks = [each.architecture for each in state.snapshots.values()]
        workers = min(workers, workers_that_fit(config, networks, self._run.memory_bytes))
        if workers < 2:
            return 0
        if on_torch and not config.max_lag:
            logger.info(
                f"Setting workers to {workers} would be faster. On the torch backend results depend on "
                "that number, so it is not chosen automatically."
            )
            return 0
        return workers


def _stagger_steps(config: Settings, env_info: EnvInfo) -> int:
    """Return the number of steps over which first episodes should end, or 0.

    Environments that reach their time limit together give batches that each show one phase of the episode.
    Without bootstrapping, an episode that is cut short would count as one that ended there.
    """
    limit = env_info.episode_limit(config.horizon)
    is_needed = config.stagger_episodes and config.num_envs > 1 and config.rollout_steps < limit
    return limit if is_needed and env_info.restartable and config.bootstrap_truncated else 0
