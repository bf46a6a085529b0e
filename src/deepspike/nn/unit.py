"""The two layers that a network is strung from: its input, and the synapse-norm-neuron unit."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from deepspike.errors import InputError, require_count, require_known
from deepspike.kernels import backend, fused, reference
from deepspike.kernels.dynamics import JOINS, NO_JOIN, Dynamics, Statistics
from deepspike.kernels.fused import Moments
from deepspike.nn.neurons import IF, KernelForm, Neuron
from deepspike.nn.norms import Affine
from deepspike.nn.synapses import Conv2d, add_bias, is_stepwise

MAX_TIME_STEPS = 4096


class Input(nn.Module):
    """Images [B, C, H, W], shown for `time_steps`, or frames [B, T, C, H, W], to [T, B, C, H, W]."""

    def __init__(self, channels: int, time_steps: int) -> None:
        super().__init__()
        require_count(channels, "in_channels")
        require_count(time_steps, "time_steps", most=MAX_TIME_STEPS)
        self.channels, self.time_steps = channels, time_steps

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, np.ndarray):
            raise InputError("The input is a NumPy array. Give torch.from_numpy of it.")
        if x.ndim not in (4, 5) or 0 in x.shape[1:]:
            raise InputError(f"Expected images [B, C, H, W] or frames [B, T, C, H, W], not {list(x.shape)}.")
        if x.shape[-3] != self.channels:
            raise InputError(
                f"The model takes {self.channels} channels, but the input {list(x.shape)} has {x.shape[-3]}. "
                f"Put channels before height and width, or build the model with in_channels={x.shape[-3]}."
            )
        if not x.is_floating_point():
            raise InputError(f"The input is {x.dtype}: convert it with .float(), and scale it as in training.")
        sequence = x[None] if x.ndim == 4 else x.transpose(0, 1)
        sequence = sequence.movedim(2, -1).contiguous().movedim(-1, 2)
        return sequence.expand(self.time_steps, -1, -1, -1, -1) if x.ndim == 4 else sequence

    def extra_repr(self) -> str:
        return f"{self.channels}, time_steps={self.time_steps}"


def _is_still(x: Tensor) -> bool:
    """Whether x is one image expanded over time, with nobody waiting for each step's own gradient."""
    return isinstance(x, Tensor) and x.stride(0) == 0 and not x.requires_grad


def is_watched(module: nn.Module | None) -> bool:
    """Whether a hook expects this module to be called."""
    return module is not None and bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or nn.modules.module._global_forward_hooks
    )


def _require_layer(part: Any, name: str) -> None:
    if isinstance(part, type):
        raise InputError(f"A Unit's {name} is a layer and not a class: give {part.__name__}(...).")
    if ours := {nn.Conv2d: "Conv2d", nn.BatchNorm2d: "BatchNorm", nn.MaxPool2d: "MaxPool2d"}.get(type(part)):
        raise InputError(f"PyTorch's {type(part).__name__} has no time axis. As a Unit's {name}, use ds.nn.{ours}.")


class _AfterBias(NamedTuple):
    """The tables of `norm` for x + `bias`, rewritten for x, which spares a pass to add the bias."""

    norm: Affine
    bias: Tensor

    def scale_and_shift(self, x: Tensor, moments: Moments, track: bool = True) -> tuple[Tensor, Tensor]:
        def shifted(groups: int) -> tuple[Tensor, Tensor]:
            mean, variance = moments(groups)
            return mean + self.bias, variance

        scale, shift = self.norm.scale_and_shift(x, shifted, track)
        return scale, shift + scale * self.bias

    def statistics(self, x: Tensor) -> Statistics | None:
        form = self.norm.statistics(x) if self.bias.dtype == torch.float32 else None
        return None if form is None else form._replace(offset=self.bias)


