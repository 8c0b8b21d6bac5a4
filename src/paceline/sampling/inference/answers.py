"""Answering several requests with one forward pass."""

from collections.abc import Sequence

import numpy as np

from paceline.experience import Request, Response
from paceline.policy import Distribution, Network, columns_of

Answer = Response | Distribution


def stack(requests: Sequence[Request]) -> Request:
    if len(requests) == 1:
        return requests[0]
    return Request(*map(np.concatenate, zip(*map(columns_of, requests), strict=True)))


def answer(network: Network, batch: Request, questions: Sequence[tuple[int, bool]]) -> list[Answer]:
    """Answer the requests in `batch`, each given as its row count and whether it wants the distribution."""
    outputs, memory = network.outputs(batch)
    sampled = network.sample(batch, outputs, memory)
    assert sampled.log_probs is not None
    answers: list[Answer] = []
    first = 0
    for count, wants_distribution in questions:
        rows = slice(first, first := first + count)
        own_memory = None if memory is None else memory[rows]
        if wants_distribution:
            answers.append(network.distribution(batch.masks[rows], outputs[rows], own_memory))
        else:
            answers.append(
                Response(sampled.actions[rows], sampled.log_probs[rows], own_memory, sampled.version)
            )
    return answers
