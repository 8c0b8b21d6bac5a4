"""Gradient clipping and Adam (Kingma and Ba, 2015) on a flat array of weights."""

import math

import numpy as np

from paceline.backends.compiled.matmul import dot
from paceline.jit import subroutine
from paceline.policy import ADAM_BETAS, ADAM_EPSILON
from paceline.spaces import Array

f32 = np.float32

_NEGLIGIBLE = f32(1e-18)
"""Arithmetic on denormal numbers is a hundred times slower on some processors, so smaller values become 0."""


@subroutine
def adam_step(
    weights: Array, gradient: Array, moments: Array, step: int, learning_rate: float, max_grad_norm: float
) -> float:
    """Clip the gradient, take Adam's step with its two `moments` [2, size], and zero the gradient.

    Returns the gradient's norm before clipping.
    """
    mean, variance, scale = moments[0], moments[1], f32(1)
    norm = math.sqrt(dot(gradient, gradient))
    if max_grad_norm > 0:
        scale = f32(min(1.0, max_grad_norm / (norm + 1e-6)))
    beta1, beta2 = ADAM_BETAS
    step_size = f32(learning_rate / (1 - beta1 ** float(step)))
    correction = f32(1 / math.sqrt(1 - beta2 ** float(step)))
    for index in range(len(weights)):
        g = gradient[index] * scale
        g = f32(0) if abs(g) < _NEGLIGIBLE else g
        m = f32(beta1) * mean[index] + f32(1 - beta1) * g
        v = f32(beta2) * variance[index] + f32(1 - beta2) * g * g
        mean[index] = f32(0) if abs(m) < _NEGLIGIBLE else m
        variance[index] = f32(0) if v < _NEGLIGIBLE * _NEGLIGIBLE else v
        weights[index] -= step_size * m / (math.sqrt(v) * correction + f32(ADAM_EPSILON))
        gradient[index] = 0
    return norm
