"""Feeding a temporal model its frames as they come."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from deepspike.errors import InputError, some_of
from deepspike.graph import Call, Fire, Layer, Network, Step
from deepspike.graph.calls import WIRING, function_of
from deepspike.graph.layers import resume
from deepspike.kernels.backend import serves
from deepspike.nn import AttentionProduct, CentreGate, Input
from deepspike.nn.norms import Affine
from deepspike.nn.reparameterised import ThresholdTable
from deepspike.runtime.deployment import Deployed, deploy

_POINTWISE = {"sigmoid", "tanh", "gelu", "silu", "to", "float", "type_as", "getattr"}


@dataclass(frozen=True, eq=False)
class StreamState:
    """All that a stream remembers. It is never changed, so one state can be continued in several ways."""

    model: nn.Module
    deployed: Deployed
    frame: tuple[Any, ...]
    """The batch's shape without its time axis, its dtype and its device."""
    on_kernels: bool
    steps: int
    memory: dict[str, Any]
    """By layer, the neurons' potentials and the sums over time."""

    def __repr__(self) -> str:
        return f"StreamState(steps={self.steps})"


class _Probe(Tensor):
    """Runs in plain PyTorch, since the kernels leave a tensor subclass alone."""


def _each(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _names_time(axes: Any, rank: int) -> bool:
    return bool({0, -rank, None} & {*_each(axes)})


def _may_mix_steps(layer: Any, rank: int) -> bool:
    function = function_of(layer)
    if isinstance(layer, Fire):
        return not isinstance(layer.norm, ThresholdTable | None)
    if function in ("movedim", "transpose"):
        return any(_names_time(axes, rank) for axes in (*layer.args[1:], *layer.kwargs.values()))
    if function == "permute":
        return not _names_time(_each(layer.argument(1, "dims"))[0], rank)
    if function == "getitem":
        return _each(layer.args[1])[0] not in (slice(None), ...)
    if function in ("cat", "stack"):
        return _names_time(layer.argument(1, "dim", 0), rank + (function == "stack"))
    if function in ("chunk", "split"):
        return _names_time(layer.argument(2, "dim", 0), rank)
    if function == "pad":
        return any(layer.argument(1, "pad")[2 * rank - 2 :])
    if isinstance(layer, Call):
        return not function and repr(layer) not in _POINTWISE
    return isinstance(layer, Affine) or not isinstance(layer, Layer | AttentionProduct | CentreGate | nn.LayerNorm)


def _holds_length(layer: Any, source: Any) -> bool:
    """Whether this size of a sequence, or this part of such a size, may be the number of its steps."""
    if function_of(layer) == "size":
        return _names_time(layer.argument(1, "dim"), source.ndim)
    return function_of(layer) != "getitem" or 0 in _each(tuple(range(len(source)))[layer.args[1]])


def time_sums(network: Network, frames: Tensor) -> set[str]:
    """The steps that average or add over time. Raises unless every other step can take its time a chunk at a time."""
    # A chunk's length and the totals so far are not those of the whole clip, so no sequence may depend on them.
    timed, lengths, totals, sums, mixing = set[str](), set[str](), set[str](), set[str](), list[str]()

    def visit(step: Step, arguments: list[Any]) -> Any:
        (name, layer, inputs), function, value = step, function_of(step.layer), step.layer(*arguments)
        rank = getattr(arguments[0], "ndim", 0) if arguments else 0
        if isinstance(value, int | float | torch.Size):
            if function != "dim" and (timed | lengths) & {*inputs} and _holds_length(layer, arguments[0]):
                lengths.add(name)
            return value
        mixes = bool(lengths & {*inputs}) and function not in WIRING
        if isinstance(layer, Input):
            timed.add(name)
        elif not timed & {*inputs}:
            mixes |= isinstance(layer, Fire)
            totals.update([name] * bool(totals & {*inputs}))
        elif function in ("mean", "sum") and _names_time(layer.argument(1, "dim"), rank):
            sums.add(name)
            totals.add(name)
        elif function == "getitem" and rank and _each(layer.args[1])[0] == -1:
            totals.add(name)
        else:
            timed.add(name)
            mixes |= bool(totals & {*inputs}) or (rank > 0 and _may_mix_steps(layer, rank))
        mixing.extend([name] * mixes)
        return value

    if not all(any(isinstance(layer, kind) for layer in network.layers) for kind in (Input, Fire)):
        raise InputError("Only a model of frames streams: one that starts with nn.Input and has spiking neurons.")
    # One frame is not worth compiling kernels for.
    network.run([frames[:1, :1].as_subclass(_Probe)], visit)
    if mixing:
        raise InputError(f"This model cannot stream, as {some_of(mixing)} may mix time steps. Give it whole clips.")
    return sums


def advance(
    network: Network,
    sums: set[str],
    frames: Tensor,
    memory: dict[str, Any],
    first: Any,
    values: dict[str, Any] | None = None,
) -> tuple[Any, dict]:
    """The output after `frames`, which start at step `first`, and the new memory. `values` collects each step's."""
    after: dict[str, Any] = {}
    count = frames.shape[1]

    def visit(step: Step, arguments: list[Any]) -> Any:
        name, layer, _ = step
        if name not in sums:
            output, state = resume(layer, arguments, memory.get(name), first)
            after.update({} if state is None else {name: state})
            return output if values is None else values.setdefault(name, output)
        output, averages = layer(*arguments), function_of(layer) == "mean"
        # A running sum in float32 would stop growing in a long stream.
        after[name] = memory.get(name, 0) + output.double() * (count if averages else 1)
        return (after[name] / (first + count if averages else 1)).to(output.dtype)

    return network.run([frames], visit), after


@torch.no_grad()
def stream(model: nn.Module, frames: Tensor, state: StreamState | None = None) -> tuple[Any, StreamState]:
    """The prediction from all frames so far, given the next `frames` [B, T, C, H, W], and the state to pass back.

    A stream runs the model in evaluation mode, with the weights that it had when the stream began.
    """
    if not isinstance(frames, Tensor) or frames.ndim != 5:
        found = list(frames.shape) if isinstance(frames, Tensor) else type(frames).__name__
        raise InputError(f"stream takes frames [B, T, C, H, W], not {found}. For one frame, give frame[:, None].")
    frame = (frames.shape[0], *frames.shape[2:]), frames.dtype, frames.device
    if state is None:
        deployed = model if isinstance(model, Deployed) else deploy(model)
        if not isinstance(deployed, Deployed):
            raise InputError(f"A {type(model).__name__} cannot stream, as it is not traced whole. Give it whole clips.")
        state = StreamState(model, deployed, frame, serves(frames), 0, {})
    elif not isinstance(state, StreamState) or state.model is not model:
        raise InputError("This state comes from another model. Pass state=None to start a new stream.")
    elif state.frame != frame:
        before, now = (f"{list(shape)} of {dtype} on {device}" for shape, dtype, device in (state.frame, frame))
        raise InputError(f"This state is for frames {before}, not {now}. Pass state=None to start a new stream.")
    elif state.on_kernels != serves(frames):
        raise InputError("A stream cannot enter or leave reference(). Pass state=None to start a new stream.")
    deployed = state.deployed
    if deployed.time_sums is None:
        deployed.time_sums = time_sums(deployed.network, frames)
    output, memory = advance(deployed.network_for(frames), deployed.time_sums, frames, state.memory, state.steps)
    return output, StreamState(model, deployed, frame, state.on_kernels, state.steps + frames.shape[1], memory)
