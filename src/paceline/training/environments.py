"""A trainer's environments: their factories, and what inspecting them shows."""

import dataclasses
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from paceline.config import Config
from paceline.config.defaults import batch_shape, is_evaluated
from paceline.config.settings import with_chosen
from paceline.diagnostics.environment import (
    COPIES_INTERFERE,
    Findings,
    InspectedEnvFactory,
    check_budget,
    check_spaces,
    copies_interfere,
)
from paceline.diagnostics.identity import confusable_agents, probe_steps, sharing_agents
from paceline.envs import Adapter, EnvFactory, EnvInfo, is_env, seeding_is_slow
from paceline.envs.introspection import compute_reward_of
from paceline.envs.source import Source
from paceline.errors import InputError, PacelineError, logger
from paceline.evaluation.episodes import envs_to_play
from paceline.rollout.collector import check_horizon
from paceline.rollout.resume import episodes_begun
from paceline.training.memory import check_observations_fit, probe_options
from paceline.training.request import RunRequest

# For a shorter run, the extra steps and resets of the checks are not worth their time.
_SHORTEST_PROBED_RUN = 4096
# Not the run's own seed, so that runs which differ only in that get the same settings.
_PROBE_SEED = 0
# A larger batch is not opened before the run's memory has been estimated.
_LARGEST_INSPECTED_BATCH = 4096
# Nor are wider observations played.
_WIDEST_PROBED_ROW = 2**18


@dataclass(frozen=True)
class Environments:
    """What was opened for inspection stays open until training takes it, or until `close`."""

    factory: EnvFactory
    eval_factory: EnvFactory
    info: EnvInfo
    config: Config
    """With `num_envs`, `seed_each_episode` and `agent_identity` as needed, and wrappers' full names."""
    findings: Findings
    can_play_again: bool = True
    """False if no episodes can be begun after training, or only by a person."""
    thread: int = field(default_factory=threading.get_ident)
    """The one that opened them. A database or a graphics context may serve no other."""

    @staticmethod
    def inspect(request: RunRequest, findings: Findings | None = None, probes: bool = True) -> "Environments":
        """Build the factories, and open an environment from each to inspect it. `probes` may take steps."""
        config, env, eval_env = request.config, request.code["env"], request.code.get("eval_env")
        if env is None and request.checkpoint:
            env = request.checkpoint.info.env
        if is_env(env) or is_env(eval_env):
            raise InputError("Trainer makes its own environments. Pass a name, or a function that makes one.")
        findings = Findings() if findings is None else findings
        factory = EnvFactory.configured(env, config, config.env_args)
        eval_args = {**(config.env_args if eval_env is None else {}), **config.eval_env_args}
        eval_factory = EnvFactory.configured(eval_env or env, config, eval_args).for_acting()
        # A run that was refused at its first step has a checkpoint too.
        has_trained = request.checkpoint is not None and request.checkpoint.version > 0
        factory = dataclasses.replace(factory, resumed=has_trained, checks_mask_names=True)
        eval_factory = dataclasses.replace(eval_factory, warned=factory.warned, resumed=factory.resumed)
        if config.ray or config.workers:
            factory.refuse_editor("Training in workers")
        if config.eval_every:
            eval_factory.refuse_editor("eval_every")

        _check_observations_fit(factory, config)
        inspected = InspectedEnvFactory(**vars(factory), findings=findings)
        resumed = episodes_begun(request.checkpoint.entries["cursors"]) if request.checkpoint else 0
        with inspected.borrow(_envs_to_inspect(config, factory), config.seed + resumed) as adapter:
            info = EnvInfo.of(adapter, config.roster, state=_wants_state(request))
            info = dataclasses.replace(info, compute_reward=compute_reward_of(adapter.lease.envs[0]))
            check_horizon(adapter, config.horizon)
            _check_shared_episodes(config, info)
            is_one_way = isinstance(adapter.lease.envs[0], Source) and not info.restartable
            is_probed = probes and not (request.checkpoint or factory.is_godot) and _is_small(info)
            config = with_chosen(
                config,
                wrapper=[wrapper.name for wrapper in factory.wrappers],
                num_envs=_num_envs(config, factory, adapter),
                seed_each_episode=_seeds_each_episode(config, adapter),
            )
        if is_probed:
            with ExitStack() as on_failure:
                on_failure.callback(factory.cache.close)
                config = _with_sound_copies(config, factory, info, findings)
                config = _with_needed_identity(config, request, factory, info, findings)
                on_failure.pop_all()
        check_spaces(info, config, findings)
        check_budget(config, findings)

        can_play_again = not factory.in_editor if factory.is_godot else not is_one_way
        envs = Environments(factory, eval_factory, info, config, findings, can_play_again)
        if config.eval_every and (eval_args != config.env_args or eval_env):
            with ExitStack() as on_failure:
                on_failure.callback(envs.close)
                envs._open_for_evaluation()
                on_failure.pop_all()
        elif eval_env is not None and not (is_evaluated(config) or request.checkpoint):
            logger.warning("eval_env has no effect on training without eval_every or a final evaluation.")
        return envs

    def close(self) -> None:
        try:
            self.factory.cache.close()
        finally:
            self.eval_factory.cache.close()

    def close_probed(self, inline: bool) -> None:
        """Close the copies that must not train: in a worker's thread, or because a check has played them."""
        cache, replaceable = self.factory.cache, not one_copy_each(self.config, self.factory, self.info)
        if not (inline or self.factory.is_godot) or (cache.played and replaceable):
            cache.close()

    def close_if_from_another_thread(self) -> None:
        if self.thread != threading.get_ident() and not self.factory.is_godot:
            with suppress(Exception):  # Such a copy may also refuse to be closed from here.
                self.close()

    def warn(self) -> None:
        self.findings.log()

    def check_evaluation_opens(self) -> None:
        """Call this while the training environments are open."""
        try:
            if self.config.eval_every:
                self._open_for_evaluation()
        except Exception as error:
            error.add_note(
                "eval_every needs one more copy of the environment, beside the num_envs that train. If only "
                "one can be open, leave eval_every out and evaluate after training."
            )
            raise

    def _open_for_evaluation(self) -> None:
        """Open the evaluation's environments, and leave them open for the first evaluation."""
        envs = envs_to_play(self.eval_factory, self.config.eval_episodes)
        inspected = InspectedEnvFactory(**vars(self.eval_factory), findings=self.findings)
        with inspected.borrow(envs, self.config.eval_seed):
            pass


