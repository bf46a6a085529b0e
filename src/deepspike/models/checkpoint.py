"""Reading a PyTorch checkpoint without running anything in it."""

import argparse
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from deepspike.errors import InputError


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
    except PermissionError:
        raise
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or holds objects other than tensors and plain values, which could run code. "
            "Fetch it again or, if you trust it, save its state dict alone."
        ) from None
    except Exception:  # a damaged file can fail anywhere in the reader
        raise InputError(f"{path} is truncated or is not a PyTorch checkpoint. Copy or fetch it again.") from None


def read_checkpoint(source: str | Path | Mapping[str, Any] | Checkpoint) -> Checkpoint:
    if isinstance(source, Checkpoint):
        return source
    name = "The state dict" if isinstance(source, Mapping) else str(source)
    content = source if isinstance(source, Mapping) else read_weights_only(Path(source))
    weights = content
    options: dict[str, Any] = {}
    if isinstance(content, Mapping):
        weights = next((content[key] for key in ("model", "net", "state_dict") if key in content), content)
        options = getattr(content.get("args"), "__dict__", {})
    if not isinstance(weights, Mapping) or not weights or not all(isinstance(v, Tensor) for v in weights.values()):
        raise InputError(f"{name} holds no weights: expected a state dict, alone or under 'model' or 'net'.")
    # DistributedDataParallel and SpikingJelly's containers add "module" to some names and not to others.
    plain = {".".join(p for p in str(key).split(".") if p != "module"): value for key, value in weights.items()}
    if len(plain) < len(weights):
        raise InputError(f"{name} has the same keys both with and without 'module'. Keep one of each.")
    return Checkpoint(name, plain, options)


def keys_of_places(model: nn.Module, places: Iterable[tuple[nn.Module | None, str]]) -> dict[str, str]:
    """From the prefix that each module has in a checkpoint, the key that each of `model`'s tensors has there."""
    names = {module: name for name, module in model.named_modules()}
    present = ((module, place) for module, place in places if module is not None)
    return {f"{names[module]}.{leaf}": f"{place}.{leaf}" for module, place in present for leaf in module.state_dict()}
