"""Kernels that encode a network's input and sample from its output. Both backends use them."""

import math

import numpy as np

from paceline.jit import kernel, subroutine, uniform
from paceline.spaces import Array

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


@kernel
def encode_features(
    observations: Array,
    identities: Array,
    categories: Array,
    starts: Array,
    statistics: Array,
    features: Array,
) -> None:
    """Fill `features` [rows, width] from `observations` [rows, ≥ numbers].

    A Box column becomes clip((x − mean) × scale) by `statistics` [3, numbers], and a choice becomes
    one-hot. Any columns that remain are the one-hot identity.
    """
    for row in range(len(features)):
        feature = 0
        for column in range(len(categories)):
            value = observations[row, column]
            if categories[column] == 0:
                standard = (value - statistics[0, column]) * statistics[1, column]
                features[row, feature] = min(max(standard, -statistics[2, column]), statistics[2, column])
                feature += 1
            for choice in range(categories[column]):
                features[row, feature] = value == starts[column] + choice
                feature += 1
        for identity in range(features.shape[1] - feature):
            features[row, feature + identity] = identity == identities[row]


@subroutine
def log_partition(output: Array, mask: Array, first: int, end: int) -> np.float32:
    """log Σ exp(logit) over the legal choices from `first` up to `end`."""
    largest = np.float32(-np.inf)
    for logit in range(first, end):
        if mask[logit]:
            largest = max(largest, output[logit])
    total = np.float32(0)
    for logit in range(first, end):
        if mask[logit]:
            total += math.exp(output[logit] - largest)
    return largest + math.log(total)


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
    """Fill `actions` [rows, columns] and `log_probs` [rows] from the actor's `outputs`.

    `heads` is `ActionDistribution.heads`. A choice is drawn by inverting its distribution function, and a
    Box column as center + scale × (output + exp(log_std) × ε) with ε from Box and Muller's transform.
    Each row depends only on its own key.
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
                standard = outputs[row, logits + gaussian] + math.exp(log_std[gaussian]) * noise
                actions[row, column] = head.offset + head.scale * standard
                log_prob -= 0.5 * noise**2 + log_std[gaussian] + head.log_scale + HALF_LOG_TWO_PI
                gaussian += 1
                continue
            partition = log_partition(outputs[row], masks[row], first, first + head.choices)
            remaining, chosen = uniform(keys[row], 2 * column), -1
            for logit in range(first, first + head.choices):
                if not masks[row, logit]:
                    continue
                if deterministic[row]:
                    if chosen < 0 or outputs[row, logit] > outputs[row, chosen]:
                        chosen = logit
                elif remaining > 0:
                    chosen = logit
                    remaining -= math.exp(outputs[row, logit] - partition)
            actions[row, column] = head.offset + (chosen - first)
            log_prob += outputs[row, chosen] - partition
            first += head.choices
        log_probs[row] = log_prob
