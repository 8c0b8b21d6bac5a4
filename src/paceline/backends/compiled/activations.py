"""Each activation function and its derivative."""

import numpy as np

from paceline.jit import subroutine
from paceline.spaces import Array

f32 = np.float32

_NONE, _TANH, _RELU = range(3)
ACTIVATIONS = {None: _NONE, "tanh": _TANH, "relu": _RELU}

# tanh x ≈ x P(x²) / Q(x²) on [−9, 9], a minimax fit with a relative error of 2e-8. Unlike a call to the
# system's tanh, it lets the loop vectorise.
_P1, _P2, _P3, _P4 = map(f32, (0.1338398271, 0.003498998982, 2.066131059e-05, 1.341988886e-08))
_Q1, _Q2, _Q3, _Q4 = map(f32, (0.467173042, 0.02589021741, 0.0003291043134, 7.804756689e-07))


@subroutine
def activate(values: Array, activation: int) -> None:
    """In place."""
    if activation == _RELU:
        for index in range(len(values)):
            values[index] = f32(0) if values[index] < 0 else values[index]
    elif activation == _TANH:
        for index in range(len(values)):
            x = values[index]
            x = f32(9) if x > f32(9) else x
            x = f32(-9) if x < f32(-9) else x
            z = x * x
            numerator = x * (f32(1) + z * (_P1 + z * (_P2 + z * (_P3 + z * _P4))))
            values[index] = numerator / (f32(1) + z * (_Q1 + z * (_Q2 + z * (_Q3 + z * _Q4))))


@subroutine
def scale_by_slope(deltas: Array, outputs: Array, activation: int) -> None:
    """Multiply `deltas` by the derivative, which is worked out from the activation's `outputs`."""
    if activation == _RELU:
        for index in range(len(deltas)):
            deltas[index] = deltas[index] if outputs[index] > 0 else f32(0)
    elif activation == _TANH:
        for index in range(len(deltas)):
            deltas[index] *= f32(1) - outputs[index] * outputs[index]
