"""Training on environments that Paceline steps itself."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, Self

from paceline.backends import BackendChoice
from paceline.config import Config
from paceline.envs.facts import Facts
from paceline.envs.recipe import Recipe, is_env
from paceline.envs.seeding import seeding_is_slow
from paceline.envs.source import Wants
from paceline.errors import InputError
from paceline.experience.log import Lane
from paceline.experience.rollout import Rollout
from paceline.machine import usable_cores
from paceline.policy.policy import Policy
from paceline.runs.writer import RunWriter
from paceline.sampling.collector import Plan, check_horizon
from paceline.sampling.postprocess import postprocess_rollout
from paceline.sampling.replay import TRAIL_LENGTH, seating
from paceline.training.callbacks import Callback
from paceline.training.core import LearnerCore, UserNetworks
from paceline.training.defaults import with_defaults
from paceline.training.diagnostics.copies import InspectedRecipe, check_copies
from paceline.training.diagnostics.findings import Findings
from paceline.training.diagnostics.spaces import check_spaces
from paceline.training.evaluation import Evaluation, evaluate
from paceline.training.lineup import Lineup
from paceline.training.loop import PathLike, TrainingLoop
from paceline.training.resuming import resume_point
from paceline.training.standing import Standing
from paceline.training.unused_settings import unused_by_run, unused_by_workers, warn_of_unused
from paceline.workers.placing import import_ray, open_pool, workers_that_pay
from paceline.workers.pool import Pool
from paceline.workers.worker import Blueprint, Job

_SHORTEST_PROBED_RUN = 4096
_CODE = (
    "env",
    "eval_env",
    "policy_map",
    "policies",
    "postprocess",
    "encoder",
    "actor",
    "critic",
    "loss",
    "callbacks",
)


class Trainer(TrainingLoop):
    """Trains policies for an environment: a name, a factory, or a list of those with the same spaces.

    `out` is the run folder, which must be free unless `overwrite`. `init_from` is a run or a Policy whose
    weights to start from. `policy_map` is a dict or a function from agent to policy. `policies` declares
    policies by name: None for one that learns, else a Policy, a run folder, an Actor, a function or "random".
    `encoder`, `actor` and `critic` are torch modules, or dicts of them by policy.
    """

    def __init__(
        self,
        env: Any,
        config: Config | None = None,
        out: PathLike | None = None,
        *,
        overwrite: bool = False,
        init_from: PathLike | Policy | None = None,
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
        if not isinstance(config, Config | None):
            raise InputError(f"config must be a paceline.Config, not {config!r:.60}.")
        if out is not None:
            RunWriter.check_free(out, overwrite)
        self._set_up({name: arguments[name] for name in _CODE}, config or Config(), progress, None)
        self._open(out, overwrite, init_from, None)
        self._warn_of_unused(None)
        self._check_copies()
        self._findings.log()

    @classmethod
    def _dry_run(cls, env: Any, config: Config) -> Self:
        """A trainer that is set up and no more, for `paceline check`."""
        trainer = cls.__new__(cls)
        trainer._set_up(dict.fromkeys(_CODE) | {"env": env}, config, False, None)
        return trainer

    @classmethod
    def resume(cls, run: PathLike, env: Any = None, *, progress: bool = False, **arguments: Any) -> Self:
        """A trainer that goes on from a run's latest checkpoint as if nothing had happened.

        `arguments` are the factories, mappings, modules, losses and callbacks that the run was trained with,
        and any settings to change, such as `steps` or `workers`.
        """
        code = {name: arguments.pop(name, None) for name in _CODE} | {"env": env}
        saved, config = resume_point(
            run, arguments, [name for name, each in code.items() if each is not None]
        )
        if "serve" in saved:
            raise InputError(
                f"{run} was trained by simulators over the network. Resume it with paceline.Server."
            )
        trainer = cls.__new__(cls)
        trainer._set_up(code | {"env": saved["env"] if env is None else env}, config, progress, saved)
        trainer._open(run, False, None, saved)
        trainer._warn_of_unused(arguments.keys())
        return trainer

    def _set_up(
        self, code: dict[str, Any], config: Config, progress: bool, saved: Mapping[str, Any] | None
    ) -> None:
        if is_env(code["env"]) or is_env(code["eval_env"]):
            raise InputError("Trainer makes its own environments. Pass a name, or a function that makes one.")
        if config.inference == "server" and config.ray:
            raise InputError("Workers on Ray act with their own copies. Leave the setting inference at auto.")
        if config.ray:
            import_ray()  # Without the extra, fail before there is a run folder.
        self._recipe = Recipe.of(code["env"], config.env_args, config.vector, config.frame_stack)
        self._findings = Findings()
        self._facts, config = self._inspect(config, resumed=bool(saved))
        check_spaces(self._facts, config, self._findings)
        eval_args = {**(config.env_args if code["eval_env"] is None else {}), **config.eval_env_args}
        self._eval_recipe = Recipe.of(
            code["eval_env"] or code["env"], eval_args, config.vector, config.frame_stack
        )
        self._eval_recipe = dataclasses.replace(self._eval_recipe, warned=self._recipe.warned)
        if config.eval_every and (eval_args != config.env_args or code["eval_env"]):
            self._eval_recipe.open(range(1), config.seed).close()
        self._lineup = lineup = Lineup.of(
            self._facts, config, code["policy_map"], code["policies"], saved["frozen"] if saved else {}
        )
        self._postprocess = code["postprocess"]
        self._needs = [
            name
            for name, each in code.items()
            if _is_given(each) and not (name == "env" and self._recipe.name)
        ]

        core = LearnerCore(
            config, UserNetworks(*(code[name] for name in ("encoder", "actor", "critic", "loss")))
        )
        super().__init__(core, self._facts.multi_agent, code["callbacks"] or (), progress)
        self._add_policies(lineup, self._facts)
        self._own_mapping, self._own_eval_env = callable(code["policy_map"]), code["eval_env"] is not None

    def _warn_of_unused(self, only: Collection[str] | None) -> None:
        """Those that follow the number of workers wait until that is chosen."""
        unused = unused_by_run(
            self.config,
            multi_agent=self._facts.multi_agent,
            has_folder=self.out is not None,
            own_mapping=self._own_mapping,
            resets_copies=not self._batched,
        )
        warn_of_unused(self.config, self._unused | unused, only)
        self._changed_settings = only if self.version else None
        if self._own_eval_env and not self.config.eval_every and only is None:
            logging.getLogger("paceline").warning("eval_env has no effect on training without eval_every.")

    def _check_copies(self) -> None:
        """Only where copies will share this process, and the run is long enough to spare the steps."""
        config = self.config
        if config.steps < _SHORTEST_PROBED_RUN or config.num_envs == 1 or config.workers or self._batched:
            return
        with suppress(Exception):  # If it is a real fault, training meets it again and reports it.
            check_copies(self._recipe, self._facts, config.seed, self._findings)

    def _check_evaluation_opens(self) -> None:
        """Call this while the training environments are open."""
        try:
            self._eval_recipe.open(range(1), self.config.seed).close()
        except Exception as error:
            error.add_note(
                "eval_every needs one more copy of the environment, beside the num_envs that train. If only "
                "one can be open, leave eval_every out and evaluate after training."
            )
            raise

    def _inspect(self, config: Config, resumed: bool) -> tuple[Facts, Config]:
        """Call each factory once to learn the spaces and agents, and choose the defaults that follow."""
        recipe = InspectedRecipe(**vars(self._recipe), findings=self._findings)
        with closing(recipe.open(range(len(recipe.factories)), config.seed)) as source:
            facts = Facts.of(source, config.roster, state=config.algo == "mappo")
            check_horizon(source, config.horizon)
            self._batched = source._batched
            if config.seed_each_episode is None:
                probed = not resumed and config.steps >= _SHORTEST_PROBED_RUN
                config = config.replace(seed_each_episode=not (probed and seeding_is_slow(source)))
                if not config.seed_each_episode:
                    logging.getLogger("paceline").info(
                        "Seeding this environment is slow, so only its first reset gets a seed, and a resume "
                        "will begin fresh episodes. For an exact resume, turn seed_each_episode on."
                    )
            if self._batched and not recipe.sized:
                total = source.num_envs * (config.workers or 1)
                if config.num_envs not in (None, total):
                    raise InputError(
                        f"num_envs is {config.num_envs}, but the factory gives each worker "
                        f"{source.num_envs}, {total} in all. "
                        "Leave num_envs out, or give the factory that parameter."
                    )
                config = config.replace(num_envs=total)
        if len(recipe.factories) > 1 and config.num_envs is None:
            config = config.replace(num_envs=len(recipe.factories))
        if config.num_envs and config.num_envs < len(recipe.factories):
            raise InputError(
                f"There are {len(recipe.factories)} factories, but num_envs is {config.num_envs}."
            )
        if config.agent_identity and not facts.roster:
            raise InputError(
                "agent_identity needs a list of all agents: possible_agents, or the setting roster."
            )
        return facts, with_defaults(
            config,
            facts.layouts.values(),
            multi_agent=facts.multi_agent,
            time_limit=facts.time_limit,
            max_lag=0,
        )

    def evaluate(self, episodes: int | None = None, **options: Any) -> Evaluation:
        """Evaluate the present policies on separate environments. `options` are those of `paceline.evaluate`.

        A self-play run meets random play.
        """
        lineup, config = self._lineup, self.config
        policies = {name: self._core.policy(name) for name in lineup.learning} | lineup.frozen | lineup.actors
        seating = {"opponent": "random"} if config.self_play else {"policy_map": lineup.policy_map.rule}
        options = {"seed": config.seed, "horizon": config.horizon, **seating, **options}
        arguments = {**self._eval_recipe.arguments, **(options.pop("env_args", None) or {})}
        recipe = dataclasses.replace(self._eval_recipe, arguments=arguments)
        return evaluate(policies, recipe, episodes or config.eval_episodes, **options)

    def _evaluation(self, before: Standing, after: Standing) -> dict[str, Any]:
        every = self.config.eval_every
        if not every or not (after.passed(every, since=before) or after.env_steps >= self.config.steps):
            return {}
        result, lineup = self.evaluate(), self._lineup
        # Against frozen opponents, only the learners' own returns say which checkpoint is best.
        own = [result.policies[name]["mean_return"] for name in lineup.learning if name in result.policies]
        score = sum(own) / len(own) if own and (lineup.frozen or lineup.actors) else result.mean_return
        return {"eval_return": score, "eval_length": result.mean_length}

    def _description(self) -> dict[str, Any]:
        frozen = {name: policy.snapshot._to_data() for name, policy in self._lineup.frozen.items()}
        seats = self._lineup.seats or seating(self._standing.cursors)
        return {"env": self._recipe.name, "needs": self._needs, "seats": seats, "frozen": frozen}

    def _prepared(self, rollout: Rollout) -> Rollout:
        return postprocess_rollout(rollout, self._postprocess)

    def _job(self) -> Job:
        job = super()._job()
        snapshots = {
            **job.snapshots,
            **{name: policy.snapshot for name, policy in self._lineup.frozen.items()},
        }
        for name, server in self._servers.items():
            server.update(snapshots.pop(name))
        return dataclasses.replace(job, snapshots=snapshots)

    @contextmanager
    def _feed(self) -> Iterator[Pool]:
        config, blueprint = self.config, self._blueprint()
        assert config.num_envs
        workers = self._worker_count(blueprint) if config.workers is None else config.workers
        warn_of_unused(config, unused_by_workers(config, workers), self._changed_settings)
        self._changed_settings = ()
        on_device = any(backend.device != "cpu" for backend in self._core.backends.values())
        with ExitStack() as stack:
            self._servers: dict[str, Any] = {}
            if config.inference == "server" or (config.inference == "auto" and on_device and not config.ray):
                from paceline.sampling.inference import InferenceServer

                for name in self._lineup.learning:
                    self._servers[name] = stack.enter_context(InferenceServer(self._core.policy(name)))
            blueprint = dataclasses.replace(
                blueprint, servers={name: each.handle() for name, each in self._servers.items()}
            )
            pool = stack.enter_context(
                open_pool(blueprint, config, workers, self._standing.cursors, self._job())
            )
            if config.eval_every:
                self._check_evaluation_opens()
            yield pool

    def _worker_count(self, blueprint: Blueprint) -> int:
        """Where the result follows the count, the count must follow neither a timing nor the machine."""
        config = self.config
        assert config.num_envs
        if config.ray:
            return 1 if self._batched else min(config.num_envs, usable_cores())
        if self._batched:
            return 0
        workers = workers_that_pay(blueprint, config, config.steps - self.env_steps)
        snapshots = [
            *self._core.snapshots.values(),
            *(each.snapshot for each in self._lineup.frozen.values()),
        ]
        on_torch = config.backend == "torch" or any(each.architecture.beyond_mlp for each in snapshots)
        if workers and on_torch and not config.max_lag:
            logging.getLogger("paceline").info(
                f"Setting workers to {workers} would be faster. On the torch back end the result follows "
                "that number, so it is not chosen for you."
            )
            return 0
        return workers

    def _blueprint(self) -> Blueprint:
        config, lineup, core = self.config, self._lineup, self._core
        # Workers act on the CPU, and with an MLP on the compiled back end whatever the loss is.
        device = config.device if config.worker_gpus else "cpu"
        choices = {
            name: BackendChoice(config.backend, device, core.networks.modules(name))
            for name in lineup.learning
        }
        architectures = {name: snapshot.architecture for name, snapshot in core.snapshots.items()}
        for name in lineup.past:
            choices[name], architectures[name] = (
                choices[lineup.learning[0]],
                architectures[lineup.learning[0]],
            )
        for name, policy in lineup.frozen.items():
            architectures[name] = policy.snapshot.architecture
            choices[name] = BackendChoice(device=device, modules=policy._network.backend.modules)
        memory_sizes = {
            name: getattr(each, "memory_size", 0) for name, each in {**architectures, **lineup.actors}.items()
        }
        # A postprocess function may look at any agent's segments.
        recorded = lineup.policy_map.layouts if self._postprocess else lineup.learning
        plan = Plan(
            lineup.policy_map,
            tuple(
                Lane(name, layout, memory_sizes[name], name in recorded)
                for name, layout in lineup.policy_map.layouts.items()
            ),
            rosters={
                name: each.roster
                for name, each in architectures.items()
                if name in lineup.learning or each.actor_identity
            },
            wants=Wants(
                bool(config.log_info),
                bool(self._facts.state_size),
                config.horizon,
                self._facts.roster,
                seed_once=not config.seed_each_episode,
            ),
            seed=config.seed,
            team_reward=config.team_reward,
            chunk_length=config.chunk_length,
            trail_length=TRAIL_LENGTH if config.seed_each_episode else 0,
            log_info=config.log_info,
        )
        return Blueprint(self._recipe, plan, choices, lineup.actors)


def _is_given(argument: Any) -> bool:
    return argument is not None and not (isinstance(argument, list | tuple | dict) and not argument)
