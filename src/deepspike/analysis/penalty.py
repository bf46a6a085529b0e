"""A differentiable count of synaptic operations, to train for energy."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deepspike import graph
from deepspike.analysis.counting import additions, dense_macs, input_sums
from deepspike.errors import InputError
from deepspike.nn import AttentionProduct, Unit


class _Site(NamedTuple):
    layer: Any
    units: list[float]
    """What one spike is worth in each of the layer's inputs."""
    presumed: bool
    """Whether those come from a user's own neurons, which only their values can show to be spikes."""

    def reads_spikes(self, inputs: list[Tensor]) -> bool:
        counts = (x.detach() / unit for x, unit in zip(inputs, self.units, strict=True))
        return not self.presumed or all(torch.allclose(x, x.round().abs()) for x in counts)


_SITES: weakref.WeakKeyDictionary[nn.Module, dict[str, _Site]] = weakref.WeakKeyDictionary()


def _find_sites(model: nn.Module) -> dict[str, _Site]:
    """The convolutions and attention products that read spikes, by their paths in the model."""
    sites, paths = {}, dict(model.named_modules())

    def collect(network: graph.Network) -> nn.Module:
        known, kinds = graph.static_kinds(network), graph.static_kinds(network, own_neurons=graph.Kind(1.0, 1))
        for name, layer, inputs in network.steps:
            units = [kinds[source].unit for source in inputs]
            if isinstance(layer, graph.Conv | AttentionProduct) and all(units) and name in paths:
                # A hook on a unit's own synapse would take the unit off its fastest path.
                owner, _, role = name.rpartition(".")
                path = owner if isinstance(paths[owner], Unit) and role == "synapse" else name
                sites[path] = _Site(layer.to("meta"), units, not all(known[source].unit for source in inputs))
        return network

    graph.rewrite(model, collect)
    return sites


@contextmanager
def synaptic_load(model: nn.Module) -> Iterator[Callable[[], Tensor]]:
    """Watch `model` run. The function given then returns its accumulates per dense MAC, with gradients."""
    if model not in _SITES:
        _SITES[model] = _find_sites(model)
    seen: list[tuple[_Site, list[Tensor], int, int]] = []

    def note(site: _Site, _: nn.Module, inputs: Any, output: Any) -> None:
        # Sums save nothing for backward, so a checkpointed block may run again without this hook.
        output = output[0] if isinstance(output, tuple) else output
        inputs, layer = inputs[: len(site.units)], site.layer
        if site.reads_spikes(inputs):
            seen.append((site, input_sums(layer, *inputs), inputs[-1].shape[-3], dense_macs(layer, inputs, output)))

    def load() -> Tensor:
        if not seen:
            raise InputError("No convolution of this model was seen to read spikes. Drop the energy penalty.")
        each = [
            additions(layer, [x / unit for x, unit in zip(sums, units, strict=True)], width)
            for (layer, units, _), sums, width, _ in seen
        ]
        return (torch.stack(each).sum() / math.fsum(dense for *_, dense in seen)).float()

    with ExitStack() as hooks:
        for path, site in _SITES[model].items():
            hooks.enter_context(model.get_submodule(path).register_forward_hook(partial(note, site)))
        yield load
