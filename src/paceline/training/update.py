"""One update of a run. `Trainer`, `Server` and `Learner` all learn through this."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from paceline.algorithms.hindsight import ComputeReward
from paceline.algorithms.interface import Algorithm, Metrics, PolicyState, TrainState, UpdateContext
from paceline.algorithms.normalization import Outliers, with_merged_statistics
from paceline.algorithms.registry import Extensions, algorithm_of
from paceline.config import Settings
from paceline.config.settings import usable_lag, with_chosen
from paceline.config.values import value_at
from paceline.policy import Backend
from paceline.rollout.episodes import EpisodeTable
from paceline.rollout.experience import Experience, RolloutData, is_fresh
from paceline.training.metrics import batch_metrics, episode_metrics, exploration_metrics, learning_metrics


def learn(
    state: TrainState,
    rollouts: Sequence[RolloutData],
    backends: Mapping[str, Backend],
    settings: Settings,
    compute_reward: ComputeReward | None = None,
) -> tuple[TrainState, Metrics]:
    """Return the next state and the update's metrics. No argument is changed, even if this fails."""
    algorithm, extensions = algorithm_of(settings), Extensions(settings)
    scheduled = _scheduled_values(settings, state)
    settings = with_chosen(settings, **scheduled)
    progress = state.env_steps / settings.steps if settings.schedule == "linear" else None
    batches, dropped_rows = _fresh_batches(state, rollouts, usable_lag(settings))
    if settings.eval_stochastic:
        state = state.acting(stochastic=True)
    state = extensions.before_update(state, list(batches.values()))

    policies: dict[str, PolicyState] = {}
    by_policy: dict[str, Metrics] = {}
    for index, (name, policy) in enumerate(state.policies.items()):
        by_policy[name] = {"rows": 0}
        if name in batches:
            generator = np.random.default_rng([settings.seed, state.version, index])
            context = UpdateContext(
                backends[name],
                settings,
                generator,
                progress,
                extensions.advantage_terms(state),
                compute_reward,
                extensions.cost_penalty(state),
            )
            with backends[name].training():
                policy, metrics = _update_policy(algorithm, policy, batches.pop(name), context)
            by_policy[name] = metrics | scheduled
        policies[name] = policy.at_version(state.version + 1)

    episodes = EpisodeTable.concatenate([rollout.episodes for rollout in rollouts])
    returns, recent_episodes = episode_metrics(episodes, state.recent_episodes)
    state = state.replace(
        policies=policies,
        version=state.version + 1,
        env_steps=state.env_steps + sum(rollout.env_steps for rollout in rollouts),
        episodes=state.episodes + len(episodes),
        recent_episodes=recent_episodes,
        default_checkpoint="latest",
        final_evaluation=None,
    )
    state, of_extensions = extensions.after_update(state, episodes)
    counters = {"version": state.version, "env_steps": state.env_steps, "episodes": state.episodes}
    return state, counters | returns | of_extensions | learning_metrics(by_policy, episodes) | {
        "dropped_rows": dropped_rows
    }


def _update_policy(
    algorithm: Algorithm, state: PolicyState, batch: Experience, context: UpdateContext
) -> tuple[PolicyState, Metrics]:
    """Run the algorithm, with all that any algorithm needs around it."""
    before = state.snapshot
    if before.architecture.memory_size:
        batch = batch.joined()
    if not batch.is_trained.any():
        return state, {"rows": 0}
    reported = frozenset(state.data.get("reported_outliers", ()))
    outliers = Outliers(before, context.settings, reported, state.data.get("reward_clip_bound", 0.0))
    batch = outliers.in_rewards(batch)

    state, metrics = algorithm.update(state, batch, context)

    # The statistics change only now, so that the algorithm saw each observation as the actors did.
    snapshot = state.snapshot.replace(masked=before.masked or bool(batch.segments["masked"].any()))
    if context.settings.normalize_observations:
        snapshot = with_merged_statistics(snapshot, batch, outliers)
    state = dataclasses.replace(state, snapshot=snapshot)
    state = state.with_data(
        reward_clip_bound=outliers.reward_clip_bound, reported_outliers=sorted(outliers.reported)
    )
    metrics |= exploration_metrics(batch, before, snapshot, metrics.get("entropy"))
    return state, metrics | batch_metrics(batch, before.version) | {"outliers": outliers.count}


def _scheduled_values(settings: Settings, state: TrainState) -> dict[str, float]:
    """Return the present value of the learning rate, and of every other setting that has a schedule."""
    rate = settings.learning_rate
    usual = [[0, rate], [settings.steps, 0 if settings.schedule == "linear" else rate]]
    schedules = {"learning_rate": usual, **settings.schedules, **state.schedules}
    return {name: value_at(points, state.env_steps) for name, points in schedules.items()}


def _fresh_batches(
    state: TrainState, rollouts: Sequence[RolloutData], max_lag: int
) -> tuple[dict[str, Experience], int]:
    """Return the transitions of each policy that has any, and the number of stale ones left out."""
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
