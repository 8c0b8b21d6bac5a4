"""Training on environments that Paceline steps itself."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, Self

from paceline.algorithms.interface import TrainState
from paceline.config import Config
from paceline.config.defaults import SHORTEST_MEASURED_RUN
from paceline.diagnostics.algorithms import algorithm_advice
from paceline.diagnostics.environment import described
from paceline.errors import InputError, logger
from paceline.evaluation.results import Evaluation
from paceline.policy import Policy
from paceline.rollout.views import as_postprocess
from paceline.runs.folder import Which
from paceline.runs.format import read_checkpoint
from paceline.training.callbacks import Callback
from paceline.training.checkpoints import read_state
from paceline.training.datasets import with_earlier_data
from paceline.training.environments import Environments
from paceline.training.final_evaluation import best_after, choose, measure, parent_candidate, results, summary
from paceline.training.first_run import LearnerCompiler
from paceline.training.loop import TrainingLoop
from paceline.training.request import NETWORK_ARGUMENTS, PathLike, RunRequest
from paceline.training.setup import set_up
from paceline.training.sources import EnvRollouts
from paceline.training.validation import Validation
from paceline.training.warm_start import WarmStart
from paceline.workers.placing import check_placement

_CODE = ("env", "eval_env", "policy_map", "policies", "postprocess", *NETWORK_ARGUMENTS, "callbacks")


class Trainer(TrainingLoop):
    """Trains policies on an environment with PPO, IPPO, MAPPO, SAC or DQN.

    Args:
        env: A name, a factory, or a list of those with the same spaces.
        config: The hyperparameters and other settings. Default: `Config()`.
        out: The run folder, for checkpoints and metrics. With None, nothing is written.
        overwrite: Replace a run that is already in `out`.
        init_from: A run folder, a checkpoint file, a policy file or a Policy, whose weights and statistics to
            start from. The network's settings that `config` leaves out are taken from it too.
        init_checkpoint: Which of that run folder's checkpoints, as for `load`.
        dataset: For SAC and DQN, earlier episodes that fill half of every minibatch: a CSV file or a
            `CsvLog`, a Minari dataset or its id, or `Trajectory` objects.
        trust: Import what `init_from` or `eval_opponent` names, if that run is someone else's.
        progress: Show progress while training.
        callbacks: `Callback` instances, called in order.
        eval_env: The environment for evaluation, in the same forms as `env`. Default: `env`.
        policy_map: A dict from agent to policy name, or a function of the agent (and of an `EpisodeId`, if
            it takes two arguments). Default: chosen by the settings `policy_map` and `sharing`.
        policies: Policies by name. None marks one that learns. A Policy, a run folder, an Actor, a function
            of the observation or "random" is frozen.
        postprocess: A function that changes each segment in place before the update. If it takes two
            arguments, it also gets the other agents' segments of the same episode.
        encoder: Your own torch module for the encoder, or a dict of them by policy.
        actor: Your own torch module for the actor, or a dict of them by policy.
        critic: Your own torch module for the critic, or a dict of them by policy.
        loss: A function `loss(minibatch, outputs, terms)` that returns the loss terms to use, by name.
    """

    _is_training = False

    def __init__(
        self,
        env: Any,
        config: Config | None = None,
        out: PathLike | None = None,
        *,
        overwrite: bool = False,
        init_from: PathLike | Policy | None = None,
        init_checkpoint: Which = None,
        dataset: Any = None,
        trust: bool = False,
        progress: bool = False,
        callbacks: Sequence[Callback] | None = None,
        eval_env: Any = None,
        policy_map: Mapping[str, str] | Callable[..., str] | None = None,
        policies: Mapping[str, Any] | None = None,
        postprocess: Callable[..., Any] | None = None,
        encoder: Any = None,
        actor: Any = None,
        critic: Any = None,
        loss: Callable[..., Any] | None = None,
    ) -> None:
        arguments = locals()
        code = {name: arguments[name] for name in _CODE}
        parent = WarmStart.of(init_from, init_checkpoint, trust)
        self._start(RunRequest.new(config, code, out, overwrite, parent, trust), progress, dataset)
        self._envs.warn()

    @classmethod
    def resume(
        cls, run: PathLike, env: Any = None, *, progress: bool = False, trust: bool = False, **arguments: Any
    ) -> Self:
        """Resume training from a run's latest checkpoint.

        Args:
            run: The run folder.
            env: The environment. Required unless the run was trained on a name.
            progress: Show progress while training.
            trust: Import, start and contact what a run from someone else names.
            **arguments: The `Trainer` arguments that the run had and a run folder cannot hold, such as
                `callbacks` or `policy_map`, and any settings to change, such as `steps` or `workers`.

        Returns:
            A trainer. Call its `train` to continue.

        Raises:
            InputError: A required argument is missing, a setting cannot change, or a Server trained the run.
        """
        request = RunRequest.resume(run, arguments | {"env": env}, _CODE, trust)
        if request.checkpoint and request.checkpoint.info.serve:
            raise InputError(
                f"{run} was trained by simulators over the network. Resume it with paceline.Server."
            )
        trainer = cls.__new__(cls)
        trainer._start(request, progress)
        return trainer

    def _start(self, request: RunRequest, progress: bool, dataset: Any = None) -> None:
        check_placement(request.config)
        code = {**request.code, "postprocess": as_postprocess(request.code["postprocess"])}
        request = dataclasses.replace(request, code=code)
        self._compiler = LearnerCompiler(request.config)
        with ExitStack() as on_failure, self._compiler.watching():
            on_failure.callback(self._compiler.close)
            self._request, self._envs = request, Environments.inspect(request)
            on_failure.callback(self._envs.close)
            run = set_up(request, self._envs.config, self._envs.info)
            if dataset is not None:
                run = with_earlier_data(run, dataset, self._envs.factory)
            self._validation = Validation(request, run, self._envs, self._policy_in)
            super().__init__(request, run, progress, env_name=self._envs.factory.name)
            on_failure.pop_all()

    def _before_learning(self) -> None:
        self._compiler.wait()

    def train(self) -> dict[str, Any]:
        """Train until `config.steps`, `target_return` or `max_seconds` is reached, or `stop` is called.

        The last finished update is saved however training ends, including Ctrl-C and SIGTERM. If it ends
        by itself, a short evaluation then chooses the checkpoint and the way of acting that ship, and
        compares them with `init_from`. See `final_evaluation` and `findings`.

        Returns:
            The metrics of the latest update.
        """
        self._envs.close_if_from_another_thread()
        rollouts = EnvRollouts(self._request, self._envs, self._run, self._state)
        self._is_training = True
        try:
            with closing(self._envs), closing(self._compiler):
                self._evaluate_earlier_best()
                self._train(rollouts, self._validation.metrics if self.config.eval_every else None)
        finally:
            self._is_training = False
        self._suggest_algorithm()
        return self.metrics

    def close(self) -> None:
        """Close any open environments, and release the folder's lock. `train` cannot be called afterwards."""
        with closing(self._envs), closing(self._compiler):
            super().close()

    @property
    def final_evaluation(self) -> dict[str, Any] | None:
        """The measurement that ended training: its `env_steps`, `candidates` and any `parent`. Or None."""
        return copy.deepcopy(dict(self._state.final_evaluation or {})) or None

    @property
    def meets_cost_limit(self) -> bool:
        """False if there is a `cost_limit`, and no checkpoint is known to meet it."""
        default = self._state.default_checkpoint
        if self.config.cost_limit is None or default == "latest":
            return True
        return default == "best" and self._best_state() is not None

    def policy(self, name: str | None = None, *, latest: bool = False) -> Policy:
        """Return a learning policy, which later updates do not change.

        While `train` runs, it has the current weights. Afterwards it is the one that `paceline.load` gives.

        Args:
            name: The policy's name. Required if several policies learn.
            latest: Return the last weights, even if another checkpoint ships.
        """
        if latest or self._is_training or self._state.default_checkpoint == "latest":
            return self._policy_in(self._state, name)
        best = self._best_state() if self.meets_cost_limit else None
        return self._policy_in(best or self._state, name, is_over_limit=not self.meets_cost_limit)

    def evaluate(self, episodes: int | None = None, **options: Any) -> Evaluation:
        """Evaluate the policies of `policy` on the validation episodes. The opponent is `eval_opponent`.

        Args:
            episodes: The number of episodes. Default: `config.eval_episodes`.
            **options: Keyword arguments of `paceline.evaluate`. `seed`, `reset_options` and `horizon` default
                to `eval_seed`, `eval_reset_options` and the run's.
        """
        if episodes == 0:
            logger.warning(f"episodes is 0, so eval_episodes applies: playing {self.config.eval_episodes}.")
        policies = {name: self.policy(name) for name in self._state.policies}
        return self._validation.evaluate(policies, episodes or self.config.eval_episodes, options)

    def _suggest_algorithm(self) -> None:
        """At the end of a whole run, say if another algorithm would have suited it better."""
        if self.env_steps >= self.config.steps >= SHORTEST_MEASURED_RUN and "time_env" in self.metrics:
            step_seconds = self.metrics["time_env"] / self.metrics["steps_per_s"]
            if advice := algorithm_advice(self.config, self._envs.info, step_seconds):
                logger.info(advice)

    def _evaluate_earlier_best(self) -> None:
        """If a resume adds `eval_every`, score the best checkpoint, so that only a better one replaces it."""
        is_added = self.config.eval_every and "eval_every" in (self._request.changed or ())
        if is_added and self._state.best_return is None and (best := self._best_state()):
            self._state, self._best = self._with_score(self._state, best, self._validation.metrics(best))

    def _finish(self) -> None:
        """Measure what ships, and record the choice in the latest checkpoint and in the best."""
        config, state = self.config, self._state
        if state.final_evaluation or not (config.final_eval and self._envs.can_play_again):
            return
        best = self._best_state()
        parent = parent_candidate(self._run.parent_policies, config)
        try:
            candidates = measure(state, best, parent, config, partial(self._validation.play_final, state))
        except Exception as error:  # Training has succeeded, and is saved.
            logger.warning(f"The final evaluation failed, and chose nothing: {described(error)}")
            return
        if not candidates:
            return
        chosen = choose(candidates, config)
        logger.info(summary(candidates, chosen, parent, config))
        if chosen and chosen.checkpoint == "latest":
            state = chosen.state
        if chosen and best and config.cost_limit is None:
            best = best_after(chosen, best, self._extensions.rates_versions)
        state = state.replace(
            default_checkpoint=chosen.checkpoint if chosen else None,
            final_evaluation=results(candidates, chosen, parent, config),
        )
        self._state, self._best = state, best

    def _best_state(self) -> TrainState | None:
        """Return the state of the best checkpoint, which after a resume is read from the run folder."""
        if self._best is None and self.out:
            with suppress(InputError):
                self._best = self._saved_best = read_state(read_checkpoint(self.out, "best"))
        return self._best
