"""Activation checkpointing."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from deepspike.kernels import compact
from deepspike.nn.norms import norm_momentum


class Block(nn.Module):
    """A part of a network that can be run again in backward instead of keeping its activations.

    A subclass writes `compute` in place of `forward`.
    """

    compute: Any
    recompute = False

    def forward(self, *inputs: Tensor) -> Any:
        if not (self.recompute and torch.is_grad_enabled()):
            return self.compute(*inputs)
        if torch.compiler.is_compiling():
            return checkpoint(self.compute, *inputs, use_reentrant=False)
        # Fresh views, or the inputs' notes would keep alive what the layers before made them from.
        views, bounds = [x.view_as(x) for x in inputs], [compact.bounds_of(x) for x in inputs]

        def compute(*views: Tensor) -> Any:
            for view, bound in zip(views, bounds, strict=True):
                compact.attach_bounds(view, bound)
            return self.compute(*views)

        # The second run must not count towards the running statistics.
        contexts = lambda: (nullcontext(), norm_momentum(self, 0.0))  # noqa: E731
        return checkpoint(compute, *views, use_reentrant=False, context_fn=contexts)


def checkpoint_activations(model: nn.Module, enabled: bool = True) -> None:
    """Make every `Block` in `model` keep only its input, at the price of a second forward pass."""
    for layer in model.modules():
        if isinstance(layer, Block):
            layer.recompute = enabled
