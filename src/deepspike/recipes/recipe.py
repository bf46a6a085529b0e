"""The settings of a training run. Each is a key of a recipe file and a flag of `deepspike train`."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal, get_args, get_origin

from deepspike.errors import InputError, require_known


def setting(default: Any, meaning: str, least: float = 0, most: float = math.inf, fixed: bool = False) -> Any:
    """A `fixed` setting shapes what a checkpoint holds, so a resumed run cannot change it."""
    metadata = {"meaning": meaning, "range": (least, most), "fixed": fixed}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def check_settings(settings: Any) -> None:
    """Raise unless each field of the dataclass `settings` has its declared type, and lies in its range."""
    for declared in dataclasses.fields(settings):
        name, kind, value = declared.name, declared.type, getattr(settings, declared.name)
        if get_origin(kind) is Literal:
            require_known(value, get_args(kind), name)
        elif kind in _KINDS and type(value) not in ((int, float) if kind is float else (kind,)):
            raise InputError(f"{name} must be {_KINDS[kind]}, not {value!r}.")
        elif kind in (int, float):
            least, most = declared.metadata.get("range", (0, math.inf))
            if not (least <= value <= most and math.isfinite(value)):
                bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
                raise InputError(f"{name} must be {bounds}, not {value}.")


@dataclass(frozen=True)
class Recipe:
    name: str = "custom"
    description: str = ""

    task: Literal["auto", "classification", "events", "masked", "detection", "segmentation"] = setting(
        "auto", "auto: classification, of event recordings if the data holds those.", fixed=True
    )
    task_options: dict = setting({}, "Settings that only this task has.", fixed=True)

    # The classes of `deepspike.data` that take the next settings check their ranges.
    data: str = setting("", "Class folders, parquet, CIFAR, recordings, COCO JSON, mask folders, or 'digits'.")
    holdout: float = setting(0.0, "Share of train to validate on. 0: a tenth, if there is no val or test.", fixed=True)
    train_share: float = setting(1.0, "Share of each class of train to learn from.", 1e-6, 1, fixed=True)
    image_size: int = setting(0, "Side of the square input. 0: the images' own, up to 64.", fixed=True)
    crop_fraction: float = setting(1.0, "Share of the short side that evaluation keeps.", fixed=True)
    interpolation: Literal["bilinear", "bicubic"] = setting("bilinear", "For resizing.", fixed=True)
    pixel_statistics: Literal["data", "imagenet"] = setting("data", "Whose mean and deviation to use.", fixed=True)

    flip: bool = setting(False, "Mirror images at random.")
    shift: int = setting(0, "Move images by up to this many pixels.")
    crop_area: float = setting(1.0, "Below 1: random resized crops, down to this share of the area.")
    erase: float = setting(0.0, "Chance of erasing a random box.")
    policy: str = setting("", "A timm RandAugment policy, such as rand-m9-mstd0.5-inc1.")
    mixup: float = setting(0.0, "Mixup's alpha.")
    cutmix: float = setting(0.0, "CutMix's alpha.")

    model: str = setting("sew_small_sfa", "See `deepspike models`.", fixed=True)
    time_steps: int = setting(0, "T. 0: the model's own.", fixed=True)
    model_options: dict = setting({}, "Other arguments of the model, such as join=iand neuron=lif.", fixed=True)
    init: str = setting("", "A saved model to fine-tune. It brings its architecture and preprocessing.", fixed=True)

    epochs: int = setting(30, "Passes over the training data.", least=1)
    batch_size: int = setting(64, "Samples per optimiser step, over all devices.", least=2)
    accumulate: int = setting(1, "Cut each device's batch into this many passes, to save memory.", least=1)
    label_smoothing: float = setting(0.1, "Share of each target spread over all classes.", most=1)
    loss: Literal["mean", "tet"] = setting("mean", "Cross-entropy of the mean logits, or (TET) of each step's.")
    tet_lambda: float = setting(0.0, "Weight of TET's term that draws the logits towards 1.", most=1)
    teacher: str = setting("", "A saved classifier or a timm model to distil from.")
    distillation: Literal["hard", "soft"] = setting("hard", "Learn the teacher's answer, or its probabilities.")
    teacher_weight: float = setting(0.5, "The teacher's share of the loss.", most=1)
    temperature: float = setting(1.0, "Of soft distillation.", 0.01, 1000)
    energy_penalty: float = setting(0.0, "Weight of a loss on synaptic operations, which trades accuracy for energy.")
    optimizer: Literal["muon", "adamw", "lamb", "sgd"] = setting("muon", "SGD has momentum 0.9.", fixed=True)
    lr: float = setting(0.02, "Peak learning rate.")
    vector_rate: float = setting(1.0, "Share of the rate for norms, biases, depthwise and linear layers.", fixed=True)
    layer_decay: float = setting(1.0, "Each block's rate as a share of the next one's.", 0.01, 1, fixed=True)
    backbone_rate: float = setting(1.0, "A detector's or segmenter's backbone's share of the rate.", fixed=True)
    beta2: float = setting(0.0, "Decay of the mean squared gradient. 0: the optimiser's own.", most=0.99999, fixed=True)
    epsilon: float = setting(0.0, "Added to the root of that mean. 0: the optimiser's own.", fixed=True)
    weight_decay: float = setting(0.01, "Of weight matrices and kernels only.")
    schedule: Literal["cosine", "linear", "step", "late_step"] = setting(
        "linear", "How the rate falls; step is ×0.1 at each third, late_step at 8/12 and 11/12 of the run."
    )
    warmup_epochs: float = setting(0.0, "Linear rise of the rate at the start; at most a third of the run.")
    min_lr: float = setting(0.0, "The rate at the end of a cosine or linear schedule.")
    rate_by_epoch: bool = setting(False, "Change the rate once per epoch, not at every step.")
    clip_grad: float = setting(0.0, "Largest gradient norm. 0: no limit.")
    ema: float = setting(0.0, "Decay of a weight average, which is then scored and saved. 0: none.", most=1, fixed=True)
    score_every: int = setting(1, "Score the held-out split once in this many epochs, and after the last.", least=1)
    seed: int = setting(0, "Of the weights, the split, the order and the augmentation.", most=2**32 - 1, fixed=True)

    precision: Literal["auto", "float32", "bf16", "fp16"] = setting("auto", "auto: 16 bits where that is faster.")
    device: Literal["auto", "cpu"] = setting("auto", "auto: a GPU if there is one.")
    reference: bool = setting(False, "Run in plain PyTorch, without the kernels.")
    compile: bool = setting(False, "Run the model through torch.compile.")
    cuda_graph: bool = setting(False, "On one GPU, replay a classifier's passes as CUDA graphs where that is possible.")
    checkpoint_activations: bool = setting(False, "Run each block again in backward, to save memory.")
    sync_norms: bool = setting(False, "Pool the norms' statistics over all devices.")
    workers: int = setting(-1, "Loader processes for data that streams from disk. -1: by the cores.", least=-1)
    tensorboard: bool = setting(False, "Also log to TensorBoard, in the run folder.")
    wandb: bool = setting(False, "Also log to Weights & Biases.")

    def __post_init__(self) -> None:
        check_settings(self)
        if taken := {"num_classes", "in_channels", "time_steps"} & self.model_options.keys():
            raise InputError(f"Drop {', '.join(taken)} from model_options: the data or time_steps sets it.")

    def replace(self, **settings: Any) -> "Recipe":
        """A copy with other settings. Model and task options add to the present ones."""
        for key in settings:
            require_known(key, vars(self), "recipe key")
        for key in "model_options", "task_options":
            if isinstance(settings.get(key), dict):
                settings[key] = getattr(self, key) | settings[key]
        return dataclasses.replace(self, **settings)


_KINDS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    dict: "a table",
}
