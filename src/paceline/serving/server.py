"""Training on simulators that connect over the network."""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from typing import Any, Self

from paceline.algorithms.interface import PolicyState, Start, TrainState
from paceline.algorithms.registry import Extensions, algorithm_of
from paceline.config import Config
from paceline.config.settings import changed, needing, usable_lag
from paceline.diagnostics.environment import Findings, check_budget, check_spaces
from paceline.errors import InputError, logger, suggest
from paceline.jit import working_clock
from paceline.policy import Network, Policy
from paceline.rollout.collector import warm_up
from paceline.rollout.experience import RolloutData
from paceline.rollout.policy_set import PolicySet, look_up, reward_teams
from paceline.runs.folder import Which
from paceline.runs.loading import run_and_checkpoint
from paceline.serving.episodes import ServedPolicies
from paceline.serving.http.listener import Listener
from paceline.serving.rollout_queue import RolloutQueue
from paceline.serving.run_server import RunServer
from paceline.serving.service import Service
from paceline.serving.settings import SERVER_SETTINGS, TOKEN_VARIABLE, ServerSettings, find_token
from paceline.serving.spaces_file import Spaces
from paceline.serving.ticks import ItemRules
from paceline.training.callbacks import Callback
from paceline.training.loop import Evaluate, TrainingLoop
from paceline.training.request import NETWORK_ARGUMENTS, PathLike, RunRequest
from paceline.training.setup import set_up
from paceline.training.update import learn
from paceline.training.warm_start import WarmStart

_NOT_FOR_SERVERS = {
    "The simulators run the episodes": [*needing("environment"), "eval_env_args"],
    'Episodes opened with "training": false are the evaluation': [
        *needing("evaluation"),
        "eval_every",
        "eval_stochastic",
    ],
    "The clients are the workers": needing("placement"),
}


