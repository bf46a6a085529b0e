"""Grouping a folded network's steps into the engine's stages."""

from typing import Any

from torch import Tensor

from deepspike.graph import Call, Conv, Encoder, Fire, MaxPool, Network, Scale, Slot, Step, static_kinds
from deepspike.graph.calls import function_of, is_binary
from deepspike.kernels.dynamics import ADD, AND, IAND, Dynamics
from deepspike.nn import AttentionProduct
from deepspike.nn.reparameterised import ThresholdTable
from deepspike.runtime.stages import Parts, Pool, Stage, as_floats


def _dynamics(layer: Any) -> Dynamics | None:
    """The neurons' case of the recurrence, if the kernel can run them and a byte can hold what they give."""
    if isinstance(layer, Fire) and isinstance(layer.norm, ThresholdTable | None):
        form = layer.neuron.kernel_form()
    else:
        form = getattr(layer, "kernel_form", lambda: None)() if isinstance(layer, Encoder) else None
    if form is None or form[0].levels > 255 or form[0].divisor != 1:
        return None
    return form[0] if form[1] is None else form[0]._replace(leak=float(form[1]))


def _fits_kernel(layer: Any) -> bool:
    if type(layer) is not Conv or layer.per_step or layer.gated or layer.dilation != (1, 1):
        return False
    return layer.groups == 1 or layer.weight.shape[:2] == (layer.groups, 1)


def _tiles_the_map(layer: Any) -> bool:
    return isinstance(layer, MaxPool) and {*layer.kernel, *layer.stride} == {layer.kernel[0]} and not any(layer.padding)


