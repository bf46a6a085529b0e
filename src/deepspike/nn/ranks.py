"""The one exchange between ranks that norms and metrics both need."""

from typing import Any

import torch
from torch import Tensor, distributed


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _SumOverRanks.forward(ctx, grad)


def sum_over_ranks(x: Tensor) -> Tensor:
    """The differentiable sum of `x` over the default process group; without one, `x` itself."""
    return _SumOverRanks.apply(x) if distributed.is_initialized() else x
