"""The GRU and the LSTM, with backpropagation through time.

A dense layer before this one gives a = x W_ih + b_ih for all rows at once. This one adds u = h W_hh + b_hh,
a step at a time. Both have a part for each gate.

A block holds some chunks, longest first: all their first rows, then all their second rows, and so on. So a
step's rows lie together, and continue the first rows of the step before.
"""

from typing import Any

import numpy as np

from paceline.backends.compiled.elementary import sigmoid, tanh
from paceline.backends.compiled.matmul import matrix
from paceline.backends.compiled.network import (
    Net,
    Workspace,
    copy_row,
    multiply_add,
    source_deltas,
    source_of,
    target_deltas,
    target_of,
)
from paceline.jit import called_by_address, inlined, subroutine, view
from paceline.spaces import Array

f32 = np.float32

_GRU_GATES = 3


@inlined
def _gru_step(a: Array, u: Array, h: Array, next_h: Array) -> None:
    """r = σ(a_r + u_r),  z = σ(a_z + u_z),  n = tanh(a_n + r u_n),  h′ = n + z (h − n).

    `a` and `u` are [gates, width]. The gates take the place of `a`.
    """
    r, z, n = a[0], a[1], a[2]
    for unit in range(len(h)):
        r[unit] = sigmoid(r[unit] + u[0, unit])
        z[unit] = sigmoid(z[unit] + u[1, unit])
    for unit in range(len(h)):
        n[unit] = tanh(n[unit] + r[unit] * u[2, unit])
        next_h[unit] = n[unit] + z[unit] * (h[unit] - n[unit])


@inlined
def _gru_gradient(
    gates: Array, u: Array, h: Array, delta: Array, carried: Array, da: Array, du: Array
) -> None:
    """∂L/∂h′ is `delta` + `carried`. Fills ∂L/∂a and ∂L/∂u, and leaves z ∂L/∂h′ in `carried`."""
    r, z, n = gates[0], gates[1], gates[2]
    for unit in range(len(h)):
        dh = delta[unit] + carried[unit]
        da[2, unit] = dh * (f32(1) - z[unit]) * (f32(1) - n[unit] * n[unit])
        da[1, unit] = dh * (h[unit] - n[unit]) * z[unit] * (f32(1) - z[unit])
        carried[unit] = dh * z[unit]
    for unit in range(len(h)):
        du[2, unit] = da[2, unit] * r[unit]
        da[0, unit] = du[2, unit] * u[2, unit] * (f32(1) - r[unit])
    copy_row(du[0], da[0])
    copy_row(du[1], da[1])


@inlined
def _lstm_step(a: Array, u: Array, c: Array, next_h: Array, next_c: Array) -> None:
    """i, f, o = σ(a + u),  g = tanh(a_g + u_g),  c′ = f c + i g,  h′ = o tanh c′.

    `a` and `u` are [gates, width]. The gates take the place of `a`.
    """
    i, f, g, o = a[0], a[1], a[2], a[3]
    for unit in range(len(c)):
        i[unit] = sigmoid(i[unit] + u[0, unit])
        f[unit] = sigmoid(f[unit] + u[1, unit])
    for unit in range(len(c)):
        g[unit] = tanh(g[unit] + u[2, unit])
        o[unit] = sigmoid(o[unit] + u[3, unit])
    for unit in range(len(c)):
        next_c[unit] = f[unit] * c[unit] + i[unit] * g[unit]
        next_h[unit] = o[unit] * tanh(next_c[unit])


@inlined
def _lstm_gradient(gates: Array, c: Array, next_c: Array, delta: Array, carried: Array, da: Array) -> None:
    """`delta` is ∂L/∂h′. Fills ∂L/∂a, and turns `carried` from the later steps' ∂L/∂c′ into ∂L/∂c."""
    i, f, g, o = gates[0], gates[1], gates[2], gates[3]
    for unit in range(len(c)):
        squashed = tanh(next_c[unit])
        da[3, unit] = delta[unit] * squashed * o[unit] * (f32(1) - o[unit])
        carried[unit] += delta[unit] * o[unit] * (f32(1) - squashed * squashed)
    for unit in range(len(c)):
        da[0, unit] = carried[unit] * g[unit] * i[unit] * (f32(1) - i[unit])
        da[2, unit] = carried[unit] * i[unit] * (f32(1) - g[unit] * g[unit])
    for unit in range(len(c)):
        da[1, unit] = carried[unit] * c[unit] * f[unit] * (f32(1) - f[unit])
        carried[unit] *= f[unit]