class _Fuser:
    """Works from the output back, so that a sum goes to the later of its two synapses."""

    def __init__(self, network: Network, steps_of_weights: dict[str, Tensor]) -> None:
        self.free = {step.name: step for step in network.steps}
        self.order = {name: index for index, name in enumerate([*network.inputs, *self.free])}
        self.readers, self.kinds, self.steps_of_weights = network.readers(), static_kinds(network), steps_of_weights
        self.read_by = {name: [x.name for x in network.steps if name in x.inputs] for name in self.order}

    def _only_for_next(self, name: str) -> Any:
        return self.free.get(name) if self.readers[name] == 1 else None

    def _join(self, end: Step) -> tuple[list[Step], int, list[str]]:
        """The steps from neurons to `end` if it is their join with other spikes, its kind, and those spikes."""
        if (is_binary(end.layer, "add") or is_binary(end.layer, "mul")) and self.kinds[end.name].fits_byte:
            for ours, other in sorted([end.inputs, end.inputs[::-1]], key=lambda pair: -self.order[pair[0]]):
                steps, how = [self._only_for_next(ours), end], ADD if end.layer.function == "add" else AND
                inverted = steps[0] and function_of(steps[0].layer) == "sub" and steps[0].layer.args == (1, Slot(0))
                if inverted and how == AND and self.kinds[ours].most == 1:
                    steps, how = [self._only_for_next(steps[0].inputs[0]), *steps], IAND
                if steps[0] and _dynamics(steps[0].layer) and self.kinds[other].fits_byte:
                    return steps, how, [other]
        return [end] if _dynamics(end.layer) else [], 0, []

    def _synapse(self, step: Any) -> list[Step]:
        """The convolution, and perhaps its pool and norm, that end with `step`."""
        steps: list[Step] = []
        if step and isinstance(step.layer, Scale):
            steps, step = [step], self._only_for_next(step.inputs[0])
        pools = step and _tiles_the_map(step.layer)
        if pools:
            steps, step = [step, *steps], self._only_for_next(step.inputs[0])
        return [step, *steps] if step and _fits_kernel(step.layer) and not (pools and step.layer.groups > 1) else []

    def _current(self, step: Any) -> tuple[list[Step], list[str], Step | None]:
        """The steps that make the current `step`, the shortcut that it adds, and that shortcut's own weights."""
        if not step or not is_binary(step.layer, "add"):
            return self._synapse(step), [], None
        for ours, other in sorted([step.inputs, step.inputs[::-1]], key=lambda pair: -self.order[pair[0]]):
            if steps := self._synapse(self._only_for_next(ours)):
                gain = self._only_for_next(other)
                weighs = (
                    gain and isinstance(gain.layer, Scale) and not gain.layer.per_step and not gain.layer.shift.any()
                )
                if weighs and gain.inputs[0] in self.free and _dynamics(self.free[gain.inputs[0]].layer):
                    return [*steps, gain, step], [*gain.inputs], gain
                return [*steps, step], [other], None
        return [], [], None

    def stage_ending_with(self, end: Step) -> list[Step]:
        """Steps to put in place of `end` and what it absorbs, or none."""
        firing, join, joined = self._join(end)
        current: Any = self.free.get(firing[0].inputs[0]) if firing else end
        others = [name for name in self.read_by[current.name] if name != firing[0].name] if firing and current else []
        in_time = all(self.order[name] > self.order[end.name] for name in others)
        making, added, gain = self._current(current if in_time else None)
        attends = in_time and not joined and current and isinstance(current.layer, AttentionProduct)
        if attends and all(self.kinds[name].fits_byte for name in current.inputs):
            making = [current]
        if not making and not firing:
            return []
        steps, both = [*making, *firing], bool(making and others)
        for step in steps:
            del self.free[step.name]
        inputs = *steps[0].inputs, *added, *joined
        last = [Step("pair", Call("output", ((Slot(0), Slot(1)),)), (making[-1].name, end.name))] if both else []
        neurons = firing[0].layer if firing else None
        parts = Parts(
            synapse=making[0].layer if making else None,
            steps_of_weights=self.steps_of_weights.get(steps[0].name),
            pool=next((x.layer for x in making if isinstance(x.layer, MaxPool)), None),
            scale=next((x.layer for x in making if isinstance(x.layer, Scale) and x is not gain), None),
            adds=bool(added),
            gain=gain.layer.scale if gain else None,
            neurons=neurons,
            dynamics=(_dynamics(neurons) or Dynamics())._replace(join=join),
        )
        stage = Stage(Network(inputs, [*steps, *last]), parts, both)
        if not both:
            return [Step(end.name, stage, inputs)]
        pair = Step(f"{end.name}.pair", stage, inputs)
        halves = enumerate([making[-1].name, end.name])
        return [pair, *(Step(name, Call("getitem", (Slot(0), index)), (pair.name,)) for index, name in halves)]


def fuse(network: Network, steps_of_weights: dict[str, Tensor]) -> Network:
    """The folded `network` on the engine. Steps that have no kernel stay as they are, and get floats."""
    fuser, fused = _Fuser(network, steps_of_weights), list[Step]()
    for step in reversed(network.steps):
        if step.name in fuser.free:
            fused[:0] = fuser.stage_ending_with(step) or [step]
    steps: dict[str, Step] = {}
    in_bytes, of_stages = set[str](), set[str]()

    def widened(name: str) -> str:
        if name not in in_bytes:
            return name
        return steps.setdefault(f"{name}.floats", Step(f"{name}.floats", Call(as_floats), (name,))).name

    for name, layer, inputs in fused:
        if isinstance(layer, Stage):
            of_stages.add(name)
            in_bytes.update([] if layer.parts.neurons is None else [name.removesuffix(".pair")])
        elif isinstance(layer, MaxPool) and (inputs[0] in in_bytes or inputs[0] in of_stages):
            layer = Pool(layer)
            in_bytes.update([name] * (inputs[0] in in_bytes))
        else:
            inputs = tuple(map(widened, inputs))
        steps[name] = Step(name, layer, inputs)
    widened(fused[-1].name)
    return Network(network.inputs, steps.values()).eval()
