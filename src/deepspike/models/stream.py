"""The pieces that both Transformers are made of: branches around a real-valued residual stream."""

from collections.abc import Iterable

from torch import Tensor, nn

from deepspike.nn import Block, Norm, Unit


class Branch(nn.Module):
    """x += last(body(spikes)). `last` also fires on the new x, for the next branch."""

    def __init__(self, body: nn.Module, last: Unit) -> None:
        super().__init__()
        self.body, self.last = body, last

    def forward(self, x: Tensor, spikes: Tensor) -> tuple[Tensor, Tensor]:
        return self.last(self.body(spikes), x)


class Branches(Block):
    """A block: named branches, one after another."""

    def __init__(self, **branches: Branch) -> None:
        super().__init__()
        for name, branch in branches.items():
            self.add_module(name, branch)

    def compute(self, x: Tensor, spikes: Tensor) -> tuple[Tensor, Tensor]:
        for branch in self.children():
            x, spikes = branch(x, spikes)
        return x, spikes


class Projections(nn.Module):
    """Attention up to its output projection: neuron(product(Q, K, V))."""

    def __init__(self, query: Unit, key: Unit, value: Unit, product: nn.Module, neuron: nn.Module) -> None:
        super().__init__()
        self.query, self.key, self.value, self.product, self.neuron = query, key, value, product, neuron

    def forward(self, spikes: Tensor) -> Tensor:
        return self.neuron(self.product(self.query(spikes), self.key(spikes), self.value(spikes)))


def start_quickly(model: nn.Module, entries: Iterable[Unit]) -> None:
    """Our initialisation for short runs: a strong stream from its `entries`, which the branches hardly disturb."""
    for entry in entries:
        nn.init.constant_(entry.norm.get_parameter("weight"), 2.0)
    for layer in model.modules():
        if isinstance(layer, Branch):
            nn.init.constant_(layer.last.norm.get_parameter("weight"), 0.1)
        elif isinstance(layer, Norm) and layer.on_potential and layer.bias is not None:
            nn.init.constant_(layer.bias, 0.6)  # a third of the neurons fire, not a sixth
