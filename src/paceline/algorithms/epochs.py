"""Passes over a batch in shuffled minibatches, whatever the objective, and recurrent states across them."""

from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from paceline.algorithms.interface import UpdateContext
from paceline.envs.steps import NONE
from paceline.policy import Chunks, Objective, Update
from paceline.rollout.experience import Experience, continued_from
from paceline.spaces import Array

_ROWS_A_CALL = 2**16


def run_epochs(
    update: Update,
    objective: Objective,
    chunks: Chunks,
    context: UpdateContext,
    *,
    epochs: int,
    learning_rate: float,
    until: Callable[[Mapping[str, float]], bool] | None = None,
) -> dict[str, float]:
    """Train for some epochs, and return how many were run and each metric's mean over the rows.

    `until` gets each epoch's means, and may end training there. Minibatches have equal size, so that none is
    a tiny remainder.
    """
    count, rows = len(chunks.firsts), int(chunks.lengths.sum())
    minibatches = min(count, -(-rows // context.settings.minibatch_size))
    # Without a stop between them, several small epochs go to the backend at once.
    together = 1 if until else max(1, _ROWS_A_CALL // rows)
    totals: Counter[str] = Counter()
    done = 0
    while done < epochs:
        orders = [context.generator.permutation(count) for _ in range(min(together, epochs - done))]
        limits = np.arange(len(orders) * minibatches + 1) * count // minibatches
        sums = update.train(objective, chunks, np.concatenate(orders), limits, learning_rate)
        totals.update(sums)
        done += len(orders)
        if until and until({name: total / rows for name, total in sums.items()}):
            break
    return {name: float(total / done / rows) for name, total in totals.items()} | {"epochs": done}


def chunks_of(batch: Experience, recurrent: bool, chunk_length: int) -> Chunks:
    """Return the rows to train on: one by one, or in chunks for backpropagation through time.

    A chunk begins at each stored recurrent state. A `Sampler` knows no chunk length, and stores every state.
    Its chunks are counted from each segment's start, and from wherever the version changes.
    """
    if not recurrent:
        trained = np.flatnonzero(batch.is_trained)
        return Chunks(trained, np.ones_like(trained))
    rows, decisions = batch.rows, batch.decision_rows
    begins = rows["rnn_state"] != NONE
    if batch.segments["origin"].any():
        numbers, restarts = np.arange(len(rows)), np.diff(rows["version"], prepend=NONE) != 0
        restarts[batch.segments["offset"]] = True
        since_restart = numbers - np.maximum.accumulate(numbers * restarts)
        begins &= (batch.per_row("origin") == 0) | (since_restart % chunk_length == 0)
    firsts = decisions[begins[decisions]]
    stops = np.sort(np.concatenate([firsts, batch.closing_rows]))
    return Chunks(firsts, stops[np.searchsorted(stops, firsts, side="right")] - firsts)


def first_rnn_states(batch: Experience, carried: Mapping[str, Array], size: int) -> Array:
    """Return a critic's recurrent state at the start of each segment, as earlier batches left it."""
    states = np.zeros((len(batch.segments), size), np.float32)
    if size:
        for index, state in enumerate(continued_from(batch, carried, 0)):
            states[index] = state
    return states
