"""A bonus for reaching unusual observations, for as long as the reward has shown nothing to aim for.

Until then, the best that PPO can learn is to save effort and avoid penalties, and it stops exploring.
"""

import dataclasses

import numpy as np

from paceline.algorithms.advantages import AdvantageEstimator
from paceline.config import Settings
from paceline.envs.steps import TERMINATED
from paceline.policy import Snapshot, features_of
from paceline.rollout.experience import Experience
from paceline.spaces import Array

ENOUGH_FINDS = 20
_DENSE_FINDS, _DENSE_PENALTIES = 0.01, 0.2  # With a larger share of either, one batch is enough.
_FADING_SHARE, _FADING_UPDATES = 0.5, 100
_LOOK_AHEAD = AdvantageEstimator(gamma=1.0, gae_lambda=0.95, normalize_advantages=True)


def count_finds(experience: Experience) -> int:
    """How many transitions show something to aim for, or `ENOUGH_FINDS` if the reward is dense.

    Those are rewards above what the action alone explains, and terminations unless all rewards are 0.
    """
    trained = np.flatnonzero(experience.is_trained)
    rewards = experience.rows["reward"][trained]
    if not rewards.any():
        return 0
    surplus = rewards - _explained_by_effort(experience, trained, rewards)
    surplus -= np.median(surplus)
    # Less than this may be the fit's error, or rounding.
    negligible = 0.5 * np.sqrt(np.mean(np.maximum(surplus, 0) ** 2)) + 1e-5 * abs(rewards).max()
    terminations = np.count_nonzero(experience.segments["ending"] == TERMINATED)
    finds = int(np.count_nonzero(surplus > negligible) + terminations)
    is_dense = finds > _DENSE_FINDS * len(trained) or np.mean(surplus < -negligible) > _DENSE_PENALTIES
    return ENOUGH_FINDS if is_dense else finds


def novelty_left(config: Settings, env_steps: int, version: int) -> float:
    """The share of the bonus that a run without finds still has. A constant schedule ignores the budget."""
    if config.schedule == "constant":
        return max(0.0, 1 - version / _FADING_UPDATES)
    return max(0.0, 1 - env_steps / (_FADING_SHARE * config.steps))


def novelty_weight(config: Settings, finds: int, left: float) -> float:
    return config.novelty_coef * max(0.0, 1 - finds / ENOUGH_FINDS) * left


def novelty_advantages(snapshot: Snapshot, experience: Experience) -> Array:
    """How much more unusual the next few observations are than each row's own, standardised.

    An observation's novelty is the length of its feature vector, standardised over the batch. For a
    one-hot choice, that grows as 1 / √count.
    """
    features = features_of(snapshot, experience.observations, np.zeros(len(experience.rows), np.int64))
    std = features.std(axis=0)
    standard = (features - features.mean(axis=0)) / np.where(std > 1e-4, std, np.inf)
    novelty = np.linalg.norm(standard, axis=1)
    rows = experience.rows.copy()
    rows["reward"] = np.diff(novelty, append=0)  # A segment's closing row gets a value that is never read.
    return _LOOK_AHEAD.targets(dataclasses.replace(experience, rows=rows), np.zeros(len(rows)))[0]


def _explained_by_effort(experience: Experience, trained: Array, rewards: Array) -> Array:
    """The least-squares fit of the rewards to the size of each Box number, as the environment got it."""
    codec = experience.layout.action
    actions = experience.actions[trained].astype(float)
    for part in codec.parts:
        if part.is_box:
            actions[:, part.columns] = actions[:, part.columns].clip(
                part.space.low.ravel(), part.space.high.ravel()
            )
    boxes = actions[:, codec.categories == 0]
    efforts = np.column_stack([abs(boxes), boxes**2])
    efforts -= efforts.mean(axis=0)
    return efforts @ np.linalg.lstsq(efforts, rewards, rcond=None)[0]
