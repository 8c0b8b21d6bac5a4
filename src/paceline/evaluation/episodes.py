"""Playing episodes to measure a policy."""

import dataclasses
from collections.abc import Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass
from time import monotonic
from typing import Any

import numpy as np

from paceline.config import Config
from paceline.config.values import as_env_args, checked, count
from paceline.envs import AdapterOptions, EnvFactory, EnvInfo, is_env
from paceline.errors import InputError, logger
from paceline.experience import EpisodeTable
from paceline.sampling import Collector, CollectorConfig, EpisodeId, PolicySet, env_factory_for, sides
from paceline.spaces import Array

# A deterministic policy can loop forever in an environment that has no time limit.
_LAST_RESORT_STEPS = 100_000
_SUSPICIOUS_STEPS = 20_000
_STEPS_BETWEEN_CUTS = 1000
_SECONDS_BETWEEN_PROGRESS = 5.0
# Keeps evaluation's episodes apart from those that training played with the same seed.
_SEED_OFFSET = 2**63
_SELF, _OPPONENT = "policy", "opponent"


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`.

    With several agents, an episode's return is the mean over agents. Against an opponent, it is the mean over
    the policy's own agents.

    Args:
        mean_return: The mean episode return.
        std_return: The standard deviation of the episode returns.
        mean_length: The mean episode length, in environment steps.
        episodes: The number of episodes played.
        returns: The return of each episode.
        policies: `mean_return` and `std_return` by policy.
        agents: `mean_return` and `std_return` by agent.
        wins: The episodes in which the policy's return was above the opponent's. None without an opponent.
        draws: The episodes in which the two were equal. None without an opponent.
        losses: The episodes in which it was below. None without an opponent.
    """

    mean_return: float
    std_return: float
    mean_length: float
    episodes: int
    returns: list[float]
    policies: dict[str, dict[str, float]]
    agents: dict[str, dict[str, float]]
    wins: int | None = None
    draws: int | None = None
    losses: int | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that are not None, as JSON-compatible data."""
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}


@dataclass(frozen=True)
class RunEnv:
    """A run's environment, which `evaluate` seeds as the run's `seed_each_episode` says."""

    factory: EnvFactory
    config: Config


def evaluate(
    policy: Any,
    env: Any,
    episodes: int = 10,
    *,
    deterministic: bool = True,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
    policy_map: Any = None,
    opponent: Any = None,
    horizon: int | None = None,
    reset_options: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Measure a policy's return over a fixed number of episodes.

    Args:
        policy: A Policy, an Actor, "random" or a function of the observation, or a dict of those by name.
        env: A name, a factory, a list of those, or an environment, which is left open.
        episodes: The number of episodes to play.
        deterministic: Take the most likely actions instead of sampling.
        seed: Seeds the resets and the sampled actions. The episodes differ from training's with that seed.
        env_args: Keyword arguments for the environment.
        policy_map: A dict or a function from agent to policy name, as for `Sampler`.
        opponent: An opponent, in the same forms as `policy`. The policy takes each side in turn, and the
            opponent the others. The policy wins an episode if its agents get the higher mean return.
        horizon: Truncate episodes after this many steps. Default: the environment's own limit, with a
            cut-off 100,000 steps beyond it where the environment can be reset mid-episode.
        reset_options: The `options` of every reset.
    """
    if not isinstance(reset_options, Mapping | None):
        raise InputError(f"reset_options must be a dict, not {reset_options!r:.60}.")
    seed_once = False
    if isinstance(env, RunEnv):
        env, seed_once = env.factory, env.config.seed_each_episode is False
    env_args = as_env_args(env_args)
    env_factory = env if isinstance(env, EnvFactory) else env_factory_for(policy, env, env_args)
    episodes, seed = checked("episodes", count(), episodes), checked("seed", count(0), seed)
    horizon = None if horizon is None else checked("horizon", count(), horizon)
    adapter = env_factory.open(
        range(min(episodes, 8) if env_factory.sized else len(env_factory.factories)), seed
    )
    with nullcontext() if is_env(env) else closing(adapter):  # The caller closes its own environment.
        env_info = EnvInfo.of(adapter)
        policies = PolicySet.for_playing(policy, policy_map, env_info)
        if opponent is not None:
            policies = _match(policies, PolicySet.for_playing(opponent, None, env_info), env_info)
        # A time limit in the spec does not itself truncate, and in a turn-based game it counts rounds.
        usual_steps = horizon or (adapter.time_limit or 0) * len(env_info.layouts)
        keeps_own_limit = adapter.batched and adapter.time_limit
        if horizon is None and adapter.restartable and not keeps_own_limit:
            horizon = usual_steps + _LAST_RESORT_STEPS
        options = AdapterOptions(horizon=horizon, seed_once=seed_once)
        config = CollectorConfig(
            policies.recording(False), options, seed=seed + _SEED_OFFSET, deterministic=deterministic
        )
        collector = Collector(adapter, config)
        collector.options = dict(reset_options) if reset_options else None
        played = _play(collector, episodes, usual_steps + _SUSPICIOUS_STEPS)
    return _summary(played, matched=opponent is not None)


def _play(collector: Collector, episodes: int, too_long: float) -> EpisodeTable:
    """Each environment has its quota in advance. Taking the first to finish would favour short episodes."""
    count = collector.adapter.num_envs
    quotas = (episodes + count - 1 - np.arange(count)) // count
    parts, finished, steps, shown_at = [], np.zeros(count, np.int64), 0, monotonic()
    while (finished < quotas).any() and not collector.exhausted:
        collector.run(_STEPS_BETWEEN_CUTS, quotas - finished)
        rollout = collector.cut()[0]
        parts.append(rollout.episodes)
        finished += np.bincount(parts[-1].column("env"), minlength=count)
        steps += rollout.env_steps
        if (longest := collector.recorder.envs["tick"].max()) >= too_long:
            too_long, horizon = np.inf, collector.config.adapter_options.horizon
            cut_off = f" It is cut off at {horizon:,}." if horizon else ""
            logger.warning(
                f"An evaluation episode has not ended after {longest:,} steps, and may be stuck in a "
                f"loop.{cut_off} Set horizon, or give the environment a time limit."
            )
        if monotonic() - shown_at >= _SECONDS_BETWEEN_PROGRESS:
            shown_at = monotonic()
            logger.info(f"Evaluating: {finished.sum()} of {episodes} episodes, {steps:,} steps")
    if not finished.any():
        raise InputError("The environments retired before any episode ended.")
    return EpisodeTable.concatenate(parts)


def _match(own: PolicySet, opponent: PolicySet, env_info: EnvInfo) -> PolicySet:
    """Combine two sets so that they take each side in turn."""
    teams, players = sides(env_info.layouts), {_SELF: own, _OPPONENT: opponent}
    if len(teams) < 2:
        raise InputError("An opponent needs an environment with at least two agents.")

    def label(player: str, name: str) -> str:
        return player if len(players[player].actors) == 1 else f"{player}/{name}"

    def rule(agent: str, episode: EpisodeId) -> str:
        player = _SELF if agent in teams[sum(episode) % len(teams)] else _OPPONENT
        return label(player, players[player].rule(agent, episode))

    named = {
        label(player, name): actor for player in players for name, actor in players[player].actors.items()
    }
    return PolicySet.for_playing(named, rule, env_info)


def _summary(played: EpisodeTable, matched: bool) -> Evaluation:
    def described(labels: Array) -> dict[str, dict[str, float]]:
        groups = played.returns_by(labels)
        return {
            name: {"mean_return": float(each.mean()), "std_return": float(each.std())}
            for name, each in groups.items()
        }

    returns, record = played.returns, {}
    if matched:
        ours = np.array([name.startswith(_SELF) for name in played.policies])
        returns, theirs = played.mean_returns(ours), played.mean_returns(~ours)
        record = {"wins": int((returns > theirs).sum()), "losses": int((returns < theirs).sum())}
        record["draws"] = len(returns) - sum(record.values())
    return Evaluation(
        float(returns.mean()),
        float(returns.std()),
        float(played.column("length").mean()),
        len(returns),
        returns.tolist(),
        described(played.policies),
        described(played.agents),
        **record,
    )
