"""One PPO update of one policy. PPO, IPPO and MAPPO differ only in the transitions and inputs they pass."""

import dataclasses

import numpy as np

from paceline.algorithms.cost_critic import update_cost_critic
from paceline.algorithms.critic import estimate_values
from paceline.algorithms.discount import adapted_estimator
from paceline.algorithms.epochs import chunks_of, finite_result, run_epochs
from paceline.algorithms.exploration import exploration_metrics, sampled_entropy
from paceline.algorithms.input_statistics import merged_statistics
from paceline.algorithms.novelty import count_finds, novelty_advantages, novelty_weight
from paceline.algorithms.outliers import Outliers
from paceline.algorithms.state import PolicyState
from paceline.config import Settings
from paceline.policy import Backend, Chunks, Objective, Update
from paceline.rollout.experience import Experience
from paceline.spaces import Array

# A lagged transition has weight π_proximal / π_behaviour. The cap keeps one from dominating a minibatch.
_LARGEST_IMPORTANCE = 4.0


def update_policy(
    state: PolicyState,
    experience: Experience,
    backend: Backend,
    config: Settings,
    learning_rate: float,
    novelty_left: float,
    generator: np.random.Generator,
    cost_multiplier: float = 0.0,
) -> tuple[PolicyState, dict[str, float]]:
    """The next state, still with the old version, and the update's metrics."""
    snapshot = state.snapshot
    recurrent = bool(snapshot.architecture.memory_size)
    experience = experience.joined() if recurrent else experience
    is_trained = experience.is_trained
    if not is_trained.any():
        return state, {"rows": 0}
    outliers = Outliers(snapshot, config, state.reported_outliers, state.trusted_reward)
    experience = outliers.in_rewards(experience)
    chunks = chunks_of(experience, recurrent, config.chunk_length)
    lengths = state.lengths.merged(experience)
    estimator = adapted_estimator(config, lengths, experience.layout.action.num_continuous)

    update = backend.begin(snapshot, state.optimizer, experience)
    estimates = estimate_values(state, experience, update, estimator, config)
    advantages, targets = estimates.advantages, estimates.targets
    metrics = {"explained_variance": estimates.explained_variance}
    finds = state.finds
    if novelty_weight(config, finds, novelty_left):
        finds += count_finds(experience)
    novelty = novelty_weight(config, finds, novelty_left)
    if novelty:
        advantages += novelty * (advantages[is_trained].std() or 1) * novelty_advantages(snapshot, experience)
    if config.cost_limit is not None:
        state, costs = update_cost_critic(
            state, experience, chunks, backend, estimator, config, learning_rate, generator
        )
        penalties = cost_multiplier * (advantages[is_trained].std() or 1) * costs.advantages
        advantages = (advantages - penalties) / (1 + cost_multiplier)
        metrics["cost_explained_variance"] = costs.explained_variance

    targets["advantage"] = advantages
    _set_policy_weights(targets, experience, is_trained, snapshot.version, update, chunks)
    warming_up = state.warmup > 0
    update.prepare(targets, chunks, Objective.of(config, critic_only=warming_up))
    metrics = run_epochs(update, chunks, targets, config, learning_rate, generator) | metrics
    weights, optimizer = finite_result(update, snapshot.version)
    if warming_up:  # A backend need not run an actor that does not learn.
        metrics["entropy"] = sampled_entropy(experience)

    # The statistics change only now, so that the epochs saw each observation as the actors did.
    snapshot = snapshot.replace(
        weights=weights,
        return_statistics=estimates.return_statistics,
        masked=snapshot.masked or bool(experience.segments["masked"].any()),
        **(
            merged_statistics(snapshot, experience, outliers, config) if config.normalize_observations else {}
        ),
    )
    metrics |= exploration_metrics(experience, state.snapshot, snapshot, metrics["entropy"])
    metrics |= _batch_metrics(experience, is_trained, snapshot.version) | {
        "outliers": outliers.count,
        "novelty_weight": novelty,
        "gamma": estimator.gamma,
        "gae_lambda": estimator.gae_lambda,
    }
    state = dataclasses.replace(
        state,
        snapshot=snapshot,
        # Adam counts its steps for both networks, and the actor's first ones need their bias correction.
        optimizer={} if warming_up else optimizer,
        critic_memory=estimates.critic_memory,
        finds=finds,
        lengths=lengths,
        warmup=max(state.warmup - 1, 0),
        trusted_reward=outliers.trusted_reward,
        reported_outliers=outliers.reported,
    )
    return state, metrics


def _set_policy_weights(
    targets: Array, experience: Experience, is_trained: Array, version: int, update: Update, chunks: Chunks
) -> None:
    """Set each transition's importance weight, for decoupled PPO (Hilton, Cobbe and Schulman, 2022).

    The ratio is clipped around the current policy, and each transition is weighted by its action's
    probability now over that when it was taken. On on-policy data this is plain PPO.
    """
    rows = experience.rows
    own = is_trained & ~rows["foreign"]
    targets["policy_weight"], targets["proximal_log_prob"] = own, np.where(own, rows["log_prob"], 0)
    lagged = np.flatnonzero(own & ((rows["version"] != version) | rows["supplied"]))
    if len(lagged):
        proximal = targets["proximal_log_prob"][lagged] = update.log_probs(chunks)[lagged]
        log_ratio = np.minimum(proximal - rows["log_prob"][lagged], np.log(_LARGEST_IMPORTANCE))
        targets["policy_weight"][lagged] = np.exp(log_ratio)


def _batch_metrics(experience: Experience, is_trained: Array, version: int) -> dict[str, float]:
    closed_at = np.maximum(experience.rows["version"], experience.per_row("version"))[is_trained]
    rewards = experience.rows["reward"][is_trained]
    return {
        "lag": float(version - closed_at.mean()),
        "rows": len(rewards),
        "reward_min": float(rewards.min()),
        "reward_max": float(rewards.max()),
    }
