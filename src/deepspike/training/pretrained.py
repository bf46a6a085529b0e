"""Other people's ANNs by name: timm's, or torchvision's as "torchvision:NAME"."""

import difflib
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torchvision
from torch import Tensor, nn

from deepspike.data import Preprocessing
from deepspike.errors import InputError, require_known, some_of
from deepspike.models.checkpoint import read_checkpoint
from deepspike.storage import misfits, read_safetensors

_TORCHVISION = "torchvision:"


class Pretrained(NamedTuple):
    network: nn.Module
    classes: list[str] | None
    """For ImageNet these are synsets, as its folders are named."""
    preprocessing: Preprocessing


def _from_torchvision(name: str, published: bool, sizes: dict[str, int]) -> Pretrained:
    require_known(name, torchvision.models.list_models(torchvision.models), "torchvision model")
    default = torchvision.models.get_model_weights(name)["DEFAULT"]
    steps = default.transforms()
    size, share = steps.crop_size[0], min(1, steps.crop_size[0] / steps.resize_size[0])
    return Pretrained(
        torchvision.models.get_model(name, weights=default if published else None, **sizes),
        timm.data.ImageNetInfo().label_names() if published else None,
        Preprocessing(size, 3, steps.mean, steps.std, share, steps.interpolation.value),
    )


def _from_timm(name: str, published: bool, sizes: dict[str, Any]) -> Pretrained:
    if ":" not in name and not timm.is_model(name):
        nearest = difflib.get_close_matches(name.lower().partition(".")[0], timm.list_models(), n=1)
        cure = f"Did you mean {nearest[0]!r}?" if nearest else "Give a name such as resnet18.a1_in1k."
        raise InputError(f"timm has no model {name!r}. {cure}")
    network: Any = timm.create_model(name, pretrained=published, **sizes)
    config, subset = timm.data.resolve_model_data_config(network), timm.data.infer_imagenet_subset(network)
    classes = network.pretrained_cfg.get("label_names") or (subset and timm.data.ImageNetInfo(subset).label_names())
    channels, size, _ = config["input_size"]
    share = min(1, config["crop_pct"])
    preprocessing = Preprocessing(size, channels, config["mean"], config["std"], share, config["interpolation"])
    return Pretrained(network, list(classes) if classes and published else None, preprocessing)


def by_name(name: str, published: bool = True, **sizes: int) -> Pretrained:
    """The model in evaluation mode, with its published weights, which are downloaded once, or else fresh ones."""
    try:
        if name.startswith(_TORCHVISION):
            found = _from_torchvision(name.removeprefix(_TORCHVISION), published, sizes)
        else:
            found = _from_timm(name.removeprefix("timm/"), published, sizes)  # as its page on Hugging Face has it
    except InputError:
        raise
    except Exception as error:  # the libraries and the hub's client raise many types
        reason = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"Cannot load {name}: {reason}. Check its name and your connection.") from None
    found.network.eval()
    return found


def _read_weights(path: Path) -> dict[str, Tensor]:
    if path.suffix.lower() != ".safetensors" or not path.is_file():
        return read_checkpoint(path).weights
    return read_safetensors(path)


def with_own_weights(name: str, path: Path) -> Pretrained:
    """That architecture with the weights in a file, and with as many classes as they have."""
    weights, found = _read_weights(path), by_name(name, published=False)
    last = list(found.network.state_dict())[-1]
    if last in weights and weights[last].ndim and len(weights[last]) != len(found.network.state_dict()[last]):
        found = by_name(name, published=False, num_classes=len(weights[last]))
    if keys := [key for key in misfits(found.network, weights) if not key.endswith("num_batches_tracked")]:
        raise InputError(f"{path} does not fit {name}, at {some_of(keys)}. Name the model that it was saved from.")
    found.network.load_state_dict(weights, strict=False)
    return found
