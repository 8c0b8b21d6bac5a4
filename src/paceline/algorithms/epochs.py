"""Passes over a batch in shuffled minibatches, whatever the objective."""

from collections import Counter

import numpy as np

from paceline.config import Settings
from paceline.envs.steps import NONE
from paceline.errors import PacelineError
from paceline.policy import Chunks, Update
from paceline.rollout.experience import Experience
from paceline.spaces import Array

_ROWS_A_CALL = 2**16
_OVER_POLICY_ROWS = ("entropy", "kl", "clip_fraction")


def run_epochs(
    update: Update,
    chunks: Chunks,
    targets: Array,
    config: Settings,
    learning_rate: float,
    generator: np.random.Generator,
) -> dict[str, float]:
    """Run the epochs and return mean metrics. Minibatches have equal size, so none is a tiny remainder."""
    count, rows = len(chunks.firsts), int(chunks.lengths.sum())
    minibatches = min(count, -(-rows // config.minibatch_size))
    policy_rows = max(1, int(np.count_nonzero(targets["policy_weight"])))
    totals: Counter[str] = Counter()
    # Without a stop between them, several small epochs go to the backend at once.
    together, epochs = 1 if config.target_kl else max(1, _ROWS_A_CALL // rows), 0
    while epochs < config.epochs:
        orders = [generator.permutation(count) for _ in range(min(together, config.epochs - epochs))]
        limits = np.arange(len(orders) * minibatches + 1) * count // minibatches
        sums = update.epoch(np.concatenate(orders), limits, learning_rate)
        totals.update(sums)
        epochs += len(orders)
        if 0 < config.target_kl < sums["kl"] / policy_rows:
            break
    return {
        name: float(total / epochs / (policy_rows if name in _OVER_POLICY_ROWS else rows))
        for name, total in totals.items()
    } | {"epochs": epochs}


def _recurrent_chunks(experience: Experience, chunk_length: int) -> Chunks:
    """Split segments into chunks for backpropagation through time, at each stored recurrent state.

    A `Sampler` knows no chunk length, and stores every state. Its chunks are counted from each segment's
    start, and from wherever the version changes.
    """
    rows, decisions = experience.rows, experience.decision_rows
    begins = rows["memory"] != NONE
    if experience.segments["origin"].any():
        numbers, restarts = np.arange(len(rows)), np.diff(rows["version"], prepend=NONE) != 0
        restarts[experience.segments["offset"]] = True
        since_restart = numbers - np.maximum.accumulate(numbers * restarts)
        begins &= (experience.per_row("origin") == 0) | (since_restart % chunk_length == 0)
    firsts = decisions[begins[decisions]]
    stops = np.sort(np.concatenate([firsts, experience.closing_rows]))
    return Chunks(firsts, stops[np.searchsorted(stops, firsts, side="right")] - firsts)


def chunks_of(experience: Experience, recurrent: bool, chunk_length: int) -> Chunks:
    if recurrent:
        return _recurrent_chunks(experience, chunk_length)
    trained = np.flatnonzero(experience.is_trained)
    return Chunks(trained, np.ones_like(trained))


def finite_result(update: Update, version: int) -> tuple[dict[str, Array], dict[str, Array]]:
    weights, optimizer = update.result()
    if not all(np.isfinite(weight).all() for weight in weights.values()):
        raise PacelineError(
            f"The update of version {version} gave weights that are not finite. "
            "Lower learning_rate, or leave the normalisers on."
        )
    return weights, optimizer
