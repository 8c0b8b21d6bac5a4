"""One update of a run. `Trainer`, `Server` and `Learner` all learn through this."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paceline.config import Config
from paceline.config.schedules import value_at
from paceline.errors import InputError
from paceline.experience import EpisodeTable, Experience, RolloutData, is_fresh
from paceline.learning.exploration import with_less_noise
from paceline.learning.metrics import RECENT_EPISODES, cost_metrics, episode_metrics, learning_metrics
from paceline.learning.novelty import novelty_left
from paceline.learning.ppo import update_policy
from paceline.learning.self_play import after_update
from paceline.learning.state import TrainState
from paceline.learning.teams import SideReturns, team_metrics
from paceline.policy import Backend
from paceline.runs.health import meets_limit

_LONGEST_WAIT_FOR_A_COST = 50_000


def learn(
    state: TrainState, rollouts: Sequence[RolloutData], backends: Mapping[str, Backend], config: Config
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


def _scheduled(config: Config, state: TrainState) -> tuple[Config, float]:
    """The settings and the learning rate of this update."""
    if schedules := {**config.schedules, **state.schedules}:
        values = {name: value_at(points, state.env_steps) for name, points in schedules.items()}
        config = config.replace(schedules=schedules, **values)
    assert config.learning_rate is not None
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


def _check_costs_are_reported(state: TrainState, config: Config) -> None:
    """Some environments report a cost only at an episode's end, or only when it is not 0."""
    waited = state.episodes >= RECENT_EPISODES or state.env_steps >= min(
        config.steps, _LONGEST_WAIT_FOR_A_COST
    )
    if waited and not state.multiplier.reported:
        raise InputError(
            f"cost_limit is set, but none of {state.env_steps:,} steps had a number in info['cost']. "
            "Report it at every step, as 0 where there is no cost."
        )
