"""Running a network as a chip would: past the first layer, every synapse receives only 0 or 1."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from deepspike import graph
from deepspike.errors import InputError, require_known, some_of
from deepspike.graph import Coincidences, Conv, Fire, Kind, Network, Step, Synapse
from deepspike.graph.products import run_counting_products
from deepspike.kernels.reference import widen
from deepspike.nn import SFA, AttentionProduct
from deepspike.runtime.asynchronous import deliver
from deepspike.runtime.runs import Run, Traffic


def _whole_spikes(name: str, x: Tensor, kind: Kind) -> Tensor:
    """The counts in `x`, once they are seen to be nothing else."""
    units = x if kind.unit == 1 else x / kind.unit
    counts = units.round()
    error = (units - counts).abs_().amax()
    if not error.isfinite():
        raise InputError(f"The input of {name} is not finite. Check the samples and the weights for NaN.")
    slack = 0 if kind.unit == 1 else 8 * torch.finfo(x.dtype).eps * kind.most
    if counts.amin() < 0 or counts.amax() > kind.most or error > slack:
        raise InputError(f"{name} receives values that are not spikes. Put a neuron before it, and use float32.")
    return counts


def _front_loaded(counts: Tensor) -> Iterable[Tensor]:
    """The sub-steps of zeros and ones that add up to `counts`, until the last in which anything fires."""
    last = int(counts.amax())
    return [counts] if last <= 1 else (torch.ge(counts, n + 1, out=torch.empty_like(counts)) for n in range(last))


def _over_channels(spikes: Tensor) -> Tensor:
    """Maps [..., C, H, W] or features [..., C] summed to one channel, in float64."""
    return widen(spikes).sum(-3 if spikes.ndim > 3 else -1, keepdim=True).double()


def _total(x: Tensor) -> int:
    return int(x.sum(dtype=torch.float64))


def _note(traffic: Traffic, sent: Tensor) -> None:
    """Count spikes that arrive together, summed over channels. Step and sample lead, as two axes or one."""
    rows = sent.reshape(sent.shape[: 1 + sent.ndim % 2].numel(), -1).sum(1)
    traffic.events += _total(rows)
    traffic.peak = max(traffic.peak, int(rows.max()))


def _additions(layer: Synapse, sent: Tensor, gate: Tensor | None) -> int:
    """How many weights those spikes select: for a convolution, by sliding a window of ones over them."""
    if not isinstance(layer, Conv):
        return _total(sent) * len(layer.weight)
    in_windows = layer.window_sums(sent)
    return _total(in_windows if gate is None else in_windows * gate) * layer.weight.shape[-4] // layer.groups


def _needs_clock(layer: Any) -> str | None:
    if isinstance(layer, Fire) and type(layer.neuron) is not SFA:
        return f"{type(layer.neuron).__name__} neurons compare their potential at every step"
    if isinstance(layer, Fire) and layer.neuron.carry not in (0, 1):
        return "its potential decays from frame to frame"
    return "its weights change from step to step" if getattr(layer, "per_step", False) else None


class _Simulator(graph.Interpreter):
    def __init__(self, network: Network, owner: "Simulated") -> None:
        super().__init__(graph.fold(network))
        self.clocked, self.keeps_trains, self.current_run = owner.mode == "sync", owner.trains, lambda: owner.run
        reasons = {step.name: why for step in self.network.steps if (why := _needs_clock(step.layer))}
        if reasons and not self.clocked:
            why = next(iter(reasons.values()))
            raise InputError(f"This network needs a clock, at {some_of(reasons, 2)}: {why}. Use the sync mode.")

    def _synapse(self, layer: Synapse, counts: Tensor, unit: float, traffic: Traffic) -> Tensor:
        sums: Any = None
        gate = layer.gate(counts) if isinstance(layer, Conv) and layer.gated else None
        if self.clocked:
            for train in _front_loaded(counts):
                currents, sent = layer.currents(train, None), _over_channels(train)
                sums = currents if sums is None else sums + currents
                _note(traffic, sent)
                traffic.additions += _additions(layer, sent, gate)
        else:
            sums, additions = deliver(layer, counts, gate)
            _note(traffic, _over_channels(counts))
            traffic.additions += additions
        # The bias is added once, and not at each sub-step.
        bias: Tensor = layer.bias
        if isinstance(layer, Conv):
            bias = (bias[: len(sums), None] if layer.per_step else bias)[..., None, None]
        sums = (sums if unit == 1 else sums * unit) + bias
        return sums if gate is None else sums * gate

    def _attention(self, layer: AttentionProduct, counts: list[Tensor], traffic: Traffic) -> Tensor:
        """M = Σ Σ K[a]ᵀ·V[b] adds 1 for each pair of spikes on a token; then each spike of Q adds a row of M."""
        query, key, value = (x.flatten(3).unflatten(2, (layer.heads, -1)) for x in counts)  # [T, B, heads, d, tokens]
        memory: Any = 0
        for keys in _front_loaded(key):
            for values in _front_loaded(value):
                pairs = values @ keys.mT
                memory += pairs
                traffic.additions += _total(pairs)
        out: Any = 0
        for queries in _front_loaded(query):
            out += memory @ queries
            traffic.additions += _total(queries) * value.shape[3]
        return out.reshape(counts[2].shape)

    def visit(self, step: Step, arguments: list[Any], kinds: list[Kind]) -> Any:
        name, layer, run = step.name, step.layer, self.current_run()
        multiplies = isinstance(layer, Synapse | AttentionProduct | Coincidences)
        if not multiplies or not all(kind.unit for kind in kinds):
            output, products = run_counting_products(layer, arguments)
            if (multiplies or products) and name not in run.real_valued:
                run.real_valued.append(name)
            return output
        traffic = run.layers.setdefault(name, Traffic())
        counts = [_whole_spikes(name, x, kind) for x, kind in zip(arguments, kinds, strict=True)]
        if isinstance(layer, Synapse):
            return self._synapse(layer, counts[0], kinds[0].unit, traffic)
        for x in counts:
            for spikes in _front_loaded(x) if self.clocked else [x]:
                _note(traffic, _over_channels(spikes))
        unit = kinds[0].unit * kinds[1].unit
        if isinstance(layer, AttentionProduct):
            return self._attention(layer, counts, traffic) * (layer.scale * unit * kinds[2].unit)
        pairs: Any = sum(layer(a, b) for a in _front_loaded(counts[0]) for b in _front_loaded(counts[1]))
        traffic.additions += _total(pairs)
        return pairs * unit

    def produced(self, step: Step, output: Any, kind: Kind) -> None:
        if self.keeps_trains and isinstance(step.layer, Fire) and kind.unit:
            sub_steps = [kind.counts(output) > sub_step for sub_step in range(kind.most)]
            self.current_run().trains[step.name] = torch.stack(sub_steps, 1).flatten(0, 1)


class Simulated(nn.Module):
    """A model on the simulator. `run` holds the details of the latest call."""

    def __init__(self, model: nn.Module, mode: str = "sync", trains: bool = False) -> None:
        super().__init__()
        require_known(mode, ("sync", "async"), "mode")
        self.mode, self.trains, self.run, self.pipelined = mode, trains, Run(), hasattr(model, "in_codes")
        if self.pipelined and mode == "async":
            raise InputError("A converted network needs a clock: a spike's step gives its worth. Use the sync mode.")
        self.model: Any = model if self.pipelined else graph.rewrite(model, lambda network: _Simulator(network, self))
        graph.copy_labels(model, self)

    @torch.no_grad()
    def forward(self, *inputs: Any) -> Any:
        if self.pipelined:
            from deepspike.runtime.pipeline import run_pipeline

            self.run = run_pipeline(self.model, inputs[0], trains=self.trains)
        else:
            self.run = Run()
            self.run.output = self.model(*inputs)
        return self.run.output


def simulate(model: nn.Module, x: Any, mode: str = "sync", *, trains: bool = False) -> Run:
    """Run `model` on `x` with binary spikes only, and count them. With `trains`, keep the spikes too.

    "sync" has a clock of T × D sub-steps. "async" has none: each spike is an event that looks up its weights.
    """
    simulated = Simulated(model, mode, trains)
    simulated(x)
    return simulated.run
