"""The arithmetic of `nn.Norm` in training, forward and backward, on its few numbers per channel.

In PyTorch it is some hundred operations per layer, which cost more than a small layer's kernels.
γ and β are [1 or T, C]; an absent parameter is an empty array.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from deepspike.kernels.cpu.fire import recharger
from deepspike.kernels.cpu.launch import as_array, inlined, small
from deepspike.kernels.cpu.moments import measure
from deepspike.kernels.dynamics import Dynamics, Statistics
from deepspike.kernels.memory import empty

Array = np.ndarray

_ABSENT = np.empty((0, 0), np.float32)


@inlined
def _members(moments: Array, row: int, window: int) -> range:
    return range(1) if moments.shape[1] == 1 else range(max(0, row + 1 - window), row + 1)


@inlined
def _pooled(moments: Array, members: range, c: int) -> tuple[float, float]:
    mean = variance = 0.0
    for group in members:
        mean += moments[0, group, c]
    mean /= len(members)
    for group in members:
        variance += moments[1, group, c] + (moments[0, group, c] - mean) ** 2
    return mean, variance / len(members)


@small
def _fill(table: Array, first: int, end: int, moments: Array, parameters: tuple, window: int, eps: float) -> None:
    """Write rows `first` to `end` of the scale and shift [2, rows, C]."""
    weight, bias, layer_scale = parameters
    for row in range(first, end):
        own, members = min(row, len(weight) - 1), _members(moments, row, window)
        for c in range(table.shape[2]):
            mean, variance = _pooled(moments, members, c)
            scale = weight[own, c] / np.sqrt(variance + eps)
            factor = layer_scale[0, c] if layer_scale.size else 1.0
            table[0, row, c] = factor * scale
            table[1, row, c] = factor * ((bias[own, c] if bias.size else 0.0) - mean * scale)


@small
def _track(running: tuple, rows: int, moments: Array, offset: Array, window: int, count: int, momentum: float) -> None:
    """Move the running mean and variance [1 or T, C] on. A step has `count` values, which lack `offset` [1, C]."""
    means, variances = running
    shared = rows if len(means) == 1 else 1
    for row in range(rows):
        own, members = min(row, len(means) - 1), _members(moments, row, window)
        values, left = count * min(row + 1, window), 1 - momentum if own == row else 1.0
        for c in range(moments.shape[2]):
            mean, variance = _pooled(moments, members, c)
            mean += offset[0, c] if offset.size else 0.0
            means[own, c] = left * means[own, c] + momentum / shared * mean
            variances[own, c] = left * variances[own, c] + momentum / shared * variance * values / (values - 1)


@small
def _differentiate(
    by_table: Array, moments: Array, parameters: tuple, window: int, eps: float, count: int, grads: tuple, pull: Array
) -> None:
    weight, bias, layer_scale = parameters
    by_weight, by_bias, by_layer_scale, _ = grads
    for total in grads:
        total[:] = 0
    pull[:] = 0
    for row in range(by_table.shape[1]):
        own, members = min(row, len(weight) - 1), _members(moments, row, window)
        for c in range(by_table.shape[2]):
            mean, variance = _pooled(moments, members, c)
            inverse, factor = 1 / np.sqrt(variance + eps), layer_scale[0, c] if layer_scale.size else 1.0
            by_shift = by_table[1, row, c]
            by_gain = (by_table[0, row, c] - mean * by_shift) * inverse
            by_weight[own, c] += factor * by_gain
            if bias.size:
                by_bias[own, c] += factor * by_shift
            if layer_scale.size:
                by_layer_scale[0, c] += weight[own, c] * by_gain + (bias[own, c] * by_shift if bias.size else 0.0)
            share = factor * weight[own, c] * inverse / (count * len(members))
            slope = -share * by_gain * inverse
            for group in members:
                pull[0, group, c] += slope
                pull[1, group, c] -= share * by_shift + slope * mean


def _arrays(tensors: Sequence[Tensor | None]) -> tuple[Array, ...]:
    return tuple([_ABSENT if x is None else as_array(x).reshape(-1, x.shape[-1]) for x in tensors])


def normalise(
    x: Tensor, leak: Tensor | None, dynamics: Dynamics, norm: Statistics, count: int, moments: Tensor, table: Tensor
) -> None:
    """Fill `moments` and `table`, and move the running statistics on. A step has `count` values in each channel."""
    arrays, measured, rows, window = _arrays(norm[:6]), moments.numpy(), table.shape[1], norm.window or 1
    settings = measured, arrays[:3], window, norm.eps
    if dynamics.norm_potential:
        charged = empty(x, x.shape[1:], torch.float32)
        recharge, filled, last_step = recharger(x, leak, dynamics, charged, charged), table.numpy(), x.shape[0] - 1
        for t in range(rows):
            measured[:, t : t + 1] = recharge(min(t, last_step), filled[:, t - 1 : t] if t else None)
            _fill(filled, t, t + 1, *settings)
    else:
        measure(x, moments)
        _fill(table.numpy(), 0, rows, *settings)
    _track(arrays[4:], rows, measured, arrays[3], window, count, norm.momentum)


def differentiate(
    by_table: Tensor, moments: Tensor, norm: Statistics, count: int, grads: Sequence[Tensor | None], pull: Tensor
) -> None:
    """Fill the `grads` of the norm's first four fields, and `pull`.

    Each of a group's `count` values v gets v·pull[0] + pull[1]. The offset gets 0, since the mean takes it away.
    """
    settings = moments.numpy(), _arrays(norm[:3]), norm.window or 1, norm.eps
    _differentiate(by_table.numpy(), *settings, count, _arrays(grads), pull.numpy())
