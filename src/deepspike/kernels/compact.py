"""Spikes kept for backward in a byte each, or not at all.

Layers pass float tensors, so that any PyTorch code can sit between them. A kernel that writes spikes notes on
the tensor how to make them again: from bytes, or from the neuron's input, which backward keeps anyway. The
next layer saves that and lets the floats go. Any other operation returns a tensor without the note, which
is then saved as it is.
"""

from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deepspike.kernels import backend
from deepspike.kernels.dynamics import OPEN
from deepspike.kernels.memory import empty


class Compact(NamedTuple):
    """A sequence [T, B, C, ...] of whole counts over `divisor`, none above `most`."""

    tensors: tuple[Tensor | None, ...]
    """What to save."""
    rebuild: Callable[..., Tensor]
    """Given those tensors and then a dtype, the sequence with its channels last: [T, B, ..., C]."""
    divisor: int = 1
    most: int = 0


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def as_it_is(x: Tensor) -> Compact:
    return Compact((x.detach().movedim(2, -1),), _cast)


def as_bytes(counts: Tensor, divisor: int, most: int, gates: bool = False) -> Compact:
    """With `gates`, some counts have OPEN added."""

    def rebuild(counts: Tensor, dtype: torch.dtype) -> Tensor:
        values = empty(counts, counts.shape, dtype)
        if not backend.serves(values):
            return values.copy_(counts % OPEN if gates else counts).div_(divisor)
        backend.kernels_for(values).expand(counts, OPEN if gates else 256, divisor, values)
        return values

    return Compact((counts,), rebuild, divisor, most)


def wanted() -> bool:
    """Whether notes could be of use. `torch.compile` cannot see them, and plans its own memory."""
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()


def attach(x: Tensor, compact: Compact) -> None:
    x.__dict__["_compact"] = _Note(compact, x._version)


def find(x: Tensor) -> Compact | None:
    """The note on `x`, unless it has none or has since been changed in place."""
    note = x.__dict__.get("_compact") if wanted() else None
    return note.compact if note and note.version == x._version else None


def bounds_of(x: Tensor) -> tuple[int, int] | None:
    """The `divisor` and `most` of the note on x, which hold no memory."""
    note = find(x)
    return note and (note.divisor, note.most)


def attach_bounds(x: Tensor, bounds: tuple[int, int] | None) -> None:
    """Say that x is spikes, to be kept as they are. The layers that read it then sum as they would with any note."""
    if bounds:
        attach(x, Compact(*as_it_is(x)[:2], *bounds))


class _Note:
    def __init__(self, compact: Compact, version: int) -> None:
        self.compact, self.version = compact, version

    def __reduce__(self) -> Any:
        # A pickled or deep-copied tensor leaves its note behind.
        return set, ()


def broadcast(x: Tensor, shape: torch.Size) -> Tensor:
    """`x.expand(shape)` that keeps the note."""
    out, note = x.expand(shape), find(x)
    if note is not None:
        rows = out.movedim(2, -1).shape
        attach(out, note._replace(rebuild=lambda *saved: note.rebuild(*saved).expand(rows)))
    return out


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], notes: list[Compact], *inputs: Tensor) -> Tensor:
        ctx.function = function
        ctx.layout = [(note.rebuild, len(note.tensors), x.dtype) for note, x in zip(notes, inputs, strict=True)]
        ctx.save_for_backward(*(tensor for note in notes for tensor in note.tensors))
        return function(*inputs).detach()  # as a view, it could not be changed in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = iter(ctx.saved_tensors)
        rows = [rebuild(*islice(saved, count), dtype) for rebuild, count, dtype in ctx.layout]
        inputs = [x.movedim(-1, 2).detach().requires_grad_() for x in rows]
        with torch.enable_grad():
            return None, None, *torch.autograd.grad(ctx.function(*inputs), inputs, grad)


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, for a cheap function of spikes: backward keeps only their notes, and runs it again."""
    notes = [find(x) for x in inputs]
    return function(*inputs) if None in notes else _Recomputed.apply(function, notes, *inputs)
