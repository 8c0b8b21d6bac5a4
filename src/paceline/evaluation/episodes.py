"""`evaluate`, its options, and the loop that plays the episodes."""

import dataclasses
import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from paceline.config import Settings
from paceline.config.values import TEXT, as_env_args, checked, count, number, table
from paceline.envs import Adapter, EnvFactory, EnvInfo, RolloutOptions, is_env
from paceline.envs.compiled.adapter import CompiledAdapter
from paceline.errors import EnvError, InputError, logger
from paceline.evaluation.log import CsvPath, EvalLog, episode_row, open_log
from paceline.evaluation.matches import Match, for_every_side
from paceline.evaluation.results import Evaluation, InfoTotals, summarize
from paceline.policy import Network, Policy, network_of
from paceline.policy.temperature import TemperedActor, as_temperature
from paceline.rollout.actors import architecture_of
from paceline.rollout.collector import Collector
from paceline.rollout.episodes import EpisodeTable
from paceline.rollout.experience import RolloutData
from paceline.rollout.policy_set import PolicySet, env_factory_for
from paceline.runs.folder import Which
from paceline.runs.loading import load_opponent
from paceline.spaces import Array

# A deterministic policy can loop forever in an environment that has no time limit.
_LAST_RESORT_STEPS = 100_000
_SUSPICIOUS_STEPS = 20_000
# An episode that cannot be cut off raises an error after this many steps.
_ENDLESS_STEPS = 1_000_000
_ENDLESS_GODOT_STEPS = 100_000  # 3.7 hours of play at Godot's default rate.
# Progress is logged only between rollouts, so they start short for a simulator in Python. A cut costs as much
# as many quick steps, so they grow as episodes end.
_STEPS_BETWEEN_CUTS, _COMPILED_STEPS_BETWEEN_CUTS, _MOST_GROWTH = 100, 1000, 16
# Keeps evaluation's episodes apart from those that training played with the same seed.
_SEED_OFFSET = 2**63


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """The options of an evaluation. A field with no description is that argument of `evaluate` or `compare`.

    `SavedRun.options` fills the ones that are left open with a run's own values.
    """

    # What to load. These go into the policy and the factory that `play` is given.
    env: Any = None
    env_args: Mapping[str, Any] | None = None
    wrapper: Sequence[str] | None = None
    """The wrappers to use in place of a run's."""
    checkpoint: Which = None
    bare_baselines: bool = False
    trust: bool = False

    # Which episodes to play.
    episodes: int = 10
    seed: int | None = 0
    horizon: int | None = None
    reset_options: Mapping[str, Any] | None = None
    seed_once: bool = False
    """Whether only an environment's first reset gets a seed."""
    step_budget: float = math.inf
    """No episode begins after about this many steps, so there may be fewer than `episodes`."""
    borrows: bool = False
    """Whether the environments stay open in the factory's cache, for the next evaluation."""

    # Who plays, and whose results count.
    deterministic: bool | None = None
    temperature: float | None = None
    policy_map: Any = None
    opponent: Any = None
    teams: Mapping[str, str] | None = None
    handicap: bool = False
    """Whether `Evaluation.sides` corrects for the advantage of one side in a lopsided game."""
    scored: Collection[str] | None = None
    """The policies whose agents' returns count, if there is no opponent. None is all of them."""
    frozen: Collection[str] = ()
    """The policies that did not learn. Their costs do not count, as under a cost limit in training."""
    cost_limit: float | None = None

    # What to write.
    purpose: str = "evaluation"
    """What its steps are counted as."""
    episodes_csv: CsvPath = None
    steps_csv: CsvPath = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.reset_options, Mapping | None):
            raise InputError(f"reset_options must be a dict, not {self.reset_options!r:.60}.")
        object.__setattr__(self, "env_args", as_env_args(self.env_args))
        object.__setattr__(self, "episodes", checked("episodes", count(), self.episodes))
        object.__setattr__(self, "teams", checked("teams", table(TEXT), self.teams or {}))
        if self.seed is not None:
            object.__setattr__(self, "seed", checked("seed", count(0), self.seed))
        if self.cost_limit is not None:
            object.__setattr__(self, "cost_limit", checked("cost_limit", number(), self.cost_limit))
        if self.horizon is not None:
            object.__setattr__(self, "horizon", checked("horizon", count(), self.horizon))

    @staticmethod
    def for_run(settings: Settings) -> "EvalOptions":
        """Return options with a run's cost limit, horizon, teams and way of seeding."""
        return EvalOptions(
            cost_limit=settings.cost_limit,
            horizon=settings.horizon,
            teams=settings.teams,
            seed_once=not settings.seed_each_episode,
        )

    @property
    def keep_open(self) -> bool:
        """Whether `env` is the caller's own object, which evaluation must not close."""
        return is_env(self.env)

    def replace(self, **changes: Any) -> "EvalOptions":
        return dataclasses.replace(self, **changes)

    def open_log(self, episodes: int) -> AbstractContextManager[EvalLog]:
        """Open the CSV files and the progress count for this many episodes in all."""
        return open_log(episodes, self.episodes_csv, self.steps_csv, self.overwrite)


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
    cost_limit: float | None = None,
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
        cost_limit: The limit on the mean cost that `over_limit` and `share_over_limit` are about.
        overwrite: Let the CSV files replace files that Paceline did not write.
        trust: Import the scripts that an opponent's run from someone else names.
    """
    options = EvalOptions(
        env=env,
        env_args=env_args,
        trust=trust,
        episodes=episodes,
        seed=seed,
        horizon=horizon,
        reset_options=reset_options,
        deterministic=deterministic,
        temperature=temperature,
        policy_map=policy_map,
        opponent=opponent,
        teams=teams,
        cost_limit=cost_limit,
        episodes_csv=episodes_csv,
        steps_csv=steps_csv,
        overwrite=overwrite,
    )
    return play(policy, env_factory_for(policy, env, options.env_args or {}), options)


def envs_to_play(factory: EnvFactory, episodes: int) -> range:
    """Return the indices of the environments to open for this many episodes."""
    return range(min(episodes, 8) if factory.sized else len(factory.factories))


def play(policy: Any, factory: EnvFactory, options: EvalOptions, log: EvalLog | None = None) -> Evaluation:
    """Play the episodes and return the result. Without a `log`, it opens one as the options say."""
    if log is None:
        with options.open_log(options.episodes) as own_log:
            return play(policy, factory, options, own_log)
    seed = checked("seed", count(0), options.seed)
    options = options.replace(opponent=load_opponent(options.opponent, options.trust))
    if options.deterministic is None:
        policy, options = _with_default_sampling(policy, options)
    with _opened(factory, options, seed) as adapter:
        env_info = EnvInfo.of(adapter)
        policies, scored, match = _policies(policy, options, env_info)
        # A declared time limit does not itself truncate, and in a turn-based game it counts rounds.
        usual_steps = options.horizon or (adapter.info.time_limit or 0) * len(env_info.layouts)
        horizon = options.horizon or _last_resort_horizon(factory, adapter, usual_steps)
        collector = _collector(
            adapter,
            policies,
            options.replace(horizon=horizon),
            seed,
            records_steps=bool(log.takes_steps or match),
        )
        quotas = _quotas(adapter, options.episodes)
        first_episodes = np.cumsum(quotas) - quotas
        parts = []
        totals = defaultdict[int, InfoTotals](InfoTotals)
        for rollout in _rollouts(collector, quotas, usual_steps, options.step_budget, factory.is_godot):
            parts.append(rollout.episodes)
            _count_infos(rollout, scored, options.frozen, first_episodes, totals)
            if match:
                match.add(rollout)
            if log.takes_steps:
                log.add_steps(rollout, first_episodes, adapter.info.multi_agent, factory.frame_stack)
            log.advance(len(rollout.episodes), rollout.env_steps)
    played = EpisodeTable.concatenate(parts).in_order()
    if not len(played):
        raise InputError("The environments retired before any episode ended.")
    numbers = (first_episodes[played.column("env")] + played.column("episode")).tolist()
    is_scored = np.array([name in scored for name in played.policies])
    result = summarize(
        played, is_scored, [totals[key] for key in numbers], match is not None, options.cost_limit
    )
    if match:
        result = dataclasses.replace(result, sides=match.records(played, is_scored, options.handicap))
    if log.add_episode:
        for key, episode, score in zip(numbers, played, result.returns, strict=True):
            row = episode_row(key, episode, score, totals[key], adapter.info.multi_agent)
            log.add_episode(log.labels | row)
    return result


def _opened(factory: EnvFactory, options: EvalOptions, seed: int) -> AbstractContextManager[Adapter]:
    envs = envs_to_play(factory, options.episodes)
    if options.borrows:
        return factory.borrow(envs, seed)
    adapter = factory.open(envs, seed)
    return nullcontext(adapter) if options.keep_open else closing(adapter)


def _quotas(adapter: Adapter, episodes: int) -> Array:
    """Return each environment's number of episodes. Taking the first to finish would favour short ones."""
    if adapter.info.agents_apart and adapter.info.multi_agent:  # With fewer, some policy might play none.
        episodes = max(episodes, adapter.num_envs)
    return (episodes + adapter.num_envs - 1 - np.arange(adapter.num_envs)) // adapter.num_envs


