"""The pieces that both Transformers are made of: branches around a real-valued residual stream."""

from torch import Tensor, nn

from deepspike.nn import Block, Unit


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
