"""The names that SEW ResNet's authors give to our layers, with every "module" component dropped."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from deepspike.errors import InputError
from deepspike.models.classifier import Classifier
from deepspike.models.sew import ResidualBlock
from deepspike.nn import Unit

FIRST_WEIGHTS = "conv1.weight", "conv.0.0.0.weight"

# Where each of our modules lives in a checkpoint.
Places = Iterator[tuple[nn.Module | None, str]]


def recorded_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """T and the join, which weights cannot tell, from the options that a training run recorded."""
    arguments: dict[str, Any] = {}
    if isinstance(options.get("T"), int):
        arguments["time_steps"] = options["T"]
    if (join := str(options.get("connect_f")).lower()) in ("add", "and", "iand"):
        arguments["join"] = join
    return arguments


def has_join(model: Classifier) -> bool:
    return any(
        isinstance(layer, ResidualBlock) and layer.last.join not in (None, "current")
        for layer in model.modules()
    )


def _unit(unit: Any, pair: str, neuron: str) -> Places:
    yield from ((unit.synapse, f"{pair}.0"), (unit.norm, f"{pair}.1"), (unit.neuron, neuron))


def _resnet(model: Any) -> Places:
    stem = model.body.stem
    yield from ((stem.synapse, "conv1"), (stem.norm, "bn1"), (stem.neuron, "sn1"), (model.head, "fc"))
    for name, block in model.body.named_modules():
        if isinstance(block, ResidualBlock):
            prefix = name.replace("stage", "layer")
            for j, unit in enumerate([*block.branch, block.last], 1):
                yield from _unit(unit, f"{prefix}.conv{j}", f"{prefix}.sn{j}")
            if isinstance(block.shortcut, Unit):
                pair = "downsample" if block.shortcut.neuron is None else "downsample.0"
                yield from _unit(block.shortcut, f"{prefix}.{pair}", f"{prefix}.downsample.1")


def _seven_block_net(model: Any) -> Places:
    for i, item in enumerate(model.body):
        if isinstance(item, Unit):
            yield from _unit(item, f"conv.{i}.0", f"conv.{i}.1")
        elif isinstance(item, ResidualBlock):
            yield from _unit(item.branch[0], f"conv.{i}.conv.0.0", f"conv.{i}.conv.0.1")
            if item.last.join == "current":
                yield from _unit(item.last, f"conv.{i}.conv.1", f"conv.{i}.sn")
            else:
                yield from _unit(item.last, f"conv.{i}.conv.1.0", f"conv.{i}.conv.1.1")
    yield model.head, "out"


def _norms_by_order(places: list[tuple[nn.Module | None, str]], keys: list[str]) -> dict[str, str]:
    """The published DVS Gesture file is reported to name its norms otherwise, so those pair up in order."""
    expected = [place for module, place in places if hasattr(module, "running_var")]
    found = [key.removesuffix(".running_var") for key in keys if key.endswith(".running_var")]
    absent, unknown = [p for p in expected if p not in found], [p for p in found if p not in expected]
    return dict(zip(absent, unknown, strict=True)) if len(absent) == len(unknown) else {}


def authors_keys(model: Classifier, keys: list[str]) -> dict[str, str]:
    """For each key of `model`'s state dict, the one to read from a checkpoint that has `keys`."""
    name = model.origin[0] if model.origin else ""
    renamed: dict[str, str] = {}
    if "resnet" in name:
        places = list(_resnet(model))
    elif name.endswith("7b"):
        places = list(_seven_block_net(model))
        renamed = _norms_by_order(places, keys)
    else:
        raise InputError(f"{name} is our own layout, so no authors' checkpoint fits it. Use deepspike.load.")
    ours = {module: prefix for prefix, module in model.named_modules()}
    return {
        f"{ours[module]}.{leaf}": f"{renamed.get(place, place)}.{leaf}"
        for module, place in places
        if module is not None
        for leaf in module.state_dict()
    }
