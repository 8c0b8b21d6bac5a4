"""Generalised advantage estimation (Schulman et al., 2016) within segments."""

from paceline.experience.tables import TERMINATED, TRUNCATED
from paceline.jit import kernel
from paceline.spaces import Array


@kernel
def estimate_advantages(
    rows: Array,
    segments: Array,
    values: Array,
    gamma: float,
    gae_lambda: float,
    bootstrap_truncated: bool,
    advantages: Array,
) -> None:
    """Fill `advantages` [rows] from `values` [rows], backwards through each segment:

        δ[t] = r[t] + γ V[t+1] − V[t]
        A[t] = δ[t] + γ λ A[t+1]

    At the closing row A is 0, and so is V if the segment terminated. A + V is the λ-return,
    and with λ = 1 the discounted return.
    """
    for index in range(len(segments)):
        segment = segments[index]
        closing = segment.offset + segment.length
        final = segment.ending == TERMINATED or (segment.ending == TRUNCATED and not bootstrap_truncated)
        next_value = 0.0 if final else values[closing]
        advantage = advantages[closing] = 0.0
        for row in range(closing - 1, segment.offset - 1, -1):
            advantage = rows[row].reward + gamma * next_value - values[row] + gamma * gae_lambda * advantage
            advantages[row] = advantage
            next_value = values[row]
