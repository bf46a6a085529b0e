"""RTFormer's five-branch convolution, and the exact rewriting of a trained network into its lean form."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from deepspike.errors import InputError
from deepspike.kernels import backend
from deepspike.kernels.branches import branch_moments
from deepspike.kernels.fused import Moments
from deepspike.nn.norms import Affine, BatchNorm, Norm, require_rows
from deepspike.nn.synapses import Conv2d, add_bias
from deepspike.nn.unit import Unit, is_watched

Model = TypeVar("Model", bound=nn.Module)


def _trained_tables(norm: Norm, steps: int) -> tuple[Tensor, Tensor]:
    """The scale and shift of a norm in evaluation mode, which reads only the shape of its input."""
    unused: Any = None
    return norm.scale_and_shift(norm.weight.new_empty((steps, 0, norm.channels)), unused)


class RepConv(nn.Module):
    """The sum of five normalised depthwise branches: the identity, a 1×1, and three 3×3.

    With batch norms, the kernels merge the branches on every call, in training too.
    """

    def __init__(self, channels: int, make_norm: Callable[[int], Norm] = BatchNorm) -> None:
        super().__init__()
        self.branches: Any = nn.ModuleList([Unit(nn.Identity(), make_norm(channels))])
        for side in 1, 3, 3, 3:
            synapse = Conv2d(channels, channels, side, groups=channels)
            self.branches.append(Unit(synapse, make_norm(channels), join="current"))

    def _kernels(self) -> Tensor:
        """Every branch as a 3×3 kernel: [5, C, 3, 3]."""
        point, *squares = (branch.synapse.weight[:, 0] for branch in self.branches[1:])
        return torch.stack(
            [functional.pad(torch.ones_like(point), (1,) * 4), functional.pad(point, (1,) * 4), *squares]
        )

    def _merge(self, tables: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """The kernels [1 or T, C, 1, 3, 3] and biases [1 or T, C] that equal the branches under these tables."""
        scales, shifts = (torch.stack(column) for column in zip(*tables, strict=True))
        return (scales[..., None, None] * self._kernels()[:, None]).sum(0)[:, :, None], shifts.sum(0)

    def _merges(self, x: Tensor) -> bool:
        shared = all(type(branch.norm) is BatchNorm for branch in self.branches)
        watched = any(is_watched(part) for part in self.branches.modules())
        return shared and not watched and backend.serves(x) and not torch.compiler.is_compiling()

    def forward(self, x: Tensor) -> Tensor:
        if not self._merges(x):
            total = self.branches[0](x)
            for branch in self.branches[1:]:
                total = branch(x, total)
            return total
        measured: list[Tensor] = []

        def moments_of(index: int) -> Moments:
            def moments(_: int) -> tuple[Tensor, Tensor]:
                measured[:] = measured or branch_moments(x, self._kernels())
                return measured[0][index, None], measured[1][index, None]

            return moments

        tables = [branch.norm.scale_and_shift(x, moments_of(index)) for index, branch in enumerate(self.branches)]
        kernel, bias = self._merge(tables)
        return add_bias(self.branches[-1].synapse.without_bias(x, kernel[0]), bias[0])

    def merged(self) -> nn.Module:
        """One convolution that equals this layer in evaluation; with norms that vary by step, one for each."""
        norms = [branch.norm for branch in self.branches]
        kernels, biases = self._merge([_trained_tables(norm, norm.time_steps or 1) for norm in norms])
        channels, layers = biases.shape[1], []
        for kernel, bias in zip(kernels, biases, strict=True):
            layers.append(Conv2d(channels, channels, 3, groups=channels, bias=True).to(kernel))
            layers[-1].load_state_dict({"weight": kernel, "bias": bias})
        return layers[0] if norms[0].time_steps is None else PerStep(layers)


class PerStep(nn.ModuleList):
    """Step t goes through layer t."""

    def forward(self, x: Tensor) -> Tensor:
        require_rows(self, len(self), len(x))
        return torch.cat([layer(step).movedim(2, -1) for layer, step in zip(self, x.split(1), strict=False)]).movedim(
            -1, 2
        )


class ThresholdTable(Affine):
    """What is left of a norm on the potential: fire where sign·H ≥ threshold, both [1 or T, C]."""

    on_potential = True
    sign: Tensor
    threshold: Tensor

    def __init__(self, norm: Norm, neuron_threshold: float) -> None:
        super().__init__()
        self.time_steps, self.neuron_threshold = norm.time_steps, neuron_threshold
        scale, shift = _trained_tables(norm, norm.time_steps or 1)
        # A negative γ reverses the comparison. With γ = 0 the shift alone decides, as 0 ≥ θ − shift.
        self.register_buffer("sign", scale.sign())
        self.register_buffer("threshold", (neuron_threshold - shift) / scale.abs().where(scale != 0, 1))

    def scale_and_shift(self, x: Tensor, moments: Moments, track: bool = True) -> tuple[Tensor, Tensor]:
        require_rows(self, self.time_steps, len(x))
        return self.sign[: len(x)], self.neuron_threshold - self.threshold[: len(x)]


@torch.no_grad()
def reparameterise(model: Model) -> Model:
    """A copy for inference, equal to `model.eval()`: each `RepConv` merged, each norm on a potential a table.

    A norm on a current stays a scale and a bias. Moved into the threshold it would be wrong, because earlier
    steps' scales live on in the potential.
    """
    if isinstance(model, RepConv):
        raise InputError("reparameterise takes a network. For one RepConv, call eval() and then merged().")
    model = copy.deepcopy(model).eval()
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, RepConv):
                setattr(parent, name, child.merged())
        if isinstance(parent, Unit) and isinstance(parent.norm, Norm) and parent.norm.on_potential:
            neuron: Any = parent.neuron
            parent.norm = ThresholdTable(parent.norm, neuron.threshold)
    return model.eval()
