"""What PPO adapts as it runs: the discount, the step size, and a novelty bonus for sparse rewards.

docs/benchmarks.md has the measurements. Each keeps what it has seen in the policy's `data`.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from paceline.algorithms.advantages import AdvantageEstimator
from paceline.algorithms.interface import (
    Metrics,
    OnPolicyStep,
    PolicyState,
    SideAdvantages,
    Start,
    UpdateContext,
)
from paceline.config import Settings
from paceline.envs.steps import TERMINATED
from paceline.policy import Snapshot, features_of
from paceline.rollout.experience import Experience
from paceline.rollout.tables import CUT
from paceline.spaces import Array

_HIGHEST_GAMMA = 0.999
_FASTEST_FALL, _FASTEST_RISE, _SMALLEST_RATE_SCALE = 0.3, 1.5, 1e-3
# A trained actor explores little, so that a usual step would change it far more than a new one.
_FIRST_RATE_SCALE_IF_TRAINED = 0.1

ENOUGH_REWARD_EVENTS = 20
_DENSE_EVENTS, _DENSE_PENALTIES = 0.01, 0.2  # With a larger share of either, one batch is enough.
_FADING_PROGRESS, _FADING_UPDATES = 0.5, 100
_LOOK_AHEAD = AdvantageEstimator(gamma=1.0, gae_lambda=0.95, normalize_advantages=True)


def start_additions(start: Start) -> dict[str, Any]:
    """Return their entries of a new policy's `data`."""
    return {
        "longest_episode": 0,
        "has_terminated": False,
        "learning_rate_scale": _FIRST_RATE_SCALE_IF_TRAINED if start.has_trained_actor else 1.0,
        # A policy that has mastered its task may see the same reward at every step, and needs no novelty.
        "reward_events": ENOUGH_REWARD_EVENTS if start.has_trained_actor else 0,
    }


def adapt_discount(
    state: PolicyState, batch: Experience, settings: Settings
) -> tuple[PolicyState, AdvantageEstimator]:
    """Count the batch's episodes, and return an estimator that suits them.

    The aim is an episode's sum. Once episodes are known to terminate, γ rises by 1 / the longest one's
    length, so that short episodes are hardly discounted. In long ones, that would only add noise.
    """
    segments = batch.segments[batch.segments["ending"] != CUT]
    longest = int((segments["start"] + segments["length"]).max(initial=state.data["longest_episode"]))
    has_terminated = state.data["has_terminated"] or bool((segments["ending"] == TERMINATED).any())
    estimator = AdvantageEstimator.of(settings)
    if settings.adapt_discount and has_terminated:
        gamma = min(settings.gamma + 1 / max(longest, 1), _HIGHEST_GAMMA)
        estimator = dataclasses.replace(estimator, gamma=max(gamma, settings.gamma))
    return state.with_data(longest_episode=longest, has_terminated=has_terminated), estimator


def adapt_learning_rate(state: PolicyState, kl: float, context: UpdateContext) -> PolicyState:
    """Rescale the learning rate, so that the next update's KL divergence is at most `desired_kl`.

    The divergence grows with the square of the step, and its aim falls with the root of what is left of the
    run. The scale is at most 1, since a small divergence may also mean that there is little left to learn.
    """
    aim = context.settings.desired_kl * math.sqrt(max(1 - (context.progress or 0), 0))
    change = min(max(math.sqrt(aim / kl), _FASTEST_FALL), _FASTEST_RISE) if kl > 0 else _FASTEST_RISE
    scale = min(max(state.data["learning_rate_scale"] * change, _SMALLEST_RATE_SCALE), 1.0)
    return state.with_data(learning_rate_scale=scale)


def novelty_bonus(state: PolicyState, step: OnPolicyStep) -> tuple[PolicyState, SideAdvantages, Metrics]:
    """Return a bonus for reaching unusual observations, until there have been enough `count_reward_events`.

    Before that, the best that PPO can learn is to save effort and avoid penalties, and it stops exploring.
    The bonus also fades over the first half of the run.
    """
    progress, batch = step.context.progress, step.batch
    faded = state.snapshot.version / _FADING_UPDATES if progress is None else progress / _FADING_PROGRESS

    def weight_at(events: int) -> float:
        return (
            step.context.settings.novelty_coef
            * max(0.0, 1 - events / ENOUGH_REWARD_EVENTS)
            * max(0.0, 1 - faded)
        )

    events = state.data["reward_events"]
    if weight_at(events):
        events += count_reward_events(batch)
    weight = weight_at(events)
    bonus = SideAdvantages(weight, novelty_advantages(state.snapshot, batch) if weight else 0.0)
    return state.with_data(reward_events=events), bonus, {"novelty_weight": weight}


def count_reward_events(batch: Experience) -> int:
    """Count the rewards above what the action alone explains, and the terminations unless all rewards are 0.

    A dense reward counts as `ENOUGH_REWARD_EVENTS`.
    """
    trained = np.flatnonzero(batch.is_trained)
    rewards = batch.rows["reward"][trained]
    if not rewards.any():
        return 0
    surplus = rewards - _explained_by_effort(batch, trained, rewards)
    surplus -= np.median(surplus)
    # Less than this may be the fit's error, or rounding.
    negligible = 0.5 * np.sqrt(np.mean(np.maximum(surplus, 0) ** 2)) + 1e-5 * abs(rewards).max()
    terminations = np.count_nonzero(batch.segments["ending"] == TERMINATED)
    events = int(np.count_nonzero(surplus > negligible) + terminations)
    is_dense = events > _DENSE_EVENTS * len(trained) or np.mean(surplus < -negligible) > _DENSE_PENALTIES
    return ENOUGH_REWARD_EVENTS if is_dense else events


def novelty_advantages(snapshot: Snapshot, batch: Experience) -> Array:
    """Return how much more unusual the next few observations are than each row's own, standardised.

    An observation's novelty is the length of its feature vector, standardised over the batch. For a
    one-hot choice, that grows as 1 / √count.
    """
    features = features_of(snapshot, batch.observations, np.zeros(len(batch.rows), np.int64))
    std = features.std(axis=0)
    standard = (features - features.mean(axis=0)) / np.where(std > 1e-4, std, np.inf)
    novelty = np.linalg.norm(standard, axis=1)
    gains = np.diff(novelty, append=0)  # A segment's closing row gets a value that is never read.
    return _LOOK_AHEAD.targets(batch.with_rewards(gains), np.zeros(len(gains)))[0]


def _explained_by_effort(batch: Experience, trained: Array, rewards: Array) -> Array:
    """Return the least-squares fit of the rewards to the size of each Box number as it was played."""
    codec = batch.layout.action
    actions = batch.actions[trained].astype(float)
    for part in codec.parts:
        if part.is_box:
            actions[:, part.columns] = actions[:, part.columns].clip(
                part.space.low.ravel(), part.space.high.ravel()
            )
    boxes = actions[:, codec.categories == 0]
    efforts = np.column_stack([abs(boxes), boxes**2])
    efforts -= efforts.mean(axis=0)
    return efforts @ np.linalg.lstsq(efforts, rewards, rcond=None)[0]
