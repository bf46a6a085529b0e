"""SEW ResNet and its baselines (Fang et al., Deep Residual Learning in Spiking Neural Networks, 2021)."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from deepspike.errors import InputError, require_known
from deepspike.models.classifier import Classifier
from deepspike.nn import LIF, Block, Conv2d, MaxPool2d, Unit
from deepspike.nn.neurons import NeuronChoice, make_neuron
from deepspike.nn.norm_choice import NormChoice, make_norm, steady_current


class ResidualBlock(Block):
    """A branch of units, the last of which joins the shortcut. A plain block has no shortcut."""

    def __init__(self, units: Sequence[Unit], shortcut: nn.Module | None) -> None:
        super().__init__()
        self.branch = nn.Sequential(*units[:-1])
        self.last = units[-1]
        self.shortcut = shortcut

    def compute(self, x: Tensor) -> Tensor:
        return self.last(self.branch(x), None if self.shortcut is None else self.shortcut(x))


@dataclass
class _Parts:
    """Makes the units and blocks of one network.

    With F the branch, p the shortcut and SN a neuron, a block is
        sew      join(SN(F(x)), p)      a projection p ends in a neuron
        spiking  SN(F(x) + p)           a projection p does not
        plain    SN(F(x))
    """

    kind: str
    join: str
    neuron: NeuronChoice
    norm: NormChoice
    time_steps: int
    zero_init: bool

    def __post_init__(self) -> None:
        require_known(self.kind, ("sew", "spiking", "plain"), "block")
        require_known(self.join, ("add", "and", "iand"), "join")
        if self.kind != "sew" and self.join != "add":
            raise InputError(f"Only SEW blocks have a join: drop join={self.join!r}, or use a SEW model.")
        if self.kind == "plain" and self.zero_init:
            raise InputError("zero_init would silence a network without shortcuts: drop it.")

    def unit(self, before: int, after: int, kernel: int, stride: int = 1, join: str | None = None) -> Unit:
        return self.around(Conv2d(before, after, kernel, stride), after, join)

    def around(self, synapse: nn.Module, width: int, join: str | None = None, fires: bool = True) -> Unit:
        neuron = make_neuron(self.neuron) if fires else None
        norm = make_norm(self.norm, width, self.time_steps, None if join == "current" else neuron)
        return Unit(synapse, norm, neuron, join)

    def block(self, before: int, width: int, stride: int = 1, bottleneck: bool = False) -> ResidualBlock:
        join = {"sew": self.join, "spiking": "current", "plain": None}[self.kind]
        after = 4 * width if bottleneck else width
        if bottleneck:
            units = [self.unit(before, width, 1), self.unit(width, width, 3, stride)]
        else:
            units = [self.unit(before, width, 3, stride)]
        last = self.unit(width, after, 1 if bottleneck else 3, join=join)
        if self.zero_init:
            self._start_as_identity(last)
        shortcut: nn.Module | None = None if join is None else nn.Identity()
        if join is not None and (stride != 1 or before != after):
            shortcut = self.around(Conv2d(before, after, 1, stride), after, fires=self.kind == "sew")
        return ResidualBlock([*units, last], shortcut)

    def _start_as_identity(self, last: Unit) -> None:
        nn.init.zeros_(last.norm.get_parameter("weight"))
        if self.join == "and":
            if last.norm.bias is None:
                raise InputError("zero_init with join='and' needs a norm with a shift. Choose another norm.")
            # A leaky neuron gets a margin for the rounding of 1/τ.
            margin = 1.001 if isinstance(last.neuron, LIF) else 1
            nn.init.constant_(last.norm.get_parameter("bias"), steady_current(last.neuron) * margin)


def resnet(
    depths: Sequence[int],
    bottleneck: bool,
    block: str,
    *,
    num_classes: int = 1000,
    in_channels: int = 3,
    time_steps: int = 4,
    join: str = "add",
    neuron: NeuronChoice = "if",
    norm: NormChoice = "bn",
    zero_init: bool = False,
    stem: str = "imagenet",
) -> Classifier:
    """The ImageNet layout. `stem="cifar"` keeps the resolution of small images: 3×3, with no stride or pool."""
    require_known(stem, ("imagenet", "cifar"), "stem")
    parts = _Parts(block, join, neuron, norm, time_steps, zero_init)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    if stem == "imagenet":
        layers.update(stem=parts.unit(in_channels, 64, 7, 2), pool=MaxPool2d(3, 2, 1))
    else:
        layers.update(stem=parts.unit(in_channels, 64, 3))
    before = 64
    for stage, depth in enumerate(depths):
        width, blocks = 64 << stage, []
        for index in range(depth):
            blocks.append(parts.block(before, width, 2 if stage and not index else 1, bottleneck))
            before = 4 * width if bottleneck else width
        layers[f"stage{stage + 1}"] = nn.Sequential(*blocks)
    model = Classifier(nn.Sequential(layers), before, num_classes, in_channels, time_steps)
    for layer in model.modules():
        if isinstance(layer, Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return model


def seven_block_net(
    widths: Sequence[int],
    *,
    num_classes: int,
    in_channels: int = 2,
    time_steps: int = 16,
    block: str = "sew",
    join: str = "add",
    neuron: NeuronChoice = "plif",
    norm: NormChoice = "bn",
    zero_init: bool = False,
) -> Classifier:
    """The event-camera layout: a pool after every block, and a 1×1 unit wherever the width changes."""
    parts = _Parts(block, join, neuron, norm, time_steps, zero_init)
    layers: list[nn.Module] = []
    before = in_channels
    for width in widths:
        if width != before or not layers:
            layers.append(parts.unit(before, width, 1))
        # ceil_mode changes nothing at 128², and lets smaller sensors through all seven pools.
        layers += [parts.block(width, width), MaxPool2d(2, ceil_mode=True)]
        before = width
    return Classifier(nn.Sequential(*layers), before, num_classes, in_channels, time_steps)


def small_net(
    stem_width: int,
    stages: Sequence[tuple[int, int]],
    *,
    num_classes: int = 10,
    in_channels: int = 3,
    time_steps: int = 4,
    block: str = "sew",
    join: str = "add",
    neuron: NeuronChoice = "if",
    norm: NormChoice = "bn",
    zero_init: bool = False,
) -> Classifier:
    """Our layout for 32² images. Each stage of (width, blocks) opens with a unit that pools its currents."""
    parts = _Parts(block, join, neuron, norm, time_steps, zero_init)
    layers: list[nn.Module] = [parts.unit(in_channels, stem_width, 3)]
    before = stem_width
    for width, depth in stages:
        synapse = nn.Sequential(Conv2d(before, width, 3), MaxPool2d(2, ceil_mode=True))
        layers.append(parts.around(synapse, width))
        layers += [parts.block(width, width) for _ in range(depth)]
        before = width
    return Classifier(nn.Sequential(*layers), before, num_classes, in_channels, time_steps)


_DEPTHS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
_small = partial(small_net, 32, [(64, 1), (128, 0), (256, 1)])

MODELS: dict[str, Callable[..., Classifier]] = {
    "sew_tiny": partial(small_net, 16, [(32, 1), (64, 1)]),
    "sew_small": _small,
    "sew_small_sfa": partial(_small, neuron="sfa", time_steps=1),
    **{
        f"{block}_resnet{depth}": partial(resnet, depths, depth >= 50, block)
        for block in ("sew", "spiking", "plain")
        for depth, depths in _DEPTHS.items()
    },
    "sew_7b": partial(seven_block_net, [32] * 7, num_classes=11),
    "sew_wide_7b": partial(seven_block_net, [64] * 4 + [128] * 3, num_classes=10),
}
