"""The layers of the fast engine. Each stands for a few steps of a folded network, and passes spikes as bytes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepspike.graph import Conv, Fire, Layer, MaxPool, Network, Scale, Step
from deepspike.graph.layers import is_repeated, resume
from deepspike.kernels.cpu import engine
from deepspike.kernels.dynamics import Dynamics
from deepspike.nn import AttentionProduct

_DTYPES = torch.float32, torch.uint8


def as_floats(x: Any) -> Any:
    if not isinstance(x, Tensor) or x.dtype != torch.uint8:
        return x
    return x[:1].float().expand_as(x) if is_repeated(x) else x.float()


def _as_rows(x: Tensor, dtype: Any = None) -> np.ndarray:
    """[T, B, C, H, W], [B, C, H, W] or [T, B, C] as contiguous [1 or T, B, H, W, C]."""
    y = x.numpy(force=True)
    y = y[None] if y.ndim == 4 else y if y.strides[0] else y[:1]
    return np.ascontiguousarray(y[:, :, None, None] if y.ndim == 3 else y.transpose(0, 1, 3, 4, 2), dtype)


def _from_rows(rows: np.ndarray, rank: int) -> Tensor:
    maps = rows.transpose(0, 1, 4, 2, 3)
    return torch.from_numpy(maps[..., 0, 0] if rank == 3 else maps if rank == 5 else maps[0])


class Pool(Layer):
    """A max-pool of what a stage gives, in bytes or floats."""

    def __init__(self, pool: MaxPool) -> None:
        super().__init__()
        self.pool, self.window, self.sizes = pool, np.array(pool.window).ravel(), dict[Any, torch.Size]()

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 4 or not x.numel() or x.dtype not in _DTYPES:
            return self.pool(as_floats(x)).to(x.dtype)
        rows = _as_rows(x)
        if (size := rows.shape[2:4]) not in self.sizes:
            self.sizes[size] = self.pool(torch.empty(0, 1, *size)).shape[-2:]
        out = engine.max_pool(rows.reshape(-1, *rows.shape[2:]), self.window, self.sizes[size])
        pooled = _from_rows(out.reshape(*rows.shape[:2], *out.shape[1:]), x.ndim)
        return pooled if len(pooled) == len(x) else pooled.expand(len(x), -1, -1, -1, -1)


class Parts(NamedTuple):
    """The layers that a stage fuses, in the order in which they act. Any may be missing."""

    synapse: Conv | AttentionProduct | None
    steps_of_weights: Tensor | None
    """[K]. With these, the weights are whole multiples of them, and the sums are made in integers."""
    pool: MaxPool | None
    """Of squares that neither overlap nor leave gaps."""
    scale: Scale | None
    adds: bool
    """Whether a shortcut is added to the current."""
    gain: Tensor | None
    """[K], a factor on that shortcut."""
    neurons: Any
    dynamics: Dynamics


class Stage(Layer):
    """A synapse or an attention product, a pool, a norm, a sum with a shortcut, neurons and a join, in one kernel.

    Its inputs are the source (or Q, K and V), then what is added to the current, then what the spikes join.
    It gives the spikes, the currents, or with `gives_both` the pair (currents, spikes). `plain` does the same
    step by step, and takes any shapes that the kernel does not.
    """

    def __init__(self, plain: Network, parts: Parts, gives_both: bool) -> None:
        super().__init__()
        self.plain, self.parts, self.gives_both = plain, parts, gives_both
        self.remembers = isinstance(parts.neurons, Fire) and parts.neurons.remembers
        self.per_step = parts.scale is not None and parts.scale.per_step
        self.normed = getattr(parts.neurons, "norm", None) is not None
        self.heads = parts.synapse.heads if isinstance(parts.synapse, AttentionProduct) else 0
        self.weights: Any = None
        self.latest_tables: list[Any] = [None]
        self.scale_and_bias = torch.tensor([[getattr(parts.synapse, "scale", 1.0)]]), torch.zeros(1, 1)
        if isinstance(conv := parts.synapse, Conv):
            weight, units = conv.weight.data, torch.ones_like(conv.bias)
            if parts.steps_of_weights is not None:
                weight, units = (
                    (weight / parts.steps_of_weights.view(-1, 1, 1, 1)).round().char(),
                    parts.steps_of_weights,
                )
            self.weights = engine.Weights.of(weight, conv.stride, conv.padding, conv.groups > 1)
            if parts.pool is not None:
                self.weights = self.weights._replace(pool=parts.pool.kernel[0], overhang=parts.pool.ceil_mode)
            self.channels, self.scale_and_bias = weight.shape[1] * conv.groups, (units[None], conv.bias[None])

    def _tables(self, weights: engine.Weights, first: int, steps: int) -> tuple[Any, Any]:
        key = weights.table.outputs, (first, steps) if self.per_step or self.normed else None
        latest, parts = self.latest_tables[0], self.parts
        if latest is None or latest[0] != key:
            scale, shift = self.scale_and_bias
            if parts.scale is not None:
                factor, offset = parts.scale.tables(first, steps)
                scale, shift = scale * factor, shift * factor + offset
            table = weights.by_output(scale, shift, torch.ones(1, 1) if parts.gain is None else parts.gain[None])
            thresholds = weights.by_output(*parts.neurons.thresholds(first, steps)) if self.normed else None
            latest = self.latest_tables[0] = key, (table, thresholds)
        return latest[1]

    def _fits(self, x: Tensor, others: list[Any]) -> bool:
        """Whether the kernel takes these inputs."""
        timed, shape = isinstance(self.parts.neurons, Fire), tuple(x.shape)
        if x.dtype not in _DTYPES or not x.numel():
            return False
        if self.heads:
            key, value = (other.shape for other in others)
            same = len(shape) == 5 and shape == key and shape[:2] + shape[3:] == value[:2] + value[3:]
            return same and not (shape[2] % self.heads or value[2] % self.heads)
        if self.weights is not None:
            if not (len(shape) == 5 or (len(shape) == 4 and not timed)) or shape[-3] != self.channels:
                return False
            shape = *shape[:-3], self.weights.table.outputs, *self.weights.size_after(shape[-2:])
        elif len(shape) not in ((3, 5) if timed else (4,)):
            return False
        return min(shape) > 0 and all(isinstance(y, Tensor) and y.shape == shape and y.dtype in _DTYPES for y in others)

    def _step_by_step(self, inputs: tuple[Tensor, ...], state: Any, first: int) -> tuple[Any, Any]:
        states = []

        def visit(step: Step, arguments: list[Any]) -> Any:
            if state is False and isinstance(step.layer, Fire):
                return step.layer(*arguments)
            output, after = resume(step.layer, arguments, state, first)
            states.extend([] if after is None else [after])
            return output

        out = self.plain.run([as_floats(x) for x in inputs], visit)
        if self.parts.neurons is not None:
            out = (out[0], out[1].to(torch.uint8)) if self.gives_both else out.to(torch.uint8)
        return out, states[0] if states else None

    def resume(self, *inputs: Tensor, state: Any, first: int) -> tuple[Any, Any]:
        """`state` is as for `engine.respond`."""
        x, *others = inputs
        if not self._fits(x, others):
            return self._step_by_step(inputs, state, first)
        rows, steps, weights, parts = _as_rows(x), 1 if x.ndim == 4 else x.shape[0], self.weights, self.parts
        if self.heads:
            rows, key, value = (_as_rows(y, np.uint8) for y in inputs)
            rows, key, value = (y if len(y) == steps else y.repeat(steps, 0) for y in (rows, key, value))
            weights, others = engine.Weights.attending(key, value, self.heads), []
        weights = weights or engine.Weights.none(rows.shape[-1])
        added = _as_rows(others[0]) if parts.adds else None
        joined = _as_rows(others[-1], np.uint8) if len(others) > parts.adds else None
        response = engine.Response(parts.dynamics, *self._tables(weights, first, steps), added, joined)
        fires = parts.neurons is not None
        state = state.numpy() if isinstance(state, Tensor) else state
        currents, spikes, state = engine.respond(rows, weights, response, steps, self.gives_both or not fires, state)
        out = _from_rows(spikes if fires else currents, x.ndim)
        state = None if state is None else torch.from_numpy(state)
        return (_from_rows(currents, x.ndim), out) if self.gives_both else out, state

    def forward(self, *inputs: Tensor, first: int = 0) -> Any:
        return self.resume(*inputs, state=False, first=first)[0]

    def __repr__(self) -> str:
        return f"Stage({', '.join(repr(step.layer) for step in self.plain.steps)})"