def _last_resort_horizon(factory: EnvFactory, adapter: Adapter, usual_steps: int) -> int | None:
    """Return where to cut off an episode that has no horizon, or None if it is not to be cut off."""
    keeps_own_limit = adapter.info.batched and adapter.info.time_limit
    if adapter.info.restartable and not keeps_own_limit and not factory.is_godot:
        return usual_steps + _LAST_RESORT_STEPS
    return None


def _with_default_sampling(policy: Any, options: EvalOptions) -> tuple[Any, EvalOptions]:
    """Return the policy and options with which each player samples only if its snapshot is stochastic."""
    sides = [side if isinstance(side, Mapping) else {"": side} for side in (policy, options.opponent)]
    ways = {_is_stochastic(player) for side in sides for player in side.values() if architecture_of(player)}
    if len(ways) < 2:
        return policy, options.replace(deterministic=True not in ways)
    if options.temperature is None:
        policy = _sampling_if_stochastic(policy)
    return policy, options.replace(deterministic=True, opponent=_sampling_if_stochastic(options.opponent))


def _is_stochastic(player: Any) -> bool:
    return bool(architecture_of(player) and player.snapshot.stochastic)


def _sampling_if_stochastic(player: Any) -> Any:
    if isinstance(player, Mapping):
        return {name: _sampling_if_stochastic(member) for name, member in player.items()}
    return at_temperature(player, 1.0) if _is_stochastic(player) else player


