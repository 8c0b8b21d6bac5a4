"""How widely a policy explores, in numbers that mean the same in every action space."""

import dataclasses

import numpy as np

from paceline.algorithms.state import PolicyState
from paceline.policy import Snapshot
from paceline.policy.kernels import HALF_LOG_TWO_PI
from paceline.rollout.experience import Experience
from paceline.spaces import ActionCodec, Array

# With less noise than that, the costs would no longer show what the actions do to them.
_NARROWEST_STD, _NARROWING_SHARE = 0.1, 0.6
_MOST_ROWS = 1024  # An even sample of these estimates a share to within a few percent.


def exploration_metrics(
    experience: Experience, before: Snapshot, after: Snapshot, entropy: float
) -> dict[str, float]:
    """`entropy` is the mean over the update that led from `before` to `after`."""
    rows = np.flatnonzero(experience.is_trained & ~experience.rows["foreign"])
    if not len(rows):
        return {}
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MOST_ROWS), dtype=int)]
    codec, heads = experience.layout.action, after.architecture.distribution.heads
    metrics = {}
    if codec.num_continuous:
        metrics["action_std"] = float(np.exp(after.weights["log_std"]).mean())
        log_std = (before.weights["log_std"] + after.weights["log_std"]) / 2
        entropy -= float((log_std + heads["log_scale"][heads["choices"] == 0] + HALF_LOG_TWO_PI + 0.5).sum())
    bounded = np.flatnonzero(heads["bounded"])
    if len(bounded):
        distances = abs(experience.actions[np.ix_(rows, bounded)] - heads["offset"][bounded])
        metrics["saturated_fraction"] = float((distances >= heads["scale"][bounded]).mean())
    if codec.logits and (largest := _largest_entropy(codec, experience.masks[rows])):
        metrics["entropy_fraction"] = min(max(entropy / largest, 0.0), 1.0)
    return metrics


def sampled_entropy(experience: Experience) -> float:
    """An estimate of the entropy, from the log-probabilities of the actions that the policy drew."""
    drawn = experience.rows["log_prob"][experience.is_trained & ~experience.rows["foreign"]]
    return -float(drawn.mean()) if len(drawn) else 0.0


def with_less_noise(state: PolicyState, progress: float) -> PolicyState:
    """Cap the Box actions' standard deviation by a bound that falls from 1 as the run goes on.

    The cost of deterministic play then comes nearer to that of sampled play, which is what is limited.
    """
    weights = state.snapshot.weights
    if "log_std" not in weights:
        return state
    largest = np.float32(np.log(_NARROWEST_STD) * min(progress / _NARROWING_SHARE, 1))
    snapshot = state.snapshot.replace(weights={**weights, "log_std": np.minimum(weights["log_std"], largest)})
    return dataclasses.replace(state, snapshot=snapshot)


def _largest_entropy(codec: ActionCodec, masks: Array) -> float:
    """The mean entropy of uniform play among the legal choices."""
    legal = np.add.reduceat(masks[:, : codec.logits], codec.first_logits, axis=1, dtype=np.float64)
    return float(np.log(np.maximum(legal, 1)).sum(axis=1).mean())