@view
def _by_gate(layer: Any, row: Array) -> Array:
    return matrix(row, 0, layer.source_width // layer.width, layer.width)


@subroutine
def _step_end(steps: Array, begin: int, rows: int) -> int:
    end = begin + 1
    while end < rows and steps[end] == steps[begin]:
        end += 1
    return end


@subroutine
def _step_begin(steps: Array, end: int) -> int:
    begin = end
    while begin > 0 and steps[begin - 1] == steps[end - 1]:
        begin -= 1
    return begin


@called_by_address
def recurrent_forward(net: Net, layer: Any, workspace: Workspace, rows: int) -> None:
    size, wide = layer.outputs, layer.source_width
    before, after = workspace.rnn_states[layer.rnn_state], workspace.next_rnn_states[layer.rnn_state]
    a, y = source_of(layer, workspace, rows), target_of(layer, workspace, rows)
    u = matrix(workspace.values, layer.scratch * workspace.block, rows, wide)
    weights, bias = matrix(net.weights, layer.weights, size, wide), matrix(net.weights, layer.bias, 1, wide)
    previous = begin = 0
    while begin < rows:
        end = _step_end(workspace.steps, begin, rows)
        if begin:
            for row in range(begin, end):
                copy_row(before[row], after[previous + row - begin])
        multiply_add(workspace, u[begin:end], bias, before[begin:end, :size], weights)
        for row in range(begin, end):
            gates, own_u, next_h = _by_gate(layer, a[row]), _by_gate(layer, u[row]), after[row, :size]
            if len(gates) == _GRU_GATES:
                _gru_step(gates, own_u, before[row], next_h)
            else:
                _lstm_step(gates, own_u, before[row, size:], next_h, after[row, size:])
            copy_row(y[row], next_h)
        previous, begin = begin, end


@called_by_address
def recurrent_backward(net: Net, layer: Any, workspace: Workspace, rows: int, gradient: Array) -> None:
    size, wide = layer.outputs, layer.source_width
    before, after = workspace.rnn_states[layer.rnn_state], workspace.next_rnn_states[layer.rnn_state]
    is_gru, scratch = wide == _GRU_GATES * layer.width, layer.scratch * workspace.block
    a, da = source_of(layer, workspace, rows), source_deltas(layer, workspace, rows)
    u, delta = matrix(workspace.values, scratch, rows, wide), target_deltas(layer, workspace, rows)
    du = matrix(workspace.deltas, scratch, rows, wide) if is_gru else da
    # For each chunk, the gradient that reaches its state other than through u.
    carried = matrix(
        workspace.deltas, scratch + wide * workspace.block, _step_end(workspace.steps, 0, rows), layer.width
    )
    carried[:] = 0
    transposed = matrix(net.transposed, layer.weights, wide, layer.width)
    end = rows
    while end > 0:
        begin = _step_begin(workspace.steps, end)
        for row in range(begin, end):
            gates, own_da = _by_gate(layer, a[row]), _by_gate(layer, da[row])
            own_carried = carried[row - begin]
            if is_gru:
                own_u, own_du = _by_gate(layer, u[row]), _by_gate(layer, du[row])
                _gru_gradient(gates, own_u, before[row], delta[row], own_carried, own_da, own_du)
            else:
                _lstm_gradient(gates, before[row, size:], after[row, size:], delta[row], own_carried, own_da)
        if begin:
            previous = _step_begin(workspace.steps, begin)
            earlier = delta[previous : previous + end - begin]
            multiply_add(workspace, earlier, earlier, du[begin:end, :wide], transposed)
        end = begin
    if len(gradient):
        weights, bias = matrix(gradient, layer.weights, size, wide), matrix(gradient, layer.bias, 1, wide)
        multiply_add(workspace, weights, weights, before[:rows, :size].T, du)
        multiply_add(workspace, bias, bias, workspace.ones[:, :rows], du)
