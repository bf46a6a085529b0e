"""What each edge of a network carries: binary spikes, counts of them, or real values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deepspike.graph.calls import WIRING, Call, Slot, function_of
from deepspike.graph.layers import AvgPool, Fire, Layer, MaxPool
from deepspike.graph.network import Network, Step


class Kind(NamedTuple):
    """Whole multiples of `unit`, at most `most` of them. Real values have no unit."""

    unit: float = 0.0
    most: int = 0
    signed: bool = False
    encoder: Any = None
    """The `Encoder` whose code the numbers are in. Without one, a count k is k spikes."""
    full: float = 1.0
    """The value of a neuron that fires at every sub-step, which makes a rate of 1."""

    @property
    def name(self) -> str:
        return "real" if not self.unit else "binary" if self.most == 1 else "count"

    @property
    def fits_byte(self) -> bool:
        return self.unit == 1 and self.most <= 255 and not self.signed

    def counts(self, x: Tensor) -> Tensor:
        return x if self.unit == 1 else (x / self.unit).round()


REAL = Kind()


class Encoder(Layer):
    """Neurons in closed form: each output is a number that stands for a whole train of spikes."""

    time_steps: int

    def kind(self) -> Kind:
        """The outputs' unit, bound and sign."""
        raise NotImplementedError

    def worths(self, dtype: torch.dtype) -> tuple[list[float], float]:
        """What a spike is worth at each step, and the slack with which an output in `dtype` is read as those."""
        raise NotImplementedError


def _merged(kinds: Sequence[Kind], bound: Any) -> Kind:
    """The kind of a sum, a concatenation or a difference, in the finest of its parts' units."""
    unit = min(kind.unit for kind in kinds)
    coded = [kind.encoder for kind in kinds if kind.encoder is not None]
    if not unit or 0 < len(coded) < len(kinds):
        return REAL
    ratios = [kind.unit / unit for kind in kinds]
    if not coded and any(not math.isclose(ratio, round(ratio)) for ratio in ratios):
        return REAL
    most = bound(math.ceil(kind.most * ratio - 1e-9) for kind, ratio in zip(kinds, ratios, strict=True))
    return Kind(unit, most, any(kind.signed for kind in kinds), coded[0] if coded else None, kinds[0].full)


def _of_neurons(layer: Fire, output: Any) -> Kind:
    if form := layer.neuron.kernel_form():
        return Kind(1 / form[0].divisor, form[0].levels, full=form[0].levels / form[0].divisor)
    # A user's own neuron is known only by what it gives.
    if output is None or not output.numel() or output.min() < 0 or (output != output.round()).any():
        return REAL
    return Kind(1.0, max(1, int(output.max())))


def _of_arithmetic(call: Call, kinds: Sequence[Kind]) -> Kind:
    left, right = call.args
    kind = kinds[0]
    if type(left) is type(right) is Slot:
        if call.function == "mul" and not any(part.encoder for part in kinds):
            return Kind(kind.unit * kinds[1].unit, kind.most * kinds[1].most, full=kind.full * kinds[1].full)
        return _merged(kinds, sum) if call.function == "add" else REAL
    number = right if type(left) is Slot else left
    if not isinstance(number, int | float) or number <= 0 or not kind.unit:
        return REAL
    if call.function == "mul" or (call.function == "truediv" and number is right):
        factor = number if call.function == "mul" else 1 / number
        return kind._replace(unit=kind.unit * factor, full=kind.full * factor)
    inverts = call.function == "sub" and number is left and math.isclose(number, kind.unit * kind.most)
    return kind if inverts and not kind.encoder else REAL


def only_moves(layer: Any) -> bool:
    """Whether each output of `layer` is one of the values of its first input, or zero."""
    function = function_of(layer)
    if function == "interpolate":
        return layer.argument(3, "mode", "nearest").startswith("nearest")
    if function == "pad":
        return not layer.argument(3, "value")
    return function in WIRING or isinstance(layer, MaxPool)


def terms_of(layer: Any, x: Any, output: Any) -> int:
    """How many inputs each output of a sum or an average takes in; 0 if that varies or is not known."""
    if isinstance(layer, AvgPool):
        even = layer.count_padding or not any(layer.padding)
        return math.prod(layer.kernel) if even and not layer.ceil_mode else 0
    function = function_of(layer)
    if function not in ("mean", "sum", "adaptive_avg_pool2d") or not isinstance(output, Tensor) or not output.numel():
        return 0
    uneven = function == "adaptive_avg_pool2d" and (x.shape[-1] % output.shape[-1] or x.shape[-2] % output.shape[-2])
    return 0 if uneven else x.numel() // output.numel()


def kind_after(layer: Any, kinds: Sequence[Kind], first: Any = None, output: Any = None) -> Kind:
    """The kind of a layer's output. Without its `first` argument and its `output`, what needs them is real."""
    function = function_of(layer)
    if isinstance(layer, Fire):
        return _of_neurons(layer, output)
    if isinstance(layer, Encoder):
        return layer.kind()._replace(encoder=layer, full=layer.kind().unit * layer.time_steps)
    if only_moves(layer):
        return kinds[0]
    if function in ("cat", "stack"):
        return _merged(kinds, max)
    if function in ("add", "sub", "mul", "truediv"):
        return _of_arithmetic(layer, kinds)
    if terms := terms_of(layer, first, output):
        kind = kinds[0]._replace(most=kinds[0].most * terms)
        return kind._replace(full=kind.full * terms) if function == "sum" else kind._replace(unit=kind.unit / terms)
    return REAL


def static_kinds(network: Network, own_neurons: Kind = REAL) -> dict[str, Kind]:
    """The kind of every value, as far as it is known without an input, if a user's neurons give `own_neurons`."""
    kinds = dict.fromkeys(network.inputs, REAL)
    for name, layer, inputs in network.steps:
        is_own = isinstance(layer, Fire) and not layer.neuron.kernel_form()
        kinds[name] = own_neurons if is_own else kind_after(layer, [kinds[source] for source in inputs])
    return kinds


class Interpreter(nn.Module):
    """Runs a network while keeping each value's kind in `kinds`. A subclass writes `visit`."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network, self.kinds = network, dict.fromkeys(network.inputs, REAL)

    def visit(self, step: Step, arguments: list[Any], kinds: list[Kind]) -> Any:
        """The value of one step."""
        raise NotImplementedError

    def produced(self, step: Step, output: Any, kind: Kind) -> None:
        """Called with each step's value."""

    def _step(self, step: Step, arguments: list[Any]) -> Any:
        kinds = [self.kinds[name] for name in step.inputs]
        output = self.visit(step, arguments, kinds)
        self.kinds[step.name] = kind_after(step.layer, kinds, arguments[0] if arguments else None, output)
        self.produced(step, output, self.kinds[step.name])
        return output

    def forward(self, *inputs: Any) -> Any:
        return self.network.run(inputs, self._step)
