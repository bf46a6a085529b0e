"""The form that every pass reads and writes."""

import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from deepspike.errors import InputError
from deepspike.graph.calls import function_of

# PyTorch has no type of error for operands that do not fit, so they are known by its words.
_MISFIT = re.compile(r"shape|size|dim|channel|type|same device|out of (range|bounds)", re.IGNORECASE)


class Step(NamedTuple):
    """`layer` applied to the values that `inputs` name. Its own value is called `name`."""

    name: str
    layer: Any
    inputs: tuple[str, ...]


def sizes_in(steps: Iterable[Step]) -> set[str]:
    """The names of the values that are sizes of tensors, or worked out from sizes alone."""
    sizes: set[str] = set()
    for name, layer, inputs in steps:
        function = function_of(layer)
        if function in ("size", "dim") or (function and inputs and sizes.issuperset(inputs)):
            sizes.add(name)
    return sizes


def _does_not_fit(error: Exception, step: Step) -> bool:
    """Whether the step's own layer refused the shape or type of its arguments, as against any other failure."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    is_plain = type(error) in (RuntimeError, IndexError) and not re.search("memory|alloc", str(error), re.IGNORECASE)
    return is_plain and bool(_MISFIT.search(str(error))) and any(caller is step.layer for caller in callers)


class Network(nn.Module):
    """Steps in order. The last one's value is the output, and steps that it does not need are dropped."""

    def __init__(self, inputs: Sequence[str], steps: Iterable[Step]) -> None:
        super().__init__()
        kept: list[Step] = []
        self._last_reads: list[set[str]] = []
        needed: set[str] = set()
        for step in reversed(list(steps)):
            if not kept or step.name in needed:
                kept.insert(0, step)
                self._last_reads.insert(0, set(step.inputs) - needed)
                needed.update(step.inputs)
        self.inputs, self.steps = tuple(inputs), kept
        self.layers = nn.ModuleList(step.layer for step in kept)

    def readers(self) -> Counter[str]:
        """How many times each value is read."""
        return Counter(name for step in self.steps for name in step.inputs)

    def run(self, inputs: Sequence[Any], visit: Callable[[Step, list[Any]], Any]) -> Any:
        """Evaluate each step as `visit(step, its arguments)`, and forget each value after its last reader."""
        if len(inputs) != len(self.inputs):
            raise InputError(f"This network takes {len(self.inputs)} input(s), not {len(inputs)}.")
        values = dict(zip(self.inputs, inputs, strict=True))
        for step, finished in zip(self.steps, self._last_reads, strict=True):
            try:
                values[step.name] = visit(step, [values[name] for name in step.inputs])
            except (RuntimeError, IndexError) as error:
                if not _does_not_fit(error, step):
                    error.add_note(f"This happened at the network's step {step.name}.")
                    raise
                given = ", ".join(f"{x.dtype} {list(x.shape)}" for x in inputs if isinstance(x, Tensor))
                raise InputError(f"The network cannot take this input ({given}): at {step.name}, {error}") from error
            for name in finished:
                del values[name]
        return values[self.steps[-1].name]

    def forward(self, *inputs: Any) -> Any:
        return self.run(inputs, lambda step, arguments: step.layer(*arguments))

    def __repr__(self) -> str:
        lines = (f"  {step.name} = {step.layer!r} of {', '.join(step.inputs)}\n" for step in self.steps)
        return f"Network(\n{''.join(lines)})"
