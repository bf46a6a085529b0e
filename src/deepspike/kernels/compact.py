"""Spikes kept for backward as one byte each.

Layers pass float tensors, so that any PyTorch code can sit between them. A kernel that writes spikes also
writes them as bytes and notes that on the tensor; the next layer saves the bytes and lets the floats go.
Any other operation returns a tensor without the note, which is then saved as it is.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from deepspike.kernels.memory import empty


class Compact(NamedTuple):
    """A tensor that equals `counts / divisor`."""

    counts: Tensor
    """uint8, with the channels in the last dimension."""
    divisor: int
    most: int
    """No count is larger."""


def wanted() -> bool:
    """Whether bytes could be of use. `torch.compile` cannot see the notes, and plans its own memory."""
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()


def attach(x: Tensor, compact: Compact) -> None:
    x.__dict__["_compact"] = compact, x._version


def find(x: Tensor) -> Compact | None:
    """The bytes of `x`, unless it has none or has since been changed in place."""
    if not wanted():
        return None
    compact, version = x.__dict__.get("_compact", (None, None))
    return compact if compact is not None and version == x._version else None


def restore(saved: Tensor, divisor: int, dtype: torch.dtype) -> Tensor:
    """The float tensor that `saved` stands for: its bytes widened, or itself."""
    if saved.dtype != torch.uint8:
        return saved
    values = empty(saved, saved.shape, dtype).copy_(saved)
    return values if divisor == 1 else values.div_(divisor)
