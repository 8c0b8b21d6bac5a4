"""Two additions to PPO: a discount that suits long episodes, and a novelty bonus for sparse rewards.

docs/algorithm.md has the measurements. Each keeps its counts in the policy's `data`.
"""

import dataclasses
from typing import Any

import numpy as np

from paceline.algorithms.advantages import AdvantageEstimator
from paceline.algorithms.interface import Metrics, OnPolicyStep, PolicyState, Start
from paceline.config import Settings
from paceline.config.defaults import MANY_CONTINUOUS
from paceline.envs.steps import TERMINATED
from paceline.policy import Snapshot, features_of
from paceline.rollout.experience import Experience
from paceline.rollout.tables import CUT
from paceline.spaces import Array

_LONGEST_HORIZON = 1000
_TRACES_A_HORIZON = 10
_SHARE_WITH_TERMINATIONS = 0.25

ENOUGH_REWARD_EVENTS = 20
_DENSE_EVENTS, _DENSE_PENALTIES = 0.01, 0.2  # With a larger share of either, one batch is enough.
_FADING_PROGRESS, _FADING_UPDATES = 0.5, 100
_LOOK_AHEAD = AdvantageEstimator(gamma=1.0, gae_lambda=0.95, normalize_advantages=True)


def start_additions(start: Start) -> dict[str, Any]:
    """Return their entries of a new policy's `data`."""
    return {
        "longest_episode": start.episode_limit,
        "shortest_termination": None,
        # A policy that has mastered its task may see the same reward at every step, and needs no novelty.
        "reward_events": ENOUGH_REWARD_EVENTS if start.has_trained_actor else 0,
    }


def adapt_discount(
    state: PolicyState, batch: Experience, settings: Settings
) -> tuple[PolicyState, AdvantageEstimator]:
    """Count the batch's episodes, and return an estimator with γ and λ raised to suit their length.

    Where no episode terminates early, what an action is worth may show only hundreds of steps later. A fall
    or a goal shows it within a few steps, so λ can stay. But γ must still count so much of the episode that
    a fall loses, or the policy takes risks for a little more speed.
    """
    endings = batch.segments["ending"]
    lengths = batch.segments["start"] + batch.segments["length"]
    longest = int(lengths[endings != CUT].max(initial=state.data["longest_episode"]))
    terminations = lengths[endings == TERMINATED].tolist()
    if state.data["shortest_termination"] is not None:
        terminations.append(state.data["shortest_termination"])
    shortest = min(terminations, default=None)
    state = state.with_data(longest_episode=longest, shortest_termination=shortest)

    estimator, num_continuous = AdvantageEstimator.of(settings), batch.layout.action.num_continuous
    ends_early = shortest is not None and shortest < longest
    if not settings.adapt_discount or (ends_early and num_continuous > MANY_CONTINUOUS):
        return state, estimator
    horizon = min(longest or _LONGEST_HORIZON, _LONGEST_HORIZON)
    if ends_early:
        gamma = 1 - 1 / (_SHARE_WITH_TERMINATIONS * horizon)
        return state, dataclasses.replace(estimator, gamma=max(estimator.gamma, gamma))
    trace = horizon / (_TRACES_A_HORIZON * max(1, num_continuous / 2) ** 2)
    gamma, gae_lambda = max(estimator.gamma, 1 - 1 / horizon), max(estimator.gae_lambda, 1 - 1 / trace)
    return state, dataclasses.replace(estimator, gamma=gamma, gae_lambda=gae_lambda)


def add_novelty(
    state: PolicyState, advantages: Array, step: OnPolicyStep
) -> tuple[PolicyState, Array, Metrics]:
    """Add a bonus for reaching unusual observations, until there have been enough `count_reward_events`.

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
    if weight := weight_at(events):
        scale = advantages[batch.is_trained].std() or 1
        advantages = advantages + weight * scale * novelty_advantages(state.snapshot, batch)
    return state.with_data(reward_events=events), advantages, {"novelty_weight": weight}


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
