"""exp and log of float32 arrays, to a few roundings. Unlike calls to the system's, these loops vectorise."""

import math

import numpy as np

from paceline.jit import subroutine
from paceline.spaces import Array

f32, i32 = np.float32, np.int32

_LOG2_E = f32(1 / math.log(2))
_LN2_HIGH = f32(355 / 512)  # It has so few bits that its multiples are exact.
_LN2_LOW = f32(math.log(2) - 355 / 512)
_E2, _E3, _E4, _E5, _E6, _E7 = (f32(1 / math.factorial(power)) for power in range(2, 8))
_LOWEST_EXPONENT = f32(-41)  # Below this exp gives 0, so that no product of two results is denormal.
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_SQRT_HALF_BITS = f32(math.sqrt(0.5)).view(i32)


@subroutine
def exp_into(out: Array, values: Array) -> None:
    """exp x = 2ⁿ exp r with r = x − n ln 2, by Taylor's series. For x up to 88."""
    for index in range(len(values)):
        x = _LOWEST_EXPONENT if values[index] < _LOWEST_EXPONENT else values[index]
        n = np.rint(x * _LOG2_E)
        r = x - n * _LN2_HIGH - n * _LN2_LOW
        series = f32(1) + r * (f32(1) + r * (_E2 + r * (_E3 + r * (_E4 + r * (_E5 + r * (_E6 + r * _E7))))))
        power = i32((i32(n) + _EXPONENT_BIAS) << _MANTISSA_BITS).view(f32)
        out[index] = f32(0) if x == _LOWEST_EXPONENT else series * power


@subroutine
def log_into(out: Array, values: Array) -> None:
    """log x = n ln 2 + 2 artanh s, with x = 2ⁿ m for m near 1 and s = (m − 1) / (m + 1). For normal x > 0."""
    for index in range(len(values)):
        bits = f32(values[index]).view(i32)
        n = i32((bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS)
        m = i32(bits - (n << _MANTISSA_BITS)).view(f32)
        s = (m - f32(1)) / (m + f32(1))
        z = s * s
        series = f32(2) + z * (f32(2 / 3) + z * (f32(2 / 5) + z * (f32(2 / 7) + z * f32(2 / 9))))
        out[index] = f32(n) * f32(math.log(2)) + s * series
