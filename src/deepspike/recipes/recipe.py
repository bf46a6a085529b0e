"""The settings of a training run. Each is a key of a recipe file and a flag of `deepspike train`."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal, get_args, get_origin

from deepspike.errors import InputError, require_known


def _setting(default: Any, meaning: str, least: float = 0, most: float = math.inf, fixed: bool = False) -> Any:
    """A `fixed` setting shapes what a checkpoint holds, so a resumed run cannot change it."""
    metadata = {"meaning": meaning, "range": (least, most), "fixed": fixed}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Recipe:
    name: str = "custom"
    description: str = ""

    data: str = _setting("", "Class folders, parquet files, CIFAR as distributed, or 'digits'.")
    holdout: float = _setting(
        0.0, "Share of train to validate on. 0: a tenth, if there is no val or test.", most=0.9, fixed=True
    )
    image_size: int = _setting(0, "Side of the square input. 0: the images' own, up to 64.", most=4096, fixed=True)
    crop_fraction: float = _setting(1.0, "Share of the short side that evaluation keeps.", 0.1, 1, fixed=True)
    interpolation: Literal["bilinear", "bicubic"] = _setting("bilinear", "For resizing.", fixed=True)
    pixel_statistics: Literal["data", "imagenet"] = _setting("data", "Whose mean and deviation to use.", fixed=True)

    flip: bool = _setting(False, "Mirror images at random.")
    shift: int = _setting(0, "Move images by up to this many pixels.", most=4096)
    crop_area: float = _setting(1.0, "Below 1: random resized crops, down to this share of the area.", 0.01, 1)
    erase: float = _setting(0.0, "Chance of erasing a random box.", most=1)
    policy: str = _setting("", "A timm RandAugment policy, such as rand-m9-mstd0.5-inc1.")
    mixup: float = _setting(0.0, "Mixup's alpha.")
    cutmix: float = _setting(0.0, "CutMix's alpha.")

    model: str = _setting("sew_small_sfa", "See `deepspike models`.", fixed=True)
    time_steps: int = _setting(0, "T. 0: the model's own.", fixed=True)
    model_options: dict = _setting({}, "Other arguments of the model, such as join=iand neuron=lif.", fixed=True)
    init: str = _setting("", "A saved model to fine-tune. It brings its architecture and preprocessing.", fixed=True)

    epochs: int = _setting(30, "Passes over the training data.", least=1)
    batch_size: int = _setting(64, "Samples per optimiser step, over all devices.", least=2)
    accumulate: int = _setting(1, "Cut each device's batch into this many passes, to save memory.", least=1)
    label_smoothing: float = _setting(0.1, "Share of each target spread over all classes.", most=1)
    loss: Literal["mean", "tet"] = _setting("mean", "Cross-entropy of the mean logits, or (TET) of each step's.")
    tet_lambda: float = _setting(0.0, "Weight of TET's term that draws the logits towards 1.", most=1)
    optimizer: Literal["muon", "adamw", "lamb", "sgd"] = _setting("muon", "SGD has momentum 0.9.", fixed=True)
    lr: float = _setting(0.02, "Peak learning rate.")
    weight_decay: float = _setting(0.01, "Of weight matrices and kernels only.")
    schedule: Literal["cosine", "linear", "step"] = _setting(
        "linear", "How the rate falls; step is ×0.1 at each third."
    )
    warmup_epochs: float = _setting(0.0, "Linear rise of the rate at the start; at most a third of the run.")
    min_lr: float = _setting(0.0, "The rate at the end of a cosine or linear schedule.")
    rate_by_epoch: bool = _setting(False, "Change the rate once per epoch, not at every step.")
    clip_grad: float = _setting(0.0, "Largest gradient norm. 0: no limit.")
    ema: float = _setting(
        0.0, "Decay of a weight average, which is then scored and saved. 0: none.", most=1, fixed=True
    )
    seed: int = _setting(0, "Of the weights, the split, the order and the augmentation.", most=2**32 - 1, fixed=True)

    precision: Literal["auto", "float32", "bf16", "fp16"] = _setting("auto", "auto: 16 bits where that is faster.")
    device: Literal["auto", "cpu"] = _setting("auto", "auto: a GPU if there is one.")
    reference: bool = _setting(False, "Run in plain PyTorch, without the kernels.")
    compile: bool = _setting(False, "Run the model through torch.compile.")
    checkpoint_activations: bool = _setting(False, "Run each block again in backward, to save memory.")
    sync_norms: bool = _setting(False, "Pool the norms' statistics over all devices.")
    workers: int = _setting(-1, "Loader processes for data that streams from disk. -1: by the cores.", least=-1)
    tensorboard: bool = _setting(False, "Also log to TensorBoard, in the run folder.")
    wandb: bool = _setting(False, "Also log to Weights & Biases.")

    def __post_init__(self) -> None:
        for setting in dataclasses.fields(self):
            name, kind, value = setting.name, setting.type, getattr(self, setting.name)
            if get_origin(kind) is Literal:
                require_known(value, get_args(kind), name)
            elif type(value) not in ((int, float) if kind is float else (kind,)):
                raise InputError(f"{name} must be {_KINDS[kind]}, not {value!r}.")
            elif kind in (int, float):
                least, most = setting.metadata["range"]
                if not (least <= value <= most and math.isfinite(value)):
                    bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
                    raise InputError(f"{name} must be {bounds}, not {value}.")
        if taken := {"num_classes", "in_channels", "time_steps"} & self.model_options.keys():
            raise InputError(f"Drop {', '.join(taken)} from model_options: the data or time_steps sets it.")

    def replace(self, **settings: Any) -> "Recipe":
        """A copy with other settings. Model options add to the present ones."""
        for key in settings:
            require_known(key, [setting.name for setting in dataclasses.fields(self)], "recipe key")
        if isinstance(settings.get("model_options"), dict):
            settings["model_options"] = self.model_options | settings["model_options"]
        return dataclasses.replace(self, **settings)


_KINDS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    dict: "a table",
}
