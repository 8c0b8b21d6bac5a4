"""One update of a run, and its metrics. `Trainer`, `Server` and `Learner` all learn through this."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from paceline.algorithms.exploration import with_less_noise
from paceline.algorithms.novelty import novelty_left
from paceline.algorithms.ppo import update_policy
from paceline.algorithms.self_play import after_update
from paceline.algorithms.state import TrainState
from paceline.algorithms.teams import SideReturns, team_metrics
from paceline.config import Settings
from paceline.config.values import value_at
from paceline.diagnostics.health import meets_limit
from paceline.errors import InputError
from paceline.policy import Backend
from paceline.rollout.episodes import EpisodeTable
from paceline.rollout.experience import Experience, RolloutData, is_fresh

_LONGEST_WAIT_FOR_A_COST = 50_000

RECENT_EPISODES = 20
"""Returns are averaged over an update's episodes, with earlier ones added if it has fewer than this."""


def learn(
    state: TrainState, rollouts: Sequence[RolloutData], backends: Mapping[str, Backend], config: Settings
) -> tuple[TrainState, dict[str, Any]]:
    """Return the next state and the update's metrics. No argument is changed, even if this fails."""
    config, learning_rate = _scheduled(config, state)
    # Training holds only sampled play to a cost limit.
    if config.eval_stochastic or config.cost_limit is not None:
        state = state.acting(stochastic=True)
    novelty = novelty_left(config, state.env_steps, state.version)
    batches, dropped_rows = _fresh_batches(state, rollouts, config.max_lag or 0)
    multiplier = state.multiplier
    if config.cost_limit is not None:
        multiplier = multiplier.updated(list(batches.values()), config.cost_limit)
    policies, by_policy = {}, {}
    for index, (name, policy) in enumerate(state.policies.items()):
        by_policy[name] = {"rows": 0.0}
        if name in batches:
            backend, generator = backends[name], np.random.default_rng([config.seed, state.version, index])
            with backend.training():
                policy, by_policy[name] = update_policy(
                    policy,
                    batches.pop(name),
                    backend,
                    config,
                    learning_rate,
                    novelty,
                    generator,
                    multiplier.value,
                )
            if config.cost_limit is not None and config.schedule == "linear":
                policy = with_less_noise(policy, state.env_steps / config.steps)
            by_policy[name] |= {each: getattr(config, each) for each in config.schedules}
            by_policy[name]["learning_rate"] = learning_rate
            if config.cost_limit is not None:
                by_policy[name]["cost_multiplier"] = multiplier.value
        policies[name] = policy.at_version(state.version + 1)

    episodes = EpisodeTable.concatenate([rollout.episodes for rollout in rollouts])
    returns, recent_episodes = episode_metrics(episodes, state.recent_episodes)
    state = state.replace(
        policies=policies,
        version=state.version + 1,
        env_steps=state.env_steps + sum(rollout.env_steps for rollout in rollouts),
        episodes=state.episodes + len(episodes),
        recent_episodes=recent_episodes,
        multiplier=multiplier,
        final_evaluation=None,
    )
    if config.cost_limit is not None:
        _check_costs_are_reported(state, config)
        returns["episode_cost"], recent_costs = cost_metrics(episodes, policies, state.recent_costs)
        # Long episodes span many versions, so the batch's own steps must meet the limit too.
        is_within = meets_limit(config, returns["episode_cost"]) and meets_limit(config, multiplier.latest)
        default = "latest" if is_within else "best"
        state = state.replace(recent_costs=recent_costs, default_checkpoint=default)
    if state.pool or config.teams:
        by_side = SideReturns.of(episodes, config.teams)
        if len(episodes):
            returns["teams"] = team_metrics(by_side)
        if state.pool:
            state, ratings = after_update(state, by_side, config)
            returns = ratings | returns
    counters = {"version": state.version, "env_steps": state.env_steps, "episodes": state.episodes}
    return state, counters | returns | learning_metrics(by_policy, episodes) | {"dropped_rows": dropped_rows}


def _scheduled(config: Settings, state: TrainState) -> tuple[Settings, float]:
    """The settings and the learning rate of this update."""
    if schedules := {**config.schedules, **state.schedules}:
        values = {name: value_at(points, state.env_steps) for name, points in schedules.items()}
        config = config.replace(schedules=schedules, **values)
    if config.schedule == "constant" or "learning_rate" in schedules:
        return config, config.learning_rate
    return config, config.learning_rate * max(0.0, 1 - state.env_steps / config.steps)