def _check_observations_fit(factory: EnvFactory, config: Config) -> None:
    """Refuse stacked or padded observations that would not fit in memory, judged from small ones."""
    if not (options := probe_options(config)):
        return
    small = dataclasses.replace(factory, frame_stack=1, observations=options)
    try:
        with small.borrow(_envs_to_inspect(config, factory), config.seed) as adapter:
            layouts = EnvInfo.of(adapter, config.roster).layouts
    except PacelineError:  # It has longer lists than these, or a fault that the inspection will report.
        return
    with ExitStack() as on_failure:
        on_failure.callback(factory.cache.close)
        check_observations_fit(config, layouts.values())
        on_failure.pop_all()


def one_copy_each(config: Config, factory: EnvFactory, info: EnvInfo) -> bool:
    """Return whether a run calls each factory once. Then it may be a simulator that connects only once."""
    return info.batched or config.num_envs == len(factory.factories)


def _is_small(info: EnvInfo) -> bool:
    return all(layout.observation.width <= _WIDEST_PROBED_ROW for layout in info.layouts.values())


def _with_sound_copies(config: Config, factory: EnvFactory, info: EnvInfo, findings: Findings) -> Config:
    """Train on one copy if copies disturb each other. If the settings ask for more, refuse them."""
    one_to_a_process = config.worker_kind == "process" and config.workers == batch_shape(config)[0]
    is_safe = one_copy_each(config, factory, info) or one_to_a_process or info.compilable
    if is_safe or config.steps < _SHORTEST_PROBED_RUN:
        return config
    interfere = False
    with suppress(Exception):  # Training will hit a real error again, and report it.
        interfere = copies_interfere(factory, info, _PROBE_SEED)
    if not interfere:
        return config
    factory.cache.close()
    asking = {
        "num_envs": config.num_envs,
        "workers": (config.workers or 0) > 1,
        "eval_every": config.eval_every,
    }
    if name := next((name for name, asks in asking.items() if asks), None):
        raise InputError(f"{COPIES_INTERFERE} Leave {name} out, or give each copy its own.")
    findings.warn("copies_interfere", f"{COPIES_INTERFERE} So num_envs is 1.")
    return with_chosen(config, num_envs=1)


