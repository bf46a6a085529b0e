"""Synapses without a clock: a count k is k address events, and each adds its weights to the targets in its reach."""

import torch
from torch import Tensor

from deepspike.errors import InputError
from deepspike.graph import Conv, Synapse

_BUNDLED_OUTPUTS = 32


def deliver(layer: Synapse, counts: Tensor, gate: Tensor | None) -> tuple[Tensor, int]:
    """The layer's weighted sums without its bias, and the additions that they took. The work is done on the CPU."""
    from deepspike.kernels.cpu.address_events import Table, Window, propagate

    axis, groups = (-3, layer.groups) if isinstance(layer, Conv) else (-1, 1)
    if counts.ndim < -axis or counts.shape[axis] != layer.weight.shape[1] * groups:
        raise InputError(
            f"A synapse of {layer.weight.shape[1] * groups} inputs cannot take spikes {list(counts.shape)}."
        )
    source, weight = counts.cpu(), layer.weight.to("cpu", torch.promote_types(counts.dtype, torch.float32))
    if not isinstance(layer, Conv):
        point = Window.of((1, 1), (1, 1), (1, 1), (0, 0))
        sums, additions = propagate(
            source.reshape(-1, 1, 1, source.shape[-1]), Table.of(weight[..., None, None]), point
        )
        return sums.reshape(*counts.shape[:-1], -1).to(counts), additions
    window = Window.of(source.shape[-2:], weight.shape[2:], *layer.geometry[:3])
    if min(window.out_height, window.out_width) < 1:
        raise InputError(
            f"Spikes {list(counts.shape)} are too small for a {list(window[:2])} kernel. Give larger input."
        )
    # Narrow groups go side by side, as one layer with zeros between them, which saves a call for each.
    maps, outputs, inputs = source.flatten(0, -4).movedim(1, -1), len(weight) // layer.groups, weight.shape[1]
    abreast, parts = max(1, _BUNDLED_OUTPUTS // outputs), []
    for x, rows in zip(maps.split(abreast * inputs, -1), weight.split(abreast * outputs), strict=True):
        groups = len(rows) // outputs
        table = Table.of(Conv(rows, rows.new_zeros(len(rows)), groups=groups).as_one_group())
        sums, additions = propagate(x, table, window, None if gate is None else gate.cpu())
        parts.append((sums, additions // groups))
    sums = torch.cat([part for part, _ in parts], -1).movedim(-1, 1).unflatten(0, counts.shape[:-3])
    return sums.to(counts), sum(additions for _, additions in parts)