def _fresh_batches(
    state: TrainState, rollouts: Sequence[RolloutData], max_lag: int
) -> tuple[dict[str, Experience], int]:
    """The transitions of each policy that has any, and the number of stale ones that are left out."""
    batches, dropped_rows = {}, 0
    for name in state.policies:
        fresh = []
        for rollout in rollouts:
            experience = rollout.experiences.get(name)
            if experience is None or not experience.steps:
                continue
            if is_fresh(experience.version, state.version, max_lag):
                fresh.append(experience)
            else:
                dropped_rows += experience.steps
        if fresh:
            batches[name] = Experience.concatenate(fresh)
    return batches, dropped_rows


def _check_costs_are_reported(state: TrainState, config: Settings) -> None:
    """Some environments report a cost only at an episode's end, or only when it is not 0."""
    waited = state.episodes >= RECENT_EPISODES or state.env_steps >= min(
        config.steps, _LONGEST_WAIT_FOR_A_COST
    )
    if waited and not state.multiplier.reported:
        raise InputError(
            f"cost_limit is set, but none of {state.env_steps:,} steps had a number in info['cost']. "
            "Report it at every step, as 0 where there is no cost."
        )


def episode_metrics(
    finished: EpisodeTable, earlier: list[list[float]]
) -> tuple[dict[str, Any], list[list[float]]]:
    """Return the mean return and length, and the recent episodes to pass as `earlier` next time."""
    latest = np.column_stack([finished.returns, finished.column("length")])
    window = np.vstack([np.reshape(earlier, (-1, 2)), latest])[-max(RECENT_EPISODES, len(latest)) :]
    mean_return, mean_length = window.mean(axis=0).tolist() if len(window) else (None, None)
    return {"episode_return": mean_return, "episode_length": mean_length}, window[-RECENT_EPISODES:].tolist()


def cost_metrics(
    finished: EpisodeTable, learning: Collection[str], earlier: list[float]
) -> tuple[float | None, list[float]]:
    """Like `episode_metrics`, for the mean cost of the agents whose policies are `learning`."""
    latest = finished.mean_returns(np.isin(finished.policies, list(learning)), of="cost")
    window = np.append(earlier, latest)[-max(RECENT_EPISODES, len(latest)) :]
    return float(window.mean()) if len(window) else None, window[-RECENT_EPISODES:].tolist()


def learning_metrics(by_policy: Mapping[str, Mapping[str, float]], finished: EpisodeTable) -> dict[str, Any]:
    """PPO's metrics as a mean over all transitions, and then by policy and by agent."""
    trained = [metrics for metrics in by_policy.values() if metrics["rows"]]
    rows = sum(int(metrics["rows"]) for metrics in trained)
    names = dict.fromkeys(name for metrics in trained for name in metrics)
    means = {name: _mean(name, trained) for name in names}
    if trained:
        means["reward_min"] = min(metrics["reward_min"] for metrics in trained)
        means["reward_max"] = max(metrics["reward_max"] for metrics in trained)
    means["outliers"] = sum(int(metrics["outliers"]) for metrics in trained)
    policies = {name: dict(metrics) for name, metrics in by_policy.items()}
    # All opponents in the self-play pool are reported as one policy.
    labels = np.array(["past" if name.startswith("past/") else name for name in finished.policies], object)
    for name, returns in finished.returns_by(labels).items():
        policies.setdefault(name, {})["episode_return"] = float(returns.mean())
    by_agent = finished.returns_by(finished.agents)
    agents = {name: {"episode_return": float(returns.mean())} for name, returns in by_agent.items()}
    if len(finished.outcomes) > len(finished):
        means["team_return"] = float(finished.outcomes["total"].sum() / len(finished))
    return {"lag": 0.0} | means | {"rows": rows, "policies": policies, "agents": agents}


def _mean(name: str, by_policy: list[Mapping[str, float]]) -> float:
    """Over the transitions of the policies that have this metric."""
    having = [metrics for metrics in by_policy if name in metrics]
    return sum(each[name] * each["rows"] for each in having) / sum(each["rows"] for each in having)
