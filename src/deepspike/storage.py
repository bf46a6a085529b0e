"""The saved-model format: a folder with config.json and model.safetensors. Loading one runs no code."""

import importlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from deepspike.errors import InputError, some_of
from deepspike.files import replacing
from deepspike.models import Model, create_model

FORMAT = 1
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
CONVERTED = "converted"
"""The name under which a converted ANN is saved. Its arguments describe its layers."""

_MAX_CONFIG_BYTES = 64 << 20
_CONFIG_TYPES: dict[str, Any] = {
    "model": str,
    "arguments": dict,
    "task": str | None,
    "classes": list | None,
    "preprocessing": dict | None,
}


def create(name: str, arguments: dict[str, Any]) -> Model:
    """A freshly initialised model with that `origin`."""
    if name != CONVERTED:
        return create_model(name, **arguments)
    return importlib.import_module("deepspike.conversion").rebuild(**arguments)


def describe(model: Model) -> dict[str, Any]:
    """What config.json holds for `model`."""
    if model.origin is None:
        raise InputError("Only a model from create_model or load can be described.")
    return {
        "format": FORMAT,
        "model": model.origin[0],
        "arguments": model.origin[1],
        "task": model.task,
        "classes": model.classes,
        "preprocessing": model.preprocessing,
    }


def require_format(found: object, source: Path) -> None:
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{source} was not written by deepspike: it has no format version.")
    if found > FORMAT:
        raise InputError(f"{source} has format {found}, and this deepspike reads up to {FORMAT}. Upgrade it.")


def build(config: Any, source: Path) -> Model:
    """A freshly initialised model from a description. `source` is named in errors."""
    require_format(config.get("format") if isinstance(config, dict) else None, source)
    for key, kind in _CONFIG_TYPES.items():
        if not isinstance(config.get(key), kind):
            raise InputError(f"{source} has a missing or malformed {key!r}. Restore the file.")
    try:
        # Building draws initial weights, which must not shift the caller's random numbers.
        with torch.random.fork_rng(devices=[]):
            model = create(config["model"], config["arguments"])
    except (InputError, TypeError) as error:
        raise InputError(f"{source}: {error}") from None
    model.classes, model.preprocessing = config.get("classes"), config.get("preprocessing")
    model.task, outputs = config.get("task") or model.task, model.class_count
    if model.classes is not None and [type(name) for name in model.classes] != [str] * outputs:
        raise InputError(f"{source}: 'classes' must be {outputs} names, one for each output.")
    return model


def misfits(model: nn.Module, weights: Mapping[str, Tensor]) -> list[str]:
    """The keys that only one side has, or whose shapes differ."""
    ours, theirs = ({(key, value.shape) for key, value in side.items()} for side in (model.state_dict(), weights))
    return sorted({key for key, _ in ours ^ theirs})


def save(model: nn.Module, folder: str | Path) -> None:
    """Write a model from `create_model` or `load` into `folder`, replacing a model saved there."""
    folder = Path(folder)
    model = getattr(model, "_orig_mod", model)  # what torch.compile wraps
    cure = "Save its state_dict() with torch.save instead."
    if not isinstance(model, Model) or model.origin is None:
        raise InputError(f"Only a model from create_model or load can be saved by name. {cure}")
    config = describe(model)
    if not isinstance(model.classes, list | tuple | None) or not isinstance(model.preprocessing, dict | None):
        raise InputError(
            "model.classes must be a list of names, and model.preprocessing a dictionary, such as "
            "dataclasses.asdict of a Preprocessing."
        )
    config["arguments"] = config["arguments"] | {"time_steps": model.input.time_steps}
    try:
        text = json.dumps(config, indent=2, ensure_ascii=False) + "\n"
    except TypeError as error:
        raise InputError(
            f"A model built with code of your own cannot be saved by name ({error}). {cure} A built-in neuron "
            'can be saved if it is given as a table, such as neuron={"kind": "lif", "tau": 3.0}.'
        ) from None
    weights = {key: value.detach().cpu().contiguous() for key, value in model.state_dict().items()}
    with torch.device("meta"):
        rebuilt = build(json.loads(text), folder / CONFIG)
    if repr(rebuilt) != repr(model) or misfits(rebuilt, weights):
        raise InputError(f"This model was altered after create_model, so it would load differently. {cure}")
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / CONFIG) as config_file, replacing(folder / WEIGHTS) as weights_file:
        config_file.write_text(text, encoding="utf-8")
        weights_file.write_bytes(safetensors.torch.save(weights))


def read_config(folder: Path) -> Any:
    if folder.is_file() and (folder.parent / WEIGHTS).is_file():
        raise InputError(f"{folder} is a file, and a saved model is a whole folder. Give {folder.parent}.")
    for name in CONFIG, WEIGHTS:
        if not (folder / name).is_file():
            raise InputError(
                f"{folder} is not a saved model: it has no {name}. Give a folder from train, convert or import."
            )
    if (folder / CONFIG).stat().st_size > _MAX_CONFIG_BYTES:
        raise InputError(f"{folder / CONFIG} is over {_MAX_CONFIG_BYTES >> 20} MiB, so it is no model's config.")
    try:
        return json.loads((folder / CONFIG).read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{folder / CONFIG} is not valid JSON ({error}). Restore the file.") from None


def read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Copy it again.") from None


def _is_hub_name(name: str | Path) -> bool:
    """Anything that could be meant as a folder here is one."""
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.exists()


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[CONFIG, WEIGHTS]))
    except Exception as error:  # the hub's client raises many types
        raise InputError(
            f"{name} is no folder here, and could not be fetched from Hugging Face ({type(error).__name__}). "
            "Check the name, your connection and your token."
        ) from error


def load(folder: str | Path) -> Any:
    """The model saved in `folder`, or in a Hugging Face repository "owner/name"; on the CPU, in evaluation mode."""
    folder = _download(str(folder)) if _is_hub_name(folder) else Path(folder)
    config = read_config(folder)
    weights = read_safetensors(folder / WEIGHTS)
    with torch.device("meta"):
        model = build(config, folder / CONFIG)
    if keys := misfits(model, weights):
        raise InputError(f"{folder / WEIGHTS} does not fit the model in {CONFIG}, at {some_of(keys)}.")
    # Each tensor keeps the dtype that it was saved in, and takes the memory layout that its layer chose.
    for key, slot in model.state_dict().items():
        weights[key] = torch.empty_like(slot, device="cpu", dtype=weights[key].dtype).copy_(weights[key])
    model.load_state_dict(weights, assign=True)
    return model.eval()
