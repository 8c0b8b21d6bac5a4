"""Playing episodes to measure a policy."""

import dataclasses
import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from paceline.config import Config
from paceline.config.values import TEXT, as_env_args, checked, count, table
from paceline.envs import Adapter, EnvFactory, EnvInfo, RolloutOptions, is_env
from paceline.envs.compiled.adapter import CompiledAdapter
from paceline.envs.results import numbers_in
from paceline.errors import EnvError, InputError, logger
from paceline.evaluation.log import EvalLog, episode_row, infos_of, open_log, step_rows
from paceline.evaluation.matches import Match, for_every_side
from paceline.evaluation.results import Evaluation, InfoTotals, summarize
from paceline.policy import Network, Policy, network_of
from paceline.policy.temperature import TemperedActor, as_temperature
from paceline.rollout.actors import architecture_of
from paceline.rollout.collector import Collector
from paceline.rollout.episodes import EpisodeTable
from paceline.rollout.experience import RolloutData
from paceline.rollout.policy_set import PolicySet, env_factory_for
from paceline.runs.loading import load_opponent
from paceline.spaces import Array

# A deterministic policy can loop forever in an environment that has no time limit.
_LAST_RESORT_STEPS = 100_000
_SUSPICIOUS_STEPS = 20_000
# An episode that is not cut off is given up on. At Godot's default rate, the second is 3.7 hours of play.
_ENDLESS_STEPS, _ENDLESS_GODOT_STEPS = 1_000_000, 100_000
# Progress shows at a cut, and a simulator in Python may be slow.
_STEPS_BETWEEN_CUTS, _COMPILED_STEPS_BETWEEN_CUTS = 100, 1000
# Keeps evaluation's episodes apart from those that training played with the same seed.
_SEED_OFFSET = 2**63


