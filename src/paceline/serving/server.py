"""Training on simulators that call over the network."""

import dataclasses
import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import Any, Self

from paceline.config import Config
from paceline.errors import InputError, suggest
from paceline.policy.policy import Policy
from paceline.runs.folder import Which
from paceline.runs.writer import RunWriter
from paceline.sampling.mapping import look_up
from paceline.serving.answering import RunServer
from paceline.serving.feed import Feed
from paceline.serving.listener import Listener
from paceline.serving.policies import ServedPolicies
from paceline.serving.service import Service
from paceline.serving.settings import SERVER_SETTINGS, TOKEN_VARIABLE, ServerSettings, find_token
from paceline.serving.spaces_file import Spaces
from paceline.serving.stage import rehearse
from paceline.serving.ticks import Rules
from paceline.training.callbacks import Callback
from paceline.training.core import LearnerCore, UserNetworks
from paceline.training.defaults import with_defaults
from paceline.training.learner import DEFAULT_LAG
from paceline.training.lineup import Lineup
from paceline.training.loop import PathLike, TrainingLoop
from paceline.training.resuming import resume_point
from paceline.training.standing import Standing
from paceline.training.unused_settings import WORKER_SETTINGS, unused_by_run, warn_of_unused
from paceline.workers.pool import Pool
from paceline.workers.worker import Job

_log = logging.getLogger("paceline")

_NETWORKS = ("encoder", "actor", "critic", "loss")
_NOT_FOR_SERVERS = {
    "The simulators run the episodes": ("env_args", "eval_env_args", "vector", "horizon", "log_info"),
    'Episodes opened with "training": false are the evaluation': ("eval_every", "eval_episodes"),
    "The clients are the workers": WORKER_SETTINGS,
}


