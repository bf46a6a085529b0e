"""The names that E-SpikeFormer's authors give to our layers, and what their files settle."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deepspike.errors import InputError
from deepspike.models.checkpoint import Checkpoint, keys_of_places
from deepspike.models.classifier import Classifier
from deepspike.nn import Unit

_ENTRIES = "downsample1_1", "downsample1_2", "downsample2", "downsample3", "downsample4"
_EXTRA = ".rep_conv."


def _levels_in_name(checkpoint: Checkpoint) -> int | None:
    """D is stored nowhere, but the published files have it in their names, as in 171M-1x8_86_2.pth."""
    found = set(re.findall(r"(?<![0-9])1[x×]([0-9]{1,2})(?![0-9])", Path(checkpoint.source).name.lower()))
    return int(found.pop()) if len(found) == 1 else None


def _extra_branch(checkpoint: Checkpoint) -> str:
    """Of the 83M model's extra branch: "absent", "trained", "dead" if it cannot have run, or else "unknown"."""
    weights, first = checkpoint.weights, f"block3.0{_EXTRA}conv1"
    if f"{first}.0.weight" not in weights:
        return "absent"
    if len(weights.get(f"{first}.1.weight", ())) != len(weights[f"{first}.0.weight"]):
        return "dead"
    if weights.get(f"{first}.1.num_batches_tracked", 0):
        return "trained"
    return "dead" if weights.get("downsample1_1.encode_bn.num_batches_tracked", 0) else "unknown"


def implied_arguments(checkpoint: Checkpoint, given: dict[str, Any]) -> dict[str, Any]:
    weights = checkpoint.weights
    entries = [weights[key] for entry in _ENTRIES if (key := f"{entry}.encode_conv.weight") in weights]
    if len(entries) < 4 or "head.weight" not in weights or any(entry.ndim != 4 for entry in entries):
        raise InputError(f"{checkpoint.source} is not an E-SpikeFormer classifier. Check --model.")
    levels = given.get("levels", _levels_in_name(checkpoint))
    if levels is None:
        raise InputError(
            f"{checkpoint.source} does not record D, and a wrong one gives wrong answers. "
            "Add --levels 4 for a 1×4 model, or --levels 8 for a 1×8 model."
        )
    return {
        "levels": levels,
        "widths": [len(entry) for entry in entries[1:]],
        "in_channels": entries[0].shape[1],
        "num_classes": len(weights["head.weight"]),
        "distillation_head": "head_kd.weight" in weights,
        "extra_branch": _extra_branch(checkpoint) in ("trained", "unknown"),
        "layer_scale": "block3.0.layer_scale3" in weights,
    }


def preprocessing(checkpoint: Checkpoint) -> dict[str, Any]:
    """How the authors' evaluation differs from the usual one for ImageNet."""
    if checkpoint.options.get("input_size") == 384:
        return {"size": 384, "crop_fraction": 1.0, "interpolation": "bicubic"}
    return {"crop_fraction": 224 / 232.5, "interpolation": "bicubic"}  # the short side rounds down to 232


def _units(module: Any) -> list[Unit]:
    """The units that have a convolution of their own, in order."""
    return [unit for unit in module.modules() if isinstance(unit, Unit) and hasattr(unit.synapse, "weight")]


def _pairs(module: Any, *prefixes: str) -> Iterator[tuple[Any, str]]:
    for unit, prefix in zip(_units(module), prefixes, strict=True):
        yield from ((unit.synapse, f"{prefix}.0"), (unit.norm, f"{prefix}.1"))


def _branch(name: str, branch: Any, at: str, transformer: bool) -> Iterator[tuple[Any, str]]:
    if name == "separable":
        at += ".conv" if transformer else ".Conv"
        yield from _pairs(branch, f"{at}.pwconv1", f"{at}.dwconv", f"{at}.pwconv2")
    elif name == "extra":
        yield from _pairs(branch, f"{at}{_EXTRA}conv1", f"{at}{_EXTRA}conv2")
    elif name == "attention":
        units = branch.body.query, branch.body.key, branch.body.value, branch.last
        for unit, place in zip(units, (f"{at}.attn.{role}_conv" for role in ("q", "k", "v", "proj")), strict=True):
            if hasattr(unit.synapse, "weight"):
                yield from _pairs(unit, place)
            else:
                yield from (*_pairs(unit, f"{place}.0.conv1", f"{place}.0.conv2"), (unit.norm, f"{place}.1"))
    elif name == "channels" and branch.last.synapse.bias is not None:
        yield from _pairs(branch, f"{at}.conv1.0", f"{at}.conv2.0")
    else:
        for j, unit in enumerate(_units(branch), 1):
            conv, norm = (f"mlp.fc{j}_conv", f"mlp.fc{j}_bn") if name == "mlp" else (f"conv{j}", f"bn{j}")
            yield from ((unit.synapse, f"{at}.{conv}"), (unit.norm, f"{at}.{norm}"))


def authors_keys(model: Any, checkpoint: Checkpoint) -> dict[str, str]:
    places = [(model.head, "head"), (model.distillation_head, "head_kd")]
    scales: dict[Any, str] = {}
    for index, (stage, entry) in enumerate(zip(model.body, _ENTRIES, strict=False)):
        places += [(stage.entry.synapse, f"{entry}.encode_conv"), (stage.entry.norm, f"{entry}.encode_bn")]
        for b, block in enumerate(stage.blocks):
            at = (f"ConvBlock1_1.{b}", f"ConvBlock1_2.{b}", f"ConvBlock2_{b + 1}.0", f"block3.{b}", f"block4.{b}")[
                index
            ]
            scaled = [branch.last.norm for branch in block.children() if branch.last.norm.layer_scale is not None]
            scales |= {norm: f"{at}.layer_scale{j}" for j, norm in enumerate(scaled, 1)}
            for name, branch in block.named_children():
                places += _branch(name, branch, at, index > 2)
    names = {module: name for name, module in model.named_modules()}
    return keys_of_places(model, places) | {f"{names[norm]}.layer_scale": key for norm, key in scales.items()}


def usable_weights(model: Classifier, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The file's weights, once its D is known not to contradict the model's, and without a branch that never ran."""
    arguments = model.origin[1] if model.origin else {}
    levels = _levels_in_name(checkpoint)
    if levels not in (None, arguments["levels"]):
        raise InputError(f"By its name {checkpoint.source} has D = {levels}. Build the model with levels={levels}.")
    state, wanted = _extra_branch(checkpoint), arguments.get("extra_branch")
    if state != "dead" and (wanted or state != "unknown"):
        return checkpoint.weights
    weights = {key: value for key, value in checkpoint.weights.items() if _EXTRA not in key}
    # A model that has the branch gets one that adds exactly nothing.
    slots = model.state_dict()
    silent = {theirs: ours for ours, theirs in authors_keys(model, checkpoint).items() if _EXTRA in theirs}
    return weights | {key: torch.full_like(slots[ours], key.endswith("running_var")) for key, ours in silent.items()}
