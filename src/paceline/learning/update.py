"""One update of a run. `Trainer`, `Server` and `Learner` all learn through this."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paceline.config import Config
from paceline.experience import EpisodeTable, Experience, RolloutData, is_fresh
from paceline.learning.metrics import episode_metrics, learning_metrics
from paceline.learning.novelty import novelty_left
from paceline.learning.ppo import update_policy
from paceline.learning.self_play import next_pool
from paceline.learning.state import TrainState
from paceline.policy import Backend


def learn(
    state: TrainState, rollouts: Sequence[RolloutData], backends: Mapping[str, Backend], config: Config
) -> tuple[TrainState, dict[str, Any]]:
    """Return the next state and the update's metrics. No argument is changed, even if this fails."""
    assert config.learning_rate is not None
    remaining = max(0.0, 1 - state.env_steps / config.steps) if config.schedule == "linear" else 1.0
    learning_rate = config.learning_rate * remaining
    novelty = novelty_left(config, state.env_steps, state.version)
    policies, by_policy, dropped_rows = {}, {}, 0
    for index, (name, policy) in enumerate(state.policies.items()):
        fresh = []
        for rollout in rollouts:
            experience = rollout.experiences.get(name)
            if experience is None or not experience.steps:
                continue
            if is_fresh(experience.version, state.version, config.max_lag or 0):
                fresh.append(experience)
            else:
                dropped_rows += experience.steps
        by_policy[name] = {"rows": 0.0}
        if fresh:
            generator = np.random.default_rng([config.seed, state.version, index])
            with backends[name].training():
                policy, by_policy[name] = update_policy(
                    policy,
                    Experience.concatenate(fresh),
                    backends[name],
                    config,
                    learning_rate,
                    novelty,
                    generator,
                )
            by_policy[name]["learning_rate"] = learning_rate
        policies[name] = policy.at_version(state.version + 1)

    episodes = EpisodeTable.concatenate([rollout.episodes for rollout in rollouts])
    returns, recent_episodes = episode_metrics(episodes, state.recent_episodes)
    state = state.replace(
        policies=policies,
        version=state.version + 1,
        env_steps=state.env_steps + sum(rollout.env_steps for rollout in rollouts),
        episodes=state.episodes + len(episodes),
        recent_episodes=recent_episodes,
        pool=next_pool(state.pool, next(iter(policies.values())).snapshot, config.pool_every),
    )
    counters = {"version": state.version, "env_steps": state.env_steps, "episodes": state.episodes}
    return state, counters | returns | learning_metrics(by_policy, episodes) | {"dropped_rows": dropped_rows}
