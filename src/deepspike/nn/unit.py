"""The two layers that a network is strung from: its input, and the synapse-norm-neuron unit."""

from torch import Tensor, nn

from deepspike.errors import InputError, require_count, require_known
from deepspike.kernels import backend, fused, reference
from deepspike.kernels.dynamics import CURRENT, JOINS, NO_JOIN, Dynamics
from deepspike.nn.neurons import Neuron
from deepspike.nn.norms import BatchNorm
from deepspike.nn.synapses import is_stepwise

MAX_TIME_STEPS = 4096


class Input(nn.Module):
    """Images [B, C, H, W], shown for `time_steps`, or frames [B, T, C, H, W], to [T, B, C, H, W]."""

    def __init__(self, channels: int, time_steps: int) -> None:
        super().__init__()
        require_count(channels, "in_channels")
        require_count(time_steps, "time_steps", most=MAX_TIME_STEPS)
        self.channels, self.time_steps = channels, time_steps

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim not in (4, 5) or 0 in x.shape[1:]:
            raise InputError(f"Expected images [B, C, H, W] or frames [B, T, C, H, W], not {list(x.shape)}.")
        if x.shape[-3] != self.channels:
            raise InputError(
                f"The model takes {self.channels} channels, but the input {list(x.shape)} has {x.shape[-3]}. "
                f"Put channels before height and width, or build the model with in_channels={x.shape[-3]}."
            )
        if not x.is_floating_point():
            raise InputError(
                f"The input is {x.dtype}: convert it with .float(), and scale it as in training."
            )
        sequence = x[None] if x.ndim == 4 else x.transpose(0, 1)
        sequence = sequence.movedim(2, -1).contiguous().movedim(-1, 2)
        return sequence.expand(self.time_steps, -1, -1, -1, -1) if x.ndim == 4 else sequence

    def extra_repr(self) -> str:
        return f"{self.channels}, time_steps={self.time_steps}"


def _is_still(x: Tensor) -> bool:
    """Whether x is one image expanded over time, with nobody waiting for each step's own gradient."""
    return isinstance(x, Tensor) and x.stride(0) == 0 and not x.requires_grad


def _is_watched(module: nn.Module | None) -> bool:
    """Whether a hook expects this module to be called."""
    return module is not None and bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or nn.modules.module._global_forward_hooks
    )


class Unit(nn.Module):
    """`synapse`, `norm`, then `neuron` if there is one. The last two and the join run as one kernel.

    `join` says how the shortcut p given to `forward` meets the spikes S: "add" (S + p), "and" (S·p) or
    "iand" ((1 − S)·p); or "current", which adds p to the norm's output before the neuron.
    A still image goes through the synapse and the norm once, not once per step.
    """

    def __init__(
        self, synapse: nn.Module, norm: nn.Module, neuron: nn.Module | None = None, join: str | None = None
    ) -> None:
        super().__init__()
        if join is not None:
            require_known(join, JOINS, "join")
        self.synapse, self.norm, self.neuron, self.join = synapse, norm, neuron, join

    def _kernel_form(self) -> tuple[Dynamics, Tensor | None] | None:
        if (
            type(self.norm).forward is not BatchNorm.forward
            or _is_watched(self.norm)
            or _is_watched(self.neuron)
        ):
            return None
        if self.neuron is None:
            return Dynamics(), None
        return self.neuron.kernel_form() if isinstance(self.neuron, Neuron) else None

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        if (shortcut is None) != (self.join is None):
            raise InputError("A Unit takes a shortcut if, and only if, it was built with a join.")
        join = NO_JOIN if self.join is None else JOINS[self.join]
        still = _is_still(x) and is_stepwise(self.synapse) and type(self.norm) is BatchNorm
        current = self.synapse(x[:1] if still else x)
        steps = (x if still else current).shape[0]

        form = self._kernel_form() if backend.serves(current) else None
        if form is not None and (shortcut is None or shortcut.shape == (steps, *current.shape[1:])):
            norm: BatchNorm = self.norm  # type: ignore[assignment]
            dynamics = form[0]._replace(join=join)
            return fused.fire(
                current, dynamics, leak=form[1], norm=norm.scale_and_shift, shortcut=shortcut, steps=steps
            )

        current = self.norm(current)
        if still:
            current = current.expand(steps, *current.shape[1:])
        if join == CURRENT:
            current = current + shortcut
        return reference.join(current if self.neuron is None else self.neuron(current), shortcut, join)

    def extra_repr(self) -> str:
        return "" if self.join is None else f"join={self.join!r}"