@dataclass(frozen=True)
class RunEnv:
    """A run's environment, which `evaluate` seeds as the run's `seed_each_episode` says."""

    factory: EnvFactory
    config: Config
    frozen: Collection[str] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of `EvalSpec`."""


@dataclass(frozen=True)
class EvalSpec:
    """Who plays which episodes. The fields without a description are as the arguments of `evaluate`."""

    policy: Any
    env_factory: EnvFactory
    episodes: int = 10
    deterministic: bool | None = None
    seed: int = 0
    policy_map: Any = None
    opponent: Any = None
    horizon: int | None = None
    reset_options: Mapping[str, Any] | None = None
    teams: Mapping[str, str] | None = None
    temperature: float | None = None
    seed_once: bool = False
    """Whether only an environment's first reset gets a seed."""
    handicap: bool = False
    """Whether `Evaluation.sides` allows for the advantage of one side in a lopsided game."""
    scored: Collection[str] | None = None
    """The policies whose agents' returns count, if there is no opponent. None is all of them."""
    frozen: Collection[str] = ()
    """The policies that did not learn. Their costs do not count, as under a cost limit in training."""
    keep_open: bool = False
    """Whether the environment is the caller's, who closes it."""
    borrows: bool = False
    """Whether the environments stay open in the factory's cache, for the next evaluation."""
    step_budget: float = math.inf
    """No episode begins after about this many steps, so there may be fewer than `episodes`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "episodes", checked("episodes", count(), self.episodes))
        object.__setattr__(self, "seed", checked("seed", count(0), self.seed))
        object.__setattr__(self, "teams", checked("teams", table(TEXT), self.teams or {}))
        if self.horizon is not None:
            object.__setattr__(self, "horizon", checked("horizon", count(), self.horizon))

    def replace(self, **changes: Any) -> "EvalSpec":
        return dataclasses.replace(self, **changes)


def evaluate(
    policy: Any,
    env: Any,
    episodes: int = 10,
    *,
    deterministic: bool | None = None,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
    policy_map: Any = None,
    opponent: Any = None,
    horizon: int | None = None,
    reset_options: Mapping[str, Any] | None = None,
    episodes_csv: str | os.PathLike[str] | None = None,
    steps_csv: str | os.PathLike[str] | None = None,
    teams: Mapping[str, str] | None = None,
    temperature: float | None = None,
    overwrite: bool = False,
    trust: bool = False,
) -> Evaluation:
    """Measure a policy's return over a fixed number of episodes.

    Args:
        policy: A Policy, an Actor, "random" or a function of the observation, or a dict of those by name.
        env: A name, a factory, a list of those, or an environment, which is left open.
        episodes: The number of episodes to play.
        deterministic: Take the most likely actions instead of sampling. Default: each policy's own way.
        seed: Seeds the resets and the sampled actions. The episodes differ from training's with that seed.
        env_args: Keyword arguments for the environment.
        policy_map: A dict or a function from agent to policy name, as for `Sampler`.
        opponent: An opponent, in the same forms as `policy` or by name, such as "runs/old@best". The policy
            takes each side in turn, and the opponent the others.
            The policy wins an episode if its agents get the higher mean return.
        horizon: Truncate episodes after this many steps. Default: the environment's own limit, with a
            cut-off 100,000 steps beyond it where the environment can be reset mid-episode. Elsewhere, an
            episode that never ends raises EnvError.
        reset_options: The `options` of every reset.
        episodes_csv: A CSV file to write, with a row for each episode.
        steps_csv: A CSV file to write, with a row for each step of each agent.
        teams: From agent to the name of its side, as the setting `teams`.
        temperature: For the policy and not its opponent, it overrides `deterministic`, as in `Policy.act`.
        overwrite: Let the CSV files replace files that Paceline did not write.
        trust: Import the scripts that an opponent's run from someone else names.
    """
    run = env if isinstance(env, RunEnv) else None
    env = run.factory if run else env
    env_args = as_env_args(env_args)
    spec = EvalSpec(
        policy,
        env if isinstance(env, EnvFactory) else env_factory_for(policy, env, env_args),
        episodes=episodes,
        deterministic=deterministic,
        seed=seed,
        policy_map=policy_map,
        opponent=load_opponent(opponent, trust),
        teams=teams,
        temperature=temperature,
        horizon=horizon,
        reset_options=as_reset_options(reset_options),
        seed_once=run is not None and run.config.seed_each_episode is False,
        frozen=run.frozen if run else (),
        keep_open=is_env(env),
        **(run.options if run else {}),
    )
    with open_log(spec.episodes, episodes_csv, steps_csv, overwrite) as log:
        return play(spec, log)


def as_reset_options(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping | None):
        raise InputError(f"reset_options must be a dict, not {value!r:.60}.")
    return value or {}


def envs_to_play(factory: EnvFactory, episodes: int) -> range:
    return range(min(episodes, 8) if factory.sized else len(factory.factories))


def play(spec: EvalSpec, log: EvalLog | None = None) -> Evaluation:
    log = log or EvalLog(spec.episodes)
    spec = _in_their_own_ways(spec) if spec.deterministic is None else spec
    with _opened(spec) as adapter:
        env_info = EnvInfo.of(adapter)
        policies, scored, match = _policies(spec, env_info)
        # A time limit in the spec does not itself truncate, and in a turn-based game it counts rounds.
        usual_steps = spec.horizon or (adapter.info.time_limit or 0) * len(env_info.layouts)
        collector = _collector(
            spec, adapter, policies, usual_steps, records_steps=bool(log.add_step or match)
        )
        # Each environment has its quota in advance. Taking the first to finish would favour short episodes.
        episodes = spec.episodes
        if adapter.info.agents_apart and adapter.info.multi_agent:  # With fewer, some policy might play none.
            episodes = max(episodes, adapter.num_envs)
        quotas = (episodes + adapter.num_envs - 1 - np.arange(adapter.num_envs)) // adapter.num_envs
        first_episodes = np.cumsum(quotas) - quotas
        parts, totals = [], defaultdict[int, InfoTotals](InfoTotals)
        for rollout in _rollouts(collector, quotas, usual_steps, spec):
            parts.append(rollout.episodes)
            _count_infos(rollout, scored, spec.frozen, first_episodes, totals)
            if match:
                match.add(rollout)
            if log.add_step:
                for row in step_rows(rollout, first_episodes, adapter.info.multi_agent):
                    log.add_step(log.labels | row)
            log.advance(len(rollout.episodes), rollout.env_steps)
    played = EpisodeTable.concatenate(parts).in_order()
    if not len(played):
        raise InputError("The environments retired before any episode ended.")
    numbers = (first_episodes[played.column("env")] + played.column("episode")).tolist()
    is_scored = np.array([name in scored for name in played.policies])
    result = summarize(played, is_scored, [totals[each] for each in numbers], spec.opponent is not None)
    if match:
        result = dataclasses.replace(result, sides=match.records(played, is_scored, spec.handicap))
    if log.add_episode:
        for number, episode, score in zip(numbers, played, result.returns, strict=True):
            row = episode_row(number, episode, score, totals[number], adapter.info.multi_agent)
            log.add_episode(log.labels | row)
    return result


def _opened(spec: EvalSpec) -> AbstractContextManager[Adapter]:
    factory, envs = spec.env_factory, envs_to_play(spec.env_factory, spec.episodes)
    if spec.borrows:
        return factory.borrow(envs, spec.seed)
    adapter = factory.open(envs, spec.seed)
    return nullcontext(adapter) if spec.keep_open else closing(adapter)


def _in_their_own_ways(spec: EvalSpec) -> EvalSpec:
    """Return a spec in which each policy samples or not, as it has recorded."""
    sides = [side if isinstance(side, Mapping) else {"": side} for side in (spec.policy, spec.opponent)]
    ways = {_is_stochastic(player) for side in sides for player in side.values() if architecture_of(player)}
    if len(ways) < 2:
        return spec.replace(deterministic=True not in ways)
    policy = spec.policy if spec.temperature is not None else _sampling_if_stochastic(spec.policy)
    return spec.replace(deterministic=True, policy=policy, opponent=_sampling_if_stochastic(spec.opponent))


def _is_stochastic(player: Any) -> bool:
    return bool(architecture_of(player) and player.snapshot.stochastic)


def _sampling_if_stochastic(player: Any) -> Any:
    if isinstance(player, Mapping):
        return {name: _sampling_if_stochastic(each) for name, each in player.items()}
    return at_temperature(player, 1.0) if _is_stochastic(player) else player


def _policies(spec: EvalSpec, env_info: EnvInfo) -> tuple[PolicySet, Collection[str], Match | None]:
    """All that play, and the names of those whose returns count."""
    policy = spec.policy if spec.temperature is None else at_temperature(spec.policy, spec.temperature)
    if spec.opponent is None:
        policies = PolicySet.for_playing(policy, spec.policy_map, env_info)
        if spec.scored and policies.specs.keys() - spec.scored:
            env_info.require_shared_episodes("A comparison of runs with frozen policies")
        return policies, spec.scored or policies.specs, None
    env_info.require_shared_episodes("An opponent")
    own = for_every_side(policy, spec.policy_map, env_info, "policy")
    opponent = for_every_side(spec.opponent, None, env_info, "opponent")
    match = Match(own, opponent, env_info, spec.teams or {})
    return match.policies, match.own, match


def at_temperature(policy: Any, temperature: float) -> Any:
    """A Policy, or each in a dict. Scripts and random play have no temperature."""
    if isinstance(policy, Mapping):
        return {name: at_temperature(each, temperature) for name, each in policy.items()}
    network = network_of(policy) if isinstance(policy, Policy) else policy
    return TemperedActor(network, as_temperature(temperature)) if isinstance(network, Network) else policy


def _collector(
    spec: EvalSpec, adapter: Adapter, policies: PolicySet, usual_steps: int, records_steps: bool
) -> Collector:
    horizon, keeps_own_limit = spec.horizon, adapter.info.batched and adapter.info.time_limit
    if horizon is None and adapter.info.restartable and not keeps_own_limit and not spec.env_factory.is_godot:
        horizon = usual_steps + _LAST_RESORT_STEPS
    # Recording infos keeps a compiled environment out of the fused loop.
    infos = not adapter.info.compiled or bool(cast(CompiledAdapter, adapter).declaration.info_names)
    rollout_options = RolloutOptions(
        infos=infos,
        horizon=horizon,
        seed_once=spec.seed_once,
        seed=spec.seed + _SEED_OFFSET,
        deterministic=bool(spec.deterministic),
        record_infos=infos,
    )
    collector = Collector(adapter, policies.recording(infos or records_steps), rollout_options)
    collector.reset_options = dict(spec.reset_options) if spec.reset_options else None
    return collector


def _rollouts(collector: Collector, quotas: Array, usual_steps: int, spec: EvalSpec) -> Iterator[RolloutData]:
    """Play until each environment has finished its quota of episodes."""
    steps = _COMPILED_STEPS_BETWEEN_CUTS if collector.adapter.info.compiled else _STEPS_BETWEEN_CUTS
    finished, horizon = np.zeros_like(quotas), collector.options.horizon
    is_godot, steps_left = spec.env_factory.is_godot, spec.step_budget
    too_long: float = usual_steps + _SUSPICIOUS_STEPS
    endless = usual_steps + (_ENDLESS_GODOT_STEPS if is_godot else _ENDLESS_STEPS)
    while (finished < quotas).any() and not collector.exhausted:
        collector.run(steps, quotas - finished)
        rollout = collector.cut()
        finished += np.bincount(rollout.episodes.column("env"), minlength=len(quotas))
        steps_left -= rollout.env_steps
        if steps_left <= 0:  # Dropping the episodes in progress would favour short ones.
            quotas, steps_left = np.minimum(quotas, finished + 1), math.inf
        longest = collector.recorder.envs["tick"][finished < quotas].max(initial=0)
        if not horizon and longest >= endless:
            advice = (
                "Have the game set done, or give --horizon, which needs --env-arg autoreset=false."
                if is_godot
                else "These environments cannot be reset in mid-episode, so give them a time limit."
            )
            raise EnvError(f"An evaluation episode has not ended after {longest:,} steps. {advice}")
        if longest >= too_long:
            too_long = np.inf
            ending = f"It is cut off at {horizon:,}" if horizon else f"Evaluation stops at {endless:,}"
            logger.warning(
                f"An evaluation episode has not ended after {longest:,} steps, and may be stuck in a "
                f"loop. {ending}. Set horizon, or give the environment a time limit."
            )
        yield rollout


def _count_infos(
    rollout: RolloutData,
    scored: Collection[str],
    frozen: Collection[str],
    first_episodes: Array,
    totals: Mapping[int, InfoTotals],
) -> None:
    """Add the numbers that the scored policies' agents got to the totals of their episodes."""
    for policy, experience in rollout.experiences.items():
        if policy not in scored:
            continue
        infos = infos_of(experience)
        segments = experience.segments[["env", "episode", "offset", "length"]].tolist()
        for agent, (env, episode, offset, length) in zip(experience.agents, segments, strict=True):
            own = totals[int(first_episodes[env]) + episode]
            own.add(agent, {}, policy in frozen)
            for info in filter(None, infos[offset : offset + length]):
                own.add(agent, dict(numbers_in(info)), policy in frozen)
