"""Kernels that encode a network's input and sample from its output. Both backends use them."""

import math

import numpy as np

from paceline.jit import inlined, kernel, uniform
from paceline.policy.distribution import LOG_STD_LIMIT
from paceline.spaces import Array

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
WHOLE_COLUMN = -1

# Where a feature comes from: a column of the observation, or one `byte` of it. With `choices`, it stands for
# that many one-hot features, of which the first is for the choice `offset`.
SOURCE = np.dtype(
    [(name, "i4") for name in ("column", "byte", "choices")]
    + [(name, "f4") for name in ("offset", "scale", "low", "high")]
)


@kernel
def encode_features(
    observations: Array, identities: Array, sources: Array, width: int, features: Array
) -> None:
    """Fill the first `width` columns of `features` from `observations`.

    A number becomes clip((x − offset) × scale, low, high), and a choice becomes one-hot. Any columns that
    remain are the one-hot identity.
    """
    for row in range(len(features)):
        feature = 0
        for source in sources:
            value = observations[row, source.column]
            if source.byte != WHOLE_COLUMN:
                value = np.float32(np.float32(value).view(np.int32) >> 8 * source.byte & 255)
            if source.choices == 0:
                standard = (value - source.offset) * source.scale
                features[row, feature] = min(max(standard, source.low), source.high)
                feature += 1
            for choice in range(source.choices):
                features[row, feature] = value == source.offset + choice
                feature += 1
        for identity in range(width - feature):
            features[row, feature + identity] = identity == identities[row]


@inlined
def _softmax(logits: Array, mask: Array, first: int, end: int) -> None:
    """Replace the logits from `first` up to `end` with the probabilities of their choices."""
    largest = np.float32(-np.inf)
    for choice in range(first, end):
        largest = max(largest, logits[choice] if mask[choice] else np.float32(-np.inf))
    total = np.float32(0)
    for choice in range(first, end):
        logits[choice] = math.exp(logits[choice] - largest) if mask[choice] else np.float32(0)
        total += logits[choice]
    for choice in range(first, end):
        logits[choice] /= total


@kernel
def sample_actions(
    outputs: Array,
    masks: Array,
    keys: Array,
    deterministic: Array,
    log_std: Array,
    heads: Array,
    actions: Array,
    log_probs: Array,
) -> None:
    """Fill `actions` [rows, columns] and `log_probs` [rows] from the actor's `outputs`, overwriting those.

    `heads` is `ActionDistribution.heads`. A choice is drawn by inverting its distribution function, and a
    Box column as center + scale × (output + exp(log_std) × ε) with ε from Box and Muller's transform.
    If `log_std` is empty, the outputs give it. Each row depends only on its own key.
    """
    logits = masks.shape[1]
    for row in range(len(actions)):
        log_prob = 0.0
        first = gaussian = 0
        for column in range(len(heads)):
            head = heads[column]
            if head.choices == 0:
                noise = 0.0
                if not deterministic[row]:
                    radius = math.sqrt(-2 * math.log(uniform(keys[row], 2 * column)))
                    noise = radius * math.cos(2 * math.pi * uniform(keys[row], 2 * column + 1))
                if len(log_std):
                    own_log_std = log_std[gaussian]
                else:  # All columns are Box numbers.
                    unbounded = outputs[row, len(heads) + column]
                    own_log_std = np.float32(LOG_STD_LIMIT * math.tanh(unbounded / LOG_STD_LIMIT))
                standard = outputs[row, logits + gaussian] + math.exp(own_log_std) * noise
                log_prob -= 0.5 * noise**2 + own_log_std + head.log_scale + HALF_LOG_TWO_PI
                if head.squashed:
                    log_prob -= 2 * (math.log(2) - abs(standard) - math.log1p(math.exp(-2 * abs(standard))))
                    standard = math.tanh(standard)
                actions[row, column] = head.offset + head.scale * standard
                gaussian += 1
                continue
            output, chosen, end = outputs[row], first, first + head.choices
            _softmax(output, masks[row], first, end)
            remaining = uniform(keys[row], 2 * column)
            for choice in range(first, end):
                if deterministic[row]:
                    chosen = choice if output[choice] > output[chosen] else chosen
                else:
                    chosen = choice if (remaining > 0) & (output[choice] > 0) else chosen
                    remaining -= output[choice]
            actions[row, column] = head.offset + (chosen - first)
            log_prob += math.log(output[chosen])
            first += head.choices
        log_probs[row] = log_prob


@kernel
def column_moments(table: Array, rows: Array, mean: Array, variance: Array, nonzero: Array) -> None:
    """Add the mean, variance and nonzero share of these `rows`' first columns to three arrays of zeros."""
    for row in rows:
        for column in range(len(mean)):
            mean[column] += table[row, column]
            nonzero[column] += table[row, column] != 0
    for column in range(len(mean)):
        mean[column] /= len(rows)
        nonzero[column] /= len(rows)
    for row in rows:
        for column in range(len(mean)):
            variance[column] += (table[row, column] - mean[column]) ** 2
    for column in range(len(mean)):
        variance[column] /= len(rows)
