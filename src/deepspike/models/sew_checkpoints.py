"""The names that SEW ResNet's authors give to our layers, with every "module" component dropped."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from deepspike.errors import InputError
from deepspike.models.checkpoint import Checkpoint, keys_of_places
from deepspike.models.classifier import Classifier
from deepspike.models.sew import ResidualBlock
from deepspike.nn import Unit

# Where each of our modules lives in a checkpoint.
Places = Iterator[tuple[nn.Module | None, str]]


def _recorded_join(checkpoint: Checkpoint) -> str | None:
    join = str(checkpoint.options.get("connect_f")).lower()
    return join if join in ("add", "and", "iand") else None


def implied_arguments(checkpoint: Checkpoint, given: dict[str, Any]) -> dict[str, Any]:
    """Sizes from the shapes. T and the join, which weights cannot tell, from the options that the run recorded."""
    arguments = {"time_steps": checkpoint.options.get("T"), "join": _recorded_join(checkpoint)}
    for key, value in checkpoint.weights.items():
        if key in ("fc.weight", "out.weight") and value.ndim == 2:
            arguments["num_classes"] = len(value)
        elif key in ("conv1.weight", "conv.0.0.0.weight") and value.ndim == 4:
            arguments["in_channels"] = value.shape[1]
    return {key: value for key, value in arguments.items() if value is not None}


def preprocessing(checkpoint: Checkpoint) -> dict[str, Any]:
    """How the authors' evaluation differs from the usual one for ImageNet: not at all."""
    return {}


def usable_weights(model: Classifier, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The file's weights, once its join is known not to contradict the model's."""
    joins = {layer.last.join for layer in model.modules() if isinstance(layer, ResidualBlock)} - {None, "current"}
    join = _recorded_join(checkpoint)
    if join and joins - {join}:
        raise InputError(f"{checkpoint.source} was trained with join={join!r}. Build the model with that join.")
    return checkpoint.weights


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


def authors_keys(model: Classifier, checkpoint: Checkpoint) -> dict[str, str]:
    if hasattr(model.body, "stem"):
        return keys_of_places(model, _resnet(model))
    places = list(_seven_block_net(model))
    renamed = _norms_by_order(places, list(checkpoint.weights))
    return keys_of_places(model, [(module, renamed.get(place, place)) for module, place in places])
