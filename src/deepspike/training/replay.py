"""A network's training passes as CUDA graphs. Launching its kernels from Python takes longer than running them."""

from typing import Any

import torch
from torch import Tensor, nn


class _UnderAutocast(nn.Module):
    """Autocast for the forward pass alone, although backward is recorded in the same call."""

    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.network, self.dtype = network, dtype

    def forward(self, x: Tensor) -> Any:
        with torch.autocast("cuda", self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            return self.network(x)


class Replayed:
    """`network`, recorded on its first call. Every later input must have that one's shape.

    Outputs and gradients live in the graphs' own memory, so each call overwrites those of the last.
    """

    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        self._passes = _UnderAutocast(network, dtype)
        self._recorded = False

    def __call__(self, x: Tensor) -> Any:
        if self._recorded:
            return self._passes(x)
        # Recording runs the network several times, none of which may count towards its running statistics.
        before = {buffer: buffer.clone() for buffer in self._passes.buffers()}
        with torch.autocast("cuda", enabled=False):
            torch.cuda.make_graphed_callables(self._passes, (x.clone(),), 1, allow_unused_input=True)
        self._recorded = True
        out = self._passes(x)
        for buffer, values in before.items():
            buffer.copy_(values)
        return out
