"""exp, log and tanh in float32, to a few roundings. Unlike calls to the system's, they vectorise."""

import math

import numpy as np

from paceline.jit import inlined, subroutine
from paceline.spaces import Array

f32, i32 = np.float32, np.int32

_LOG2_E = f32(1 / math.log(2))
_LN2_HIGH = f32(355 / 512)  # It has so few bits that its multiples are exact.
_LN2_LOW = f32(math.log(2) - 355 / 512)
_E2, _E3, _E4, _E5, _E6, _E7 = (f32(1 / math.factorial(power)) for power in range(2, 8))
_LOWEST_EXPONENT = f32(-41)  # Below this exp gives 0, so that no product of two results is denormal.
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_SQRT_HALF_BITS = f32(math.sqrt(0.5)).view(i32)
# tanh x ≈ x P(x²) / Q(x²) on [−9, 9], a minimax fit with a relative error of 2e-8.
_P1, _P2, _P3, _P4 = map(f32, (0.1338398271, 0.003498998982, 2.066131059e-05, 1.341988886e-08))
_Q1, _Q2, _Q3, _Q4 = map(f32, (0.467173042, 0.02589021741, 0.0003291043134, 7.804756689e-07))


@inlined
def tanh(x: np.float32) -> np.float32:
    x = f32(9) if x > f32(9) else x
    x = f32(-9) if x < f32(-9) else x
    z = x * x
    numerator = x * (f32(1) + z * (_P1 + z * (_P2 + z * (_P3 + z * _P4))))
    return numerator / (f32(1) + z * (_Q1 + z * (_Q2 + z * (_Q3 + z * _Q4))))


@inlined
def sigmoid(x: np.float32) -> np.float32:
    return f32(0.5) + f32(0.5) * tanh(f32(0.5) * x)


@inlined
def exp(x: np.float32) -> np.float32:
    """exp x = 2ⁿ exp r with r = x − n ln 2, by Taylor's series. For x up to 88."""
    x = _LOWEST_EXPONENT if x < _LOWEST_EXPONENT else x
    n = np.rint(x * _LOG2_E)
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    series = f32(1) + r * (f32(1) + r * (_E2 + r * (_E3 + r * (_E4 + r * (_E5 + r * (_E6 + r * _E7))))))
    power = i32((i32(n) + _EXPONENT_BIAS) << _MANTISSA_BITS).view(f32)
    return f32(0) if x == _LOWEST_EXPONENT else series * power


@subroutine
def exp_into(out: Array, values: Array) -> None:
    for index in range(len(values)):
        out[index] = exp(values[index])


@inlined
def log(x: np.float32) -> np.float32:
    """log x = n ln 2 + 2 artanh s, with x = 2ⁿ m for m near 1 and s = (m − 1) / (m + 1). For normal x > 0."""
    bits = f32(x).view(i32)
    n = i32((bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS)
    m = i32(bits - (n << _MANTISSA_BITS)).view(f32)
    s = (m - f32(1)) / (m + f32(1))
    z = s * s
    series = f32(2) + z * (f32(2 / 3) + z * (f32(2 / 5) + z * (f32(2 / 7) + z * f32(2 / 9))))
    return f32(n) * f32(math.log(2)) + s * series


@subroutine
def log_into(out: Array, values: Array) -> None:
    for index in range(len(values)):
        out[index] = log(values[index])
