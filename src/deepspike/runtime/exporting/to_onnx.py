"""ONNX, of a whole model or of one step of a stream."""

import logging
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from deepspike import graph
from deepspike.errors import InputError, import_extra
from deepspike.kernels import reference
from deepspike.kernels.dynamics import COUNT_EVEN, SPIKE
from deepspike.nn.reparameterised import ThresholdTable
from deepspike.runtime.exporting.checking import fires, require_same
from deepspike.runtime.streaming import advance, time_sums


def _spikes(layer: graph.Fire, x: Tensor) -> Tensor:
    """`reference.step` over time for built-in binary neurons, less every term that is zero or only for gradients."""
    d, learnt = layer.neuron.kernel_form()
    rate, steps = d.leak if learnt is None else learnt, x.shape[0]
    tables = [] if layer.norm is None else [table.expand(steps, -1) for table in layer.thresholds(0, steps)]
    currents, potential, spikes = rate * x if d.decay_input else x, x.new_full((), d.rest), []
    for t in range(steps):
        if d.leak:
            potential = potential - rate * (potential - d.rest if d.rest else potential)
        charged = potential + currents[t : t + 1]
        seen = reference.affine(charged, *(table[t] for table in tables)) if tables else charged
        spikes.append(seen >= d.threshold)
        potential = torch.where(spikes[-1], charged - d.threshold if d.soft_reset else d.rest, charged)
    return torch.cat(spikes).to(x.dtype)


def _counts(layer: graph.Fire, x: Tensor) -> Tensor:
    """`reference.count`, for SFA neurons that carry nothing on."""
    d = layer.neuron.dynamics()
    clipped = nn.functional.hardtanh(x, 0, d.levels)  # onnxscript's optimiser breaks two `clamp`s of one value
    counts = clipped.round() if d.firing == COUNT_EVEN else (clipped + 0.5).floor()
    return counts if d.divisor == 1 else counts / d.divisor


def _in_few_operations(layer: Any, inputs: list[Any]) -> Any:
    """The layer's value. The exporter spends some 15 ms on each operation, and most would be the neurons'."""
    form = layer.neuron.kernel_form() if isinstance(layer, graph.Fire) else None
    if form and form[0].firing == SPIKE and isinstance(layer.norm, ThresholdTable | None):
        output = _spikes(layer, *inputs)
    elif form and not layer.remembers:
        output = _counts(layer, *inputs)
    else:
        return layer(*inputs)
    return output + (inputs[0] - inputs[0])  # NaN must reach the model's output


class _Exported(nn.Module):
    """Gives the outputs, and after them each layer's spikes for the check."""

    def __init__(self, network: graph.Network) -> None:
        super().__init__()
        self.network = network
        self.firing = [step.name for step in network.steps if fires(step.layer)]

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        values: dict[str, Any] = {}

        def visit(step: graph.Step, inputs: list[Any]) -> Any:
            return values.setdefault(step.name, _in_few_operations(step.layer, inputs))

        output = self.network.run([x], visit)
        return *tree_leaves(output), *(values[name] for name in self.firing)


class _ExportedStep(_Exported):
    """Takes a frame, its number and the state. The state is measured from rest, so that it starts as zeros."""

    def __init__(self, network: graph.Network, frames: Tensor) -> None:
        super().__init__(network)
        self.sums = time_sums(network, frames)
        memory = advance(network, self.sums, frames[:, :1], {}, 0)[1]
        self.names = list(memory)
        leaves, self.structure = tree_flatten(memory)
        self.zeros = [torch.zeros(x.shape) for x in leaves]
        neurons = {step.name: step.layer.neuron for step in network.steps if isinstance(step.layer, graph.Fire)}
        rest = {name: torch.zeros(1) for name in memory}
        rest |= {
            name: neurons[name].initial_state(tree_leaves(memory[name])[0][:1] * 0)
            for name in memory
            if name in neurons
        }
        self.rest = tree_leaves(rest)

    def forward(self, x: Tensor, step: Tensor, state: list[Tensor]) -> tuple[Tensor, ...]:  # type: ignore[override]
        memory = tree_unflatten([given + rest for given, rest in zip(state, self.rest, strict=True)], self.structure)
        values: dict[str, Any] = {}
        output, memory = advance(self.network, self.sums, x[:, None], memory, step, values)
        state = [(after - rest).float() for after, rest in zip(tree_leaves(memory), self.rest, strict=True)]
        return *tree_leaves(output), *state, *(values[name] for name in self.firing)


def _convert(module: nn.Module, arguments: tuple[Any, ...], free: Any, inputs: list[str], outputs: list[str]) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                module.eval(), arguments, dynamic_shapes=free, input_names=inputs, output_names=outputs, verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(f"The model has a step that ONNX cannot express ({cause}). Replace it.") from error
    return program.model_proto


def checked_file(model: nn.Module, example: Tensor, notes: dict[str, str], stream: bool) -> bytes:
    runtime = import_extra("onnxruntime", "onnx")
    import_extra("onnxscript", "onnx")
    network: Any = graph.rewrite(model, graph.fold)
    # The check uses another batch size than the export, to show that it is free.
    shown, checked = (example[torch.arange(count) % len(example)] for count in (2, 3))
    count = len(tree_leaves(network(shown)))
    outputs = ["output"] if count == 1 else [f"output_{index}" for index in range(count)]
    batch, feeds = {0: "batch"}, [{"input": checked.numpy()}]
    module, state = _Exported(network), dict[str, Any]()
    arguments: tuple[Any, ...] = (shown,)
    free: tuple[Any, ...] = (batch,)
    if stream:
        module = step = _ExportedStep(network, shown)
        state = {f"state_{i}": np.zeros((3, *x.shape[1:]), np.float32) for i, x in enumerate(step.zeros)}
        # A slice's strides would become variables of the graph, and ONNX has no strides.
        arguments = shown[:, 0].clone(memory_format=torch.contiguous_format), torch.tensor(0), step.zeros
        free = batch, None, [batch] * len(state)
        feeds = [{"frame": frame.numpy(), "step": np.array(t)} for t, frame in enumerate(checked.unbind(1))]
    kept = [*outputs, *(f"next_{name}" for name in state)]
    proto = _convert(module, arguments, free, [*feeds[0], *state], kept)

    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
    session, steps = runtime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"]), []
    for feed in feeds:
        results = session.run(None, feed | state)
        state = dict(zip(state, results[count : len(kept)], strict=True))
        steps.append(results[len(kept) :])
    spikes = [torch.from_numpy(np.concatenate(layer)) for layer in zip(*steps, strict=True)]
    require_same(
        model, checked, dict(zip(module.firing, spikes, strict=True)), list(map(torch.from_numpy, results[:count]))
    )

    del proto.graph.output[len(kept) :]
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    for key, value in notes.items():
        proto.metadata_props.add(key=key, value=value)
    return proto.SerializeToString()