class Server(TrainingLoop):
    """Trains policies for simulators on the network. Needs the `serve` extra.

    It serves requests from construction until `close`, and learns while `train` runs.

    Args:
        spaces: The path of a spaces file, or its content as a dict, in which Gymnasium spaces may be used.
        config: The settings. None gives the defaults.
        out: The run folder. With None, nothing is saved.
        overwrite: Replace a run that is already in `out`.
        init_from: What to start from, as for `Trainer`: a run folder, a file or a `Policy`.
        init_checkpoint: Which of that run folder's checkpoints, as for `load`.
        progress: Show training progress.
        callbacks: `Callback` instances to notify during training.
        encoder: Your own torch encoder, or a dict of them by policy name, as for `Trainer`.
        actor: Your own torch actor, likewise.
        critic: Your own torch critic, likewise.
        loss: Your own loss function, as for `Trainer`.
        token: The bearer token that clients must send. Default: the content of `token_file`, else the
            environment variable PACELINE_TOKEN. Any host but loopback needs one, and also `tls_cert` or
            `trusted_network`.
        **settings: The server flags of `paceline serve`, such as `port=0` or `episode_timeout=60`.

    Raises:
        InputError: An argument is invalid, a setting does not apply to a server, or the port is unavailable.
    """

    def __init__(
        self,
        spaces: PathLike | Mapping[str, Any],
        config: Config | None = None,
        out: PathLike | None = None,
        *,
        overwrite: bool = False,
        init_from: PathLike | Policy | None = None,
        init_checkpoint: Which = None,
        progress: bool = False,
        callbacks: Sequence[Callback] | None = None,
        encoder: Any = None,
        actor: Any = None,
        critic: Any = None,
        loss: Callable[..., Any] | None = None,
        token: str | None = None,
        **settings: Any,
    ) -> None:
        code = {"encoder": encoder, "actor": actor, "critic": critic, "loss": loss, "callbacks": callbacks}
        request = RunRequest.new(config, code, out, overwrite, WarmStart.of(init_from, init_checkpoint))
        parsed = Spaces.of(spaces, request.config)
        self._start(request, parsed, ServerSettings.of(settings), token, progress)
        self._warn_about(parsed)

    @classmethod
    def resume(
        cls,
        run: PathLike,
        *,
        progress: bool = False,
        token: str | None = None,
        trust: bool = False,
        **arguments: Any,
    ) -> Self:
        """Resume a served run from its latest checkpoint, with the port and the limits that it had.

        No other server setting is read from the run folder, because a folder must not control access.

        Args:
            run: The run folder.
            progress: Show training progress.
            token: The bearer token, as for `Server`. A run that was served with a token needs one again.
            trust: Import and contact what a run from someone else names.
            **arguments: The modules, loss and callbacks that the run was trained with, and any settings or
                server settings to change.

        Raises:
            InputError: The run was not trained by a server, or something that it needs is not given.
        """
        settings = {name: arguments.pop(name) for name in SERVER_SETTINGS & arguments.keys()}
        request = RunRequest.resume(run, arguments, (*NETWORK_ARGUMENTS, "callbacks"), trust)
        saved = request.checkpoint and request.checkpoint.info.serve
        if not saved:
            raise InputError(f"{run} was trained on an environment. Resume it with paceline.Trainer.")
        if saved["guarded"] and not find_token(token, settings.get("token_file")):
            raise InputError(
                f"{run} was served with a token. Give one again, by {TOKEN_VARIABLE} or a token file."
            )
        server, kept = cls.__new__(cls), _saved_part(ServerSettings.of(saved["settings"]))
        server._start(
            request,
            Spaces.of(saved["spaces"], request.config),
            ServerSettings.of(kept | settings),
            token,
            progress,
        )
        return server

    @staticmethod
    def load(
        run: PathLike,
        *,
        checkpoint: Which = None,
        watch: bool = False,
        token: str | None = None,
        **settings: Any,
    ) -> RunServer:
        """Serve any run's policies, without training.

        Args:
            run: A run folder, `RUN@CHECKPOINT`, a checkpoint file or a policy file.
            checkpoint: Which checkpoint, as for `load`.
            watch: Load each new latest or best checkpoint as it appears, or the file when it is replaced.
            token: The bearer token, as for `Server`.
            **settings: Server settings, as for `Server`.

        Returns:
            A running server with `url`, `version`, `wait()` and `close()`. It is a context manager.
        """
        if "max_wait" in settings:
            logger.warning("max_wait has no effect: a server that does not train has no learner to wait for.")
        return RunServer(*run_and_checkpoint(run, checkpoint), watch, ServerSettings.of(settings), token)

    @property
    def url(self) -> str:
        """The address that clients connect to, with the port that was bound."""
        return self._listener.url

    def train(self) -> dict[str, Any]:
        """Train until `config.steps`, the target return, the time budget or `stop`.

        Afterwards the server keeps serving the last saved version.

        Returns:
            The metrics of the latest update.
        """
        with self._training:
            try:
                self._queue.reopen(self.version)
                self._train(nullcontext(self._queue), None)
            finally:
                self._publish(self._state)  # From now on, serve the version that was saved.
                self._queue.close()
                self._evaluations.stop()
                if not self._closed:
                    self._keep_best_played()  # Episodes may have ended since the last update.
                    self._save()
        return self.metrics

    def set_reset_options(self, options: Mapping[str, Any] | None) -> None:
        """Refuse any options, since the simulators reset their own episodes.

        Args:
            options: None, or an empty dict.
        """
        if options:
            raise InputError("A server takes no reset options: the simulators reset their own episodes.")

    def wait(self) -> None:
        """Block until another thread closes the server, or until Ctrl-C."""
        self._listener.wait_until_closed()

    def close(self) -> None:
        """Stop listening, wait for a running `train` to save, and release the run folder."""
        self.stop()
        self._listener.close()
        with self._training:
            self._resources.close()

    def _start(
        self, request: RunRequest, spaces: Spaces, settings: ServerSettings, token: str | None, progress: bool
    ) -> None:
        _check_settings(request.config)
        run = set_up(request, request.config, spaces.env_info(request.config), acts_while_learning=True)
        config = run.config
        with ExitStack() as stack:
            self._listener = listener = stack.enter_context(closing(Listener(settings, token)))
            settings = dataclasses.replace(settings, port=listener.port)
            serve = {
                "spaces": spaces.to_data(),
                "settings": _saved_part(settings),
                "guarded": listener.guarded,
            }
            super().__init__(request, run, progress, serve=serve)
            super().__enter__()  # The server is in use from now on, so no newer trainer may take its folder.
            stack.callback(super().close)

            rule = (
                run.extensions.rule(run.policies.rule, self._state)
                if config.self_play
                else lambda agent, _: self._policy_name(agent)
            )
            policies = dataclasses.replace(
                run.policies, rule=rule, actors=run.policies.actors | self._networks(self._state)
            )
            self._policies = ServedPolicies(
                policies, self._policy_name, self.version, list(run.env_info.layouts)
            )
            self._warm_up(policies)
            self._queue = RolloutQueue(
                config.batch_steps,
                config.max_lag,
                usable_lag(config),
                self.version,
                self._publish,
                self._should_stop,
            )
            self._service = Service(self._item_rules(spaces, settings), config, self._queue)
            self._evaluations = self._service.batcher.evaluations
            self._publish(self._state)
            listener.start(self._service, lambda: self.metrics)
            self._training, self._resources = threading.RLock(), stack.pop_all()

    def _warn_about(self, spaces: Spaces) -> None:
        findings = Findings()
        check_spaces(self._run.env_info, self.config, findings)
        check_budget(self.config, findings)
        findings.log()
        if spaces.state and self.config.algo != "mappo":
            logger.warning('"state" in the spaces has no effect: only the critic of algo mappo uses it.')

    def _warm_up(self, policies: PolicySet) -> None:
        """Load or compile the kernels of acting and learning before a client waits for them."""
        backends = self._run.backends
        networks = {name: each for name, each in policies.actors.items() if isinstance(each, Network)}
        rollout = warm_up(policies, networks, self._run.env_info.state_size)
        compiled = {
            name: rollout.experiences[name] for name, each in backends.items() if each.name == "compiled"
        }
        # These steps have no costs, earn a gradient step at once, and stay out of the run's own buffers.
        config = self.config.replace(cost_limit=None, learning_starts=0, updates_per_step=1)
        data = algorithm_of(config).start(Start(), config)
        fresh = {name: PolicyState(snapshot, data=data) for name, snapshot in self._state.snapshots.items()}
        state = Extensions(config).start(self._state.replace(version=0, policies=fresh))
        learn(state, [RolloutData(compiled, 0)], backends, config)

    def _item_rules(self, spaces: Spaces, settings: ServerSettings) -> ItemRules:
        env_info = self._run.env_info
        state = spaces.state if env_info.state_size else None
        layouts = env_info.layouts if env_info.state_size and not state else {}
        joined = {agent: layout.observation for agent, layout in layouts.items()}
        needs_costs = self.config.cost_limit is not None
        return ItemRules(
            self._policies,
            settings,
            self.config.frame_stack,
            state,
            joined,
            needs_costs,
            reward_teams(self.config, env_info),
        )

    def _policy_name(self, agent: str) -> str:
        names, env_info = self._run.agent_policies, self._run.env_info
        if not env_info.multi_agent:
            return next(iter(names.values()))
        name = names.get(agent) if env_info.roster or self.config.self_play else look_up(names, agent)
        if name is None:
            raise InputError(f"There is no agent {agent!r}.{suggest(agent, names)}")
        return name

    def _networks(self, state: TrainState) -> dict[str, Network]:
        """Return the networks of the policies that learn, and of their opponents."""
        acting = {name: (name, snapshot) for name, snapshot in state.snapshots.items()}
        acting |= self._extensions.opponents(state)
        return {
            name: self._run.backends[policy].network(snapshot) for name, (policy, snapshot) in acting.items()
        }

    def _publish(self, state: TrainState) -> None:
        is_new = state.version != self._policies.version
        networks = self._networks(state) if is_new else {}
        self._evaluations.publish(state, self._policies.set.actors | networks)
        if is_new:
            self._policies.update(networks, state.version)
            if (rule := self._extensions.rule(self._run.policies.rule, state)) is not self._run.policies.rule:
                self._policies.set_rule(rule)

    def _should_stop(self) -> bool:
        """Return whether to stop waiting for a batch."""
        limit, spent = self.config.max_seconds, self._state.elapsed_s + working_clock() - self._clock
        return self._stopping or self._listener.has_ended() or (limit is not None and spent >= limit)

    def _report(self, evaluate: Evaluate | None) -> None:
        """Add the evaluation episodes since the last update. Earlier versions than this one played them."""
        if means := self._evaluations.take_recent().means(self.config.cost_limit is not None):
            self.metrics = self.metrics | means
        self._keep_best_played()
        super()._report(evaluate)

    def _keep_best_played(self) -> None:
        """Keep a version as `best` if its own evaluation episodes scored highest."""
        for series in self._evaluations.take_scored():
            results = series.totals.means(with_cost=True)
            self._state, self._best = self._with_score(self._state, series.state, results)


def _saved_part(settings: ServerSettings) -> dict[str, Any]:
    return {"port": settings.port, **settings.limits()}


def _check_settings(config: Config) -> None:
    for reason, names in _NOT_FOR_SERVERS.items():
        if given := [name for name in names if name in changed(config)]:
            raise InputError(f"{given[0]} does not apply to a server. {reason}.")