def _policies(
    policy: Any, options: EvalOptions, env_info: EnvInfo
) -> tuple[PolicySet, Collection[str], Match | None]:
    """Return all players, the names of those whose returns count, and the match against any opponent."""
    if options.temperature is not None:
        policy = at_temperature(policy, options.temperature)
    if options.opponent is None:
        policies = PolicySet.for_playing(policy, options.policy_map, env_info)
        if options.scored and policies.specs.keys() - options.scored:
            env_info.require_shared_episodes("A comparison of runs with frozen policies")
        return policies, options.scored or policies.specs, None
    env_info.require_shared_episodes("An opponent")
    own = for_every_side(policy, options.policy_map, env_info, "policy")
    opponent = for_every_side(options.opponent, None, env_info, "opponent")
    match = Match(own, opponent, env_info, options.teams or {})
    return match.policies, match.own, match


def at_temperature(policy: Any, temperature: float) -> Any:
    """Return a policy, or a dict of them, that samples at this temperature. Scripts stay as they are."""
    if isinstance(policy, Mapping):
        return {name: at_temperature(member, temperature) for name, member in policy.items()}
    network = network_of(policy) if isinstance(policy, Policy) else policy
    return TemperedActor(network, as_temperature(temperature)) if isinstance(network, Network) else policy


def _collector(
    adapter: Adapter, policies: PolicySet, options: EvalOptions, seed: int, records_steps: bool
) -> Collector:
    infos = not adapter.info.compiled or bool(cast(CompiledAdapter, adapter).declaration.info_names)
    rollout_options = RolloutOptions(
        infos=infos,
        horizon=options.horizon,
        seed_once=options.seed_once,
        seed=seed + _SEED_OFFSET,
        deterministic=bool(options.deterministic),
        record_infos=infos,
        purpose=options.purpose,
    )
    collector = Collector(adapter, policies.recording(infos or records_steps), rollout_options)
    collector.reset_options = dict(options.reset_options) if options.reset_options else None
    return collector


def _rollouts(
    collector: Collector, quotas: Array, usual_steps: int, steps_left: float, is_godot: bool
) -> Iterator[RolloutData]:
    """Yield rollouts until each environment has played its quota, or `steps_left` is used up."""
    fewest = steps = _COMPILED_STEPS_BETWEEN_CUTS if collector.adapter.info.compiled else _STEPS_BETWEEN_CUTS
    finished = np.zeros_like(quotas)
    horizon = collector.options.horizon
    too_long: float = usual_steps + _SUSPICIOUS_STEPS
    endless = usual_steps + (_ENDLESS_GODOT_STEPS if is_godot else _ENDLESS_STEPS)
    while (finished < quotas).any() and not collector.exhausted:
        collector.run(steps, quotas - finished)
        rollout = collector.cut()
        finished += np.bincount(rollout.episodes.column("env"), minlength=len(quotas))
        steps_left -= rollout.env_steps
        if steps_left <= 0:  # Dropping the episodes in progress would favour short ones.
            quotas = np.minimum(quotas, finished + 1)
            steps_left = math.inf
        longest = collector.recorder.envs["tick"][finished < quotas].max(initial=0)
        if len(rollout.episodes):
            steps = min(steps + fewest // 4, _MOST_GROWTH * fewest)
        steps = int(min(steps, max(steps_left / len(quotas), fewest)))
        if not horizon and longest >= endless:
            advice = (
                "Have the game set done, or give --horizon, which needs --env-arg autoreset=false."
                if is_godot
                else "These environments cannot be reset in mid-episode, so give them a time limit."
            )
            raise EnvError(f"An evaluation episode has not ended after {endless:,} steps. {advice}")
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
    """Add the numbers in the scored policies' infos to the totals of their episodes."""
    for policy, experience in rollout.experiences.items():
        if policy not in scored:
            continue
        segments = experience.segments[["env", "episode", "offset", "length"]].tolist()
        for agent, (env, episode, offset, length) in zip(experience.agents, segments, strict=True):
            columns = experience.info_columns(np.arange(offset, offset + length))
            totals[int(first_episodes[env]) + episode].add(agent, columns, policy in frozen)