class Server(TrainingLoop):
    """Trains policies for simulators on the network. It answers from when it is made until it is closed.

    `spaces` is a spaces file, or what that would hold. `settings` are the command's server flags, such as
    `port=0` or `episode_timeout=60`. The other arguments are those of `Trainer`.
    """

    _warned_of_options = False

    def __init__(
        self,
        spaces: PathLike | Mapping[str, Any],
        config: Config | None = None,
        out: PathLike | None = None,
        *,
        overwrite: bool = False,
        init_from: PathLike | Policy | None = None,
        progress: bool = False,
        callbacks: Sequence[Callback] | None = None,
        encoder: Any = None,
        actor: Any = None,
        critic: Any = None,
        loss: Callable[..., Any] | None = None,
        token: str | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(config, Config | None):
            raise InputError(f"config must be a paceline.Config, not {config!r:.60}.")
        if out is not None:
            RunWriter.check_free(out, overwrite)
        code = {"encoder": encoder, "actor": actor, "critic": critic, "loss": loss, "callbacks": callbacks}
        self._set_up(Spaces.of(spaces), config or Config(), code, progress, {})
        self._start(ServerSettings.of(settings), token, lambda: self._open(out, overwrite, init_from, None))
        self._warn_of_unused(None)

    @classmethod
    def resume(
        cls, run: PathLike, *, progress: bool = False, token: str | None = None, **arguments: Any
    ) -> Self:
        """A server that goes on from a run's latest checkpoint, with the port and the limits that it had.

        `arguments` are the modules, loss and callbacks that it was trained with, and any settings to change.
        Its host, origins and certificate are not saved: a run folder must not decide who gets in.
        """
        code = {name: arguments.pop(name, None) for name in (*_NETWORKS, "callbacks")}
        settings = {name: arguments.pop(name) for name in SERVER_SETTINGS & arguments.keys()}
        saved, config = resume_point(
            run, arguments, [name for name, each in code.items() if each is not None]
        )
        if "serve" not in saved:
            raise InputError(f"{run} was trained on an environment. Resume it with paceline.Trainer.")
        kept = _saved_part(ServerSettings.of(saved["serve"]["settings"]))
        if saved["serve"]["guarded"] and not find_token(token, settings.get("token_file")):
            raise InputError(
                f"{run} was served with a token. Give one again, by {TOKEN_VARIABLE} or a token file."
            )
        server = cls.__new__(cls)
        server._set_up(Spaces.of(saved["serve"]["spaces"]), config, code, progress, saved["frozen"])
        server._start(
            ServerSettings.of(kept | settings), token, lambda: server._open(run, False, None, saved)
        )
        server._warn_of_unused(arguments.keys())
        return server

    @staticmethod
    def load(
        run: PathLike,
        *,
        checkpoint: Which = "latest",
        watch: bool = False,
        token: str | None = None,
        **settings: Any,
    ) -> RunServer:
        """A server that only answers, with any run's policies. `watch` swaps in each new checkpoint."""
        if "max_wait" in settings:
            _log.warning("max_wait has no effect: a server that only answers never waits for a learner.")
        return RunServer(run, checkpoint, watch, ServerSettings.of(settings), token)

    @property
    def url(self) -> str:
        return self._listener.url

    def train(self) -> dict[str, Any]:
        """As `Trainer.train`. Afterwards the server goes on answering, and learns nothing more."""
        with self._training:
            try:
                return super().train()
            finally:
                if not self._closed:  # What answers from now on is what was saved.
                    self._core.restore(self.version, self._standing.policies)
                    self._publish(self._job())
                self._batches.close()

    def set_reset_options(self, options: Mapping[str, Any] | None) -> None:
        """Kept in `reset_options`, but no simulator gets them. The first call with options warns of that."""
        super().set_reset_options(options)
        if options and not self._warned_of_options:
            self._warned_of_options = True
            _log.warning(
                "set_reset_options has no effect on a server: the simulators reset their own episodes."
            )

    def wait(self) -> None:
        """Answer until another thread closes the server, or until Ctrl-C."""
        self._listener.wait_until_closed()

    def close(self) -> None:
        """Stop listening, wait for a thread that trains to save, and let go of the run folder."""
        self.stop()
        self._listener.close()
        with self._training:
            self._resources.close()

    def _set_up(
        self,
        spaces: Spaces,
        config: Config,
        code: Mapping[str, Any],
        progress: bool,
        frozen: Mapping[str, Any],
    ) -> None:
        _check_settings(config)
        facts = spaces.facts(config)
        config = with_defaults(
            config,
            facts.layouts.values(),
            multi_agent=facts.multi_agent,
            time_limit=None,
            max_lag=DEFAULT_LAG,
        )
        self._spaces, self._facts = spaces, facts
        self._lineup = lineup = Lineup.of(facts, config, None, None, frozen)
        self._needs = [name for name, each in code.items() if each is not None and each not in ([], (), {})]
        core = LearnerCore(config, UserNetworks(*(code[name] for name in _NETWORKS)))
        super().__init__(core, facts.multi_agent, code["callbacks"] or (), progress)
        self._add_policies(lineup, facts)

    def _warn_of_unused(self, only: Collection[str] | None) -> None:
        unused = unused_by_run(
            self.config,
            multi_agent=self._facts.multi_agent,
            has_folder=self.out is not None,
            own_mapping=False,
            resets_copies=False,
        )
        warn_of_unused(self.config, self._unused | unused, only)

    def _start(self, settings: ServerSettings, token: str | None, open_run: Callable[[], None]) -> None:
        config, lineup = self.config, self._lineup
        assert config.num_envs and config.rollout_steps and config.max_lag is not None  # noqa: PT018
        with ExitStack() as stack:
            self._listener = Listener(settings, token)
            stack.callback(self._listener.close)
            self._settings = dataclasses.replace(settings, port=self._listener.port)
            open_run()
            self._hold_folder(1)
            stack.callback(super().close)
            self._policies = ServedPolicies(
                self._acting(self._job()) | lineup.frozen,
                self._policy_name,
                self.version,
                learning=lineup.learning,
                scripted={
                    name: (each, lineup.policy_map.layouts[name]) for name, each in lineup.actors.items()
                },
                rule=lineup.policy_map.rule if config.self_play else None,
            )
            stack.callback(self._policies.close)
            rehearsal = rehearse(self._policies, config, self._facts.state_size)._experiences
            compiled = [name for name, each in self._core.backends.items() if each.name == "compiled"]
            self._core.learn({name: rehearsal[name] for name in compiled}, 0)

            batch_steps = config.num_envs * config.rollout_steps
            self._batches = Feed(batch_steps, config.max_lag, self.version, self._publish, self._gives_up)
            self._service, self._evaluated = Service(self._rules(), config, self._batches), (0, 0.0, 0)
            self._listener.start(self._service, lambda: self.metrics)
            self._training, self._resources = threading.RLock(), stack.pop_all()

    def _rules(self) -> Rules:
        rules, facts = Rules(self._policies, self._settings, self.config.frame_stack), self._facts
        if not facts.state_size:
            return rules
        if self._spaces.state:
            return dataclasses.replace(rules, state=self._spaces.state)
        return dataclasses.replace(
            rules, joined={agent: each.observation for agent, each in facts.layouts.items()}
        )

    def _policy_name(self, agent: str) -> str:
        seats, facts = self._lineup.seats, self._facts
        if not facts.multi_agent:
            return next(iter(seats.values()))
        name = seats.get(agent) if facts.roster or self.config.self_play else look_up(seats, agent)
        if name is None:
            raise InputError(f"There is no agent {agent!r}.{suggest(agent, seats)}")
        return name

    def _acting(self, job: Job) -> dict[str, Policy]:
        """The policies that learn, and their past selves."""
        backends = self._core.backends
        first = next(iter(backends.values()))
        return {name: Policy(backends.get(name, first).network(each)) for name, each in job.snapshots.items()}

    def _publish(self, job: Job) -> None:
        if job.version != self._policies.version:
            self._policies.update(self._acting(job), job.version)

    def _gives_up(self) -> bool:
        """Whether to stop waiting for a batch."""
        limit, spent = self.config.max_seconds, self._standing.elapsed_s + perf_counter() - self._clock
        return self._stopping or self._listener.has_ended() or (limit is not None and spent >= limit)

    @contextmanager
    def _feed(self) -> Iterator[Pool]:
        self._batches.reopen(self.version)
        yield self._batches

    def _evaluation(self, before: Standing, after: Standing) -> dict[str, Any]:
        """Over the episodes with `training` false that ended since the last update."""
        earlier, self._evaluated = self._evaluated, self._service.rounds.evaluation
        count, returns, lengths = (now - then for now, then in zip(self._evaluated, earlier, strict=True))
        return {"eval_return": returns / count, "eval_length": lengths / count} if count else {}

    def _description(self) -> dict[str, Any]:
        frozen = {name: policy.snapshot._to_data() for name, policy in self._lineup.frozen.items()}
        serve = {
            "spaces": self._spaces.to_data(),
            "settings": _saved_part(self._settings),
            "guarded": self._listener.guarded,
        }
        return {
            "env": None,
            "needs": self._needs,
            "seats": self._lineup.seats,
            "frozen": frozen,
            "serve": serve,
        }


def _saved_part(settings: ServerSettings) -> dict[str, Any]:
    return {"port": settings.port, **settings.limits()}


def _check_settings(config: Config) -> None:
    defaults = Config()
    for reason, names in _NOT_FOR_SERVERS.items():
        for name in (name for name in names if getattr(config, name) != getattr(defaults, name)):
            raise InputError(f"{name} does not apply to a server. {reason}.")
