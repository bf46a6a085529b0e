"""Reading the checkpoints that the papers' authors publish."""

import argparse
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from deepspike.errors import InputError, some_of
from deepspike.models import sew_checkpoints
from deepspike.models.classifier import Classifier


@dataclass(frozen=True)
class Checkpoint:
    """The weights of a file, and the options of the run that wrote it, where it records them."""

    source: str
    weights: dict[str, Tensor]
    options: dict[str, Any]


def read_weights_only(path: Path) -> Any:
    """`torch.load` that runs no code from the file."""
    if not path.is_file():
        raise InputError(f"There is no checkpoint file {path}. Check the path.")
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or holds objects other than tensors and plain values, which could run code. "
            "Fetch it again or, if you trust it, save its state dict alone."
        ) from None
    except Exception:  # a damaged file can fail anywhere in the reader
        raise InputError(
            f"{path} is truncated or is not a PyTorch checkpoint. Copy or fetch it again."
        ) from None


def read_checkpoint(source: str | Path | Mapping[str, Any] | Checkpoint) -> Checkpoint:
    if isinstance(source, Checkpoint):
        return source
    name = "The state dict" if isinstance(source, Mapping) else str(source)
    content = source if isinstance(source, Mapping) else read_weights_only(Path(source))
    weights, options = content, {}
    if isinstance(content, Mapping):
        weights = next((content[key] for key in ("model", "net", "state_dict") if key in content), content)
        options = getattr(content.get("args"), "__dict__", {})
    if (
        not isinstance(weights, Mapping)
        or not weights
        or not all(isinstance(v, Tensor) for v in weights.values())
    ):
        raise InputError(f"{name} holds no weights: expected a state dict, alone or under 'model' or 'net'.")
    # DistributedDataParallel and SpikingJelly's containers add "module" to some names and not to others.
    plain = {
        ".".join(p for p in str(key).split(".") if p != "module"): value for key, value in weights.items()
    }
    if len(plain) < len(weights):
        raise InputError(f"{name} has the same keys both with and without 'module'. Keep one of each.")
    return Checkpoint(name, plain, options)


def implied_arguments(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    """The arguments of model `name` that the file's shapes and recorded options settle."""
    matrices = [value for value in checkpoint.weights.values() if value.ndim == 2]
    first = [checkpoint.weights[key] for key in sew_checkpoints.FIRST_WEIGHTS if key in checkpoint.weights]
    arguments = sew_checkpoints.recorded_arguments(checkpoint.options)
    if not name.startswith("sew"):
        arguments.pop("join", None)
    if matrices:
        arguments["num_classes"] = len(matrices[-1])
    if first and first[0].ndim == 4:
        arguments["in_channels"] = first[0].shape[1]
    return arguments


def import_checkpoint(model: nn.Module, source: str | Path | Mapping[str, Any] | Checkpoint) -> None:
    """Load weights in the authors' layout into `model`. Any key missing or left over is an error.

    On an error the model is left as it was.
    """
    if not isinstance(model, Classifier) or model.origin is None:
        raise InputError("import_checkpoint needs a model from create_model.")
    checkpoint, (name, arguments) = read_checkpoint(source), model.origin
    join = sew_checkpoints.recorded_arguments(checkpoint.options).get("join")
    if join is not None and join != arguments["join"] and sew_checkpoints.has_join(model):
        raise InputError(
            f"{checkpoint.source} was trained with join={join!r}. Build the model with that join."
        )

    slots = model.state_dict()
    sources = sew_checkpoints.authors_keys(model, list(checkpoint.weights))
    counters = {key.replace("running_var", "num_batches_tracked") for key in sources.values()}
    missing = [key for key in sources.values() if key not in checkpoint.weights]
    left_over = [key for key in checkpoint.weights if key not in {*sources.values(), *counters}]
    weights, misshapen = {}, []
    for ours, theirs in sources.items():
        if (value := checkpoint.weights.get(theirs)) is not None:
            shape = slots[ours].shape
            if value.squeeze().shape == slots[ours].squeeze().shape:
                weights[ours] = value.reshape(shape)
            else:
                misshapen.append(f"{theirs} is {list(value.shape)}, not {list(shape)}")
    faults = {"missing": missing, "left over": left_over, "wrong shape": misshapen}
    if found := "; ".join(f"{fault}: {some_of(keys, 3)}" for fault, keys in faults.items() if keys):
        raise InputError(
            f"{checkpoint.source} does not fit {name} ({found}). Check the model and its arguments."
        )
    model.load_state_dict(weights)