class Unit(nn.Module):
    """`synapse`, `norm`, then `neuron` if there is one. The last two and the join run as one kernel.

    `join` says how the shortcut p given to `forward` meets the spikes S: "add" (S + p), "and" (S·p) or
    "iand" ((1 − S)·p); or "current", which adds p to the norm's output before the neuron.
    With `stream`, `forward` returns that current too, as (current, spikes), to be the next shortcut.
    In training, `drop_path` is each sample's chance that only the shortcut gets through.
    A still image goes through the synapse once, not once per step.
    """

    def __init__(
        self,
        synapse: nn.Module,
        norm: nn.Module,
        neuron: nn.Module | None = None,
        join: str | None = None,
        *,
        stream: bool = False,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__()
        if join is not None:
            require_known(join, JOINS, "join")
        for name, part in ("synapse", synapse), ("norm", norm), ("neuron", neuron):
            _require_layer(part, name)
        self.synapse, self.norm, self.neuron, self.join, self.stream = synapse, norm, neuron, join, stream
        if not 0 <= drop_path < 1 or (drop_path and join != "current"):
            raise InputError(f"drop_path must be from 0 to below 1, and needs join='current'; it is {drop_path}.")
        self.drop_path = drop_path
        if self._norms_potential() and (not isinstance(neuron, IF) or join == "current" or stream):
            raise InputError(
                "A norm on the potential needs an IF, LIF or PLIF neuron, and a current that joins nothing. "
                "Use a norm on the input here."
            )

    def _join_code(self) -> int:
        return NO_JOIN if self.join is None else JOINS[self.join]

    def _norms_potential(self) -> bool:
        return isinstance(self.norm, Affine) and self.norm.on_potential

    def _kernel_form(self) -> KernelForm | None:
        if type(self.norm).forward is not Affine.forward or is_watched(self.norm) or is_watched(self.neuron):
            return None
        if self.drop_path and self.training:
            return None
        if self.neuron is None:
            return Dynamics(), None
        form = self.neuron.kernel_form() if isinstance(self.neuron, Neuron) else None
        if form is None or not self._norms_potential():
            return form
        # Through an attached reset, later statistics would depend on earlier tables; the kernels assume not.
        return (form[0]._replace(norm_potential=1), form[1]) if form[0].detach_reset else None

    def _fused(
        self, current: Tensor, bias: Tensor | None, shortcut: Tensor | None, steps: int, form: KernelForm
    ) -> tuple[Tensor, Tensor]:
        if shortcut is not None and shortcut.shape != (steps, *current.shape[1:]):
            raise InputError(f"The shortcut is {list(shortcut.shape)}, not {[steps, *current.shape[1:]]}.")
        norm: Any = self.norm if bias is None else _AfterBias(self.norm, bias)  # type: ignore[arg-type]
        dynamics, both = form[0]._replace(join=self._join_code()), self.stream and self.neuron is not None
        out, current = fused.fire(
            current, dynamics, leak=form[1], norm=norm, shortcut=shortcut, steps=steps, want_currents=both
        )
        return current if both else out, out

    def _layer_by_layer(self, current: Tensor, shortcut: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.neuron is not None and self._norms_potential():
            return current, reference.join(self.neuron(current, self.norm), shortcut, self._join_code())
        current = self.norm(current)
        if shortcut is not None and self.drop_path and self.training:
            keep = 1 - self.drop_path
            kept = torch.empty_like(current[:1, :, :1, :1, :1]).bernoulli_(keep)
            current = torch.addcmul(shortcut, current, kept, value=1 / keep)
        elif self.join == "current":
            current = current + shortcut
        spikes = current if self.neuron is None else self.neuron(current)
        return current, reference.join(spikes, shortcut, self._join_code())

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Any:
        if (shortcut is None) != (self.join is None):
            raise InputError("A Unit takes a shortcut if, and only if, it was built with a join.")
        still = _is_still(x) and is_stepwise(self.synapse)
        source, synapse, bias = x[:1] if still else x, self.synapse, None
        form = self._kernel_form() if backend.serves(x) else None
        if form is not None and type(synapse) is Conv2d and not (is_watched(synapse) or self._norms_potential()):
            current, bias = synapse.without_bias(source), synapse.bias
        else:
            current = synapse(source)
        if self.join == "current" and isinstance(current, Tensor):
            # As in PyTorch's own arithmetic. A 16-bit sum would round a small layer scale's branch away.
            for other in shortcut, getattr(self.norm, "layer_scale", None):
                current = current if other is None else current.to(torch.promote_types(current.dtype, other.dtype))

        if form is not None and backend.serves(current):
            current, out = self._fused(current, bias, shortcut, len(x if still else current), form)
        else:
            current = add_bias(current, bias)
            current, out = self._layer_by_layer(
                current.expand(len(x), *current.shape[1:]) if still else current, shortcut
            )
        return (current, out) if self.stream else out

    def extra_repr(self) -> str:
        return f"join={self.join!r}, stream={self.stream}" if self.join or self.stream else ""
