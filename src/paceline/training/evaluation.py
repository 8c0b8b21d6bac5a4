"""Playing episodes to measure a policy."""

import dataclasses
import logging
from collections.abc import Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass
from time import monotonic
from typing import Any

import numpy as np

from paceline.config.values import checked, count
from paceline.envs.facts import Facts
from paceline.envs.recipe import Recipe, is_env
from paceline.envs.source import Wants
from paceline.errors import InputError
from paceline.experience.episodes import Episodes
from paceline.sampling.cast import Cast
from paceline.sampling.collector import Collector
from paceline.sampling.mapping import EpisodeId, sides
from paceline.spaces import Array

# A deterministic policy can circle for ever in an environment that has no time limit.
_LAST_RESORT_STEPS = 100_000
_SUSPICIOUS_STEPS = 20_000
_STEPS_BETWEEN_CUTS = 1000
_SECONDS_BETWEEN_PROGRESS = 5.0
# Keeps evaluation's episodes apart from those that training played with the same seed.
_SEED_OFFSET = 2**63
_SELF, _OPPONENT = "policy", "opponent"


@dataclass(frozen=True)
class Evaluation:
    """With several agents, an episode's return is their mean. Against an opponent it is the policy's own."""

    mean_return: float
    std_return: float
    mean_length: float
    episodes: int
    returns: list[float]
    policies: dict[str, dict[str, float]]
    """`mean_return` and `std_return` by policy."""
    agents: dict[str, dict[str, float]]
    """The same by agent."""
    wins: int | None = None
    draws: int | None = None
    losses: int | None = None

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}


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
) -> Evaluation:
    """Play exactly `episodes` episodes. `policy` and `env` take the same forms as for a `Sampler`.

    With an `opponent`, the policy takes each side in turn and the opponent the others. An episode is won if
    the policy's agents get a higher mean return than the opponent's.
    """
    frames = Cast.frame_stack(policy)
    recipe = env if isinstance(env, Recipe) else Recipe.of(env, env_args, frame_stack=frames)
    episodes, seed = checked("episodes", count(), episodes), checked("seed", count(0), seed)
    horizon = None if horizon is None else checked("horizon", count(), horizon)
    source = recipe.open(range(min(episodes, 8) if recipe.sized else len(recipe.factories)), seed)
    with nullcontext() if is_env(env) else closing(source):  # What the caller made stays the caller's.
        facts = Facts.of(source)
        cast = (
            Cast(policy, policy_map, facts)
            if opponent is None
            else _match(policy, opponent, policy_map, facts)
        )
        # A limit in an environment's spec cuts nothing, and in a turn-based game it counts rounds.
        usual_steps = horizon or (source.time_limit or 0) * len(facts.layouts)
        keeps_own_limit = source._batched and source.time_limit
        if horizon is None and source.restartable and not keeps_own_limit:
            horizon = usual_steps + _LAST_RESORT_STEPS
        wants = Wants(horizon=horizon)
        plan = cast.plan(recorded=False, wants=wants, seed=seed + _SEED_OFFSET, deterministic=deterministic)
        collector = Collector(source, plan)
        collector.actors = cast.actors
        played = _play(collector, episodes, usual_steps + _SUSPICIOUS_STEPS)
    return _summary(played, matched=opponent is not None)


def _play(collector: Collector, episodes: int, too_long: float) -> Episodes:
    """Each environment has its quota in advance. Taking the first to finish would favour short episodes."""
    count, log = collector.source.num_envs, logging.getLogger("paceline")
    quotas = (episodes + count - 1 - np.arange(count)) // count
    parts, finished, steps, shown_at = [], np.zeros(count, np.int64), 0, monotonic()
    while (finished < quotas).any() and not collector.exhausted:
        collector.run(_STEPS_BETWEEN_CUTS, quotas - finished)
        rollout = collector.cut()[0]
        parts.append(rollout._finished)
        finished += np.bincount(parts[-1].column("env"), minlength=count)
        steps += rollout.env_steps
        if (longest := collector.recorder.envs["tick"].max()) >= too_long:
            too_long, horizon = np.inf, collector.plan.wants.horizon
            cut_off = f" It is cut off at {horizon:,}." if horizon else ""
            log.warning(
                f"An evaluation episode has not ended after {longest:,} steps, and may be going round in "
                f"circles.{cut_off} Set horizon, or give the environment a time limit."
            )
        if monotonic() - shown_at >= _SECONDS_BETWEEN_PROGRESS:
            shown_at = monotonic()
            log.info(f"Evaluating: {finished.sum()} of {episodes} episodes, {steps:,} steps")
    if not finished.any():
        raise InputError("The environments retired before any episode ended.")
    return Episodes.concatenate(parts)


def _match(policy: Any, opponent: Any, policy_map: Any, facts: Facts) -> Cast:
    teams = sides(facts.layouts)
    if len(teams) < 2:
        raise InputError("An opponent needs an environment with at least two agents.")
    casts = {_SELF: Cast(policy, policy_map, facts), _OPPONENT: Cast(opponent, None, facts)}

    def seat(agent: str, episode: EpisodeId) -> str:
        side = _SELF if agent in teams[sum(episode) % len(teams)] else _OPPONENT
        return _label(side, casts[side].rule(agent, episode), casts[side])

    named = {
        _label(side, name, cast): actor for side, cast in casts.items() for name, actor in cast.actors.items()
    }
    return Cast(named, seat, facts)


def _label(side: str, name: str, cast: Cast) -> str:
    return side if len(cast.actors) == 1 else f"{side}/{name}"


def _summary(played: Episodes, matched: bool) -> Evaluation:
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