def _with_needed_identity(
    config: Config, request: RunRequest, factory: EnvFactory, info: EnvInfo, findings: Findings
) -> Config:
    """Turn `agent_identity` on for agents that share a policy and cannot tell their roles apart."""
    is_decided = config.agent_identity or "agent_identity" in config.overrides or request.parent
    if is_decided or not info.multi_agent or not probe_steps(config, info):
        return config
    agents: Sequence[str] = ()
    with suppress(Exception):  # Training will hit a real error again, and report it.
        if groups := sharing_agents(config, request.code, info):
            agents = confusable_agents(factory, info, config, groups, _PROBE_SEED)
    if not agents:
        return config
    problem = (
        f"The agents {', '.join(agents):.100} share a policy, and the same action does different things for "
        "them, but their observations do not show which one is acting."
    )
    if not info.roster or request.networks.actor is not None or request.networks.critic is not None:
        needs = (
            "Its one-hot input needs room in your modules" if info.roster else "It needs the setting roster"
        )
        raise InputError(f"{problem} Add that to the observation, or turn agent_identity on. {needs}.")
    findings.warn("agent_identity", f"{problem} So agent_identity is on, and act() needs agent=.")
    return with_chosen(config, agent_identity=True)


def _envs_to_inspect(config: Config, factory: EnvFactory) -> range:
    """Return one environment from each factory, or a whole batch if training can take it over."""
    size, inline = batch_shape(config)[0], not (config.ray or config.workers or config.max_lag)
    if factory.sized and inline and size <= _LARGEST_INSPECTED_BATCH:
        return range(max(size, len(factory.factories)))
    return range(len(factory.factories))


def _wants_state(request: RunRequest) -> bool:
    """Return whether to read a global state. A saved critic goes on with the inputs that it has."""
    if request.checkpoint:
        networks = [snapshot.architecture for snapshot in request.checkpoint.learning.values()]
        return any(each.state_size > each.layout.critic_features for each in networks)
    return request.config.algo == "mappo"


def _check_shared_episodes(config: Config, info: EnvInfo) -> None:
    if config.algo == "mappo":
        info.require_shared_episodes("mappo")
    if config.self_play:
        info.require_shared_episodes("self_play")
    if config.team_reward:
        info.require_shared_episodes("team_reward")


def _num_envs(config: Config, factory: EnvFactory, adapter: Adapter) -> int | None:
    factories = len(factory.factories)
    if adapter.info.batched and not factory.sized:
        total = adapter.num_envs * (config.workers or 1)
        if config.num_envs not in (None, total):
            instead = (
                "and use --env-arg games=N" if factory.is_godot else "or give the factory that parameter"
            )
            raise InputError(
                f"num_envs is {config.num_envs}, but the factory gives each worker {adapter.num_envs}, "
                f"{total} in all. Leave num_envs out, {instead}."
            )
        return total
    if config.num_envs and config.num_envs < factories:
        raise InputError(f"There are {factories} factories, but num_envs is {config.num_envs}.")
    return config.num_envs or (factories if factories > 1 else None)


def _seeds_each_episode(config: Config, adapter: Adapter) -> bool:
    if config.seed_each_episode is not None:
        return config.seed_each_episode
    if config.steps < _SHORTEST_PROBED_RUN or not seeding_is_slow(adapter):
        return True
    logger.info(
        "Seeding this environment is slow, so only its first reset gets a seed, and a resume will begin "
        "fresh episodes. For an exact resume, turn seed_each_episode on."
    )
    return False
