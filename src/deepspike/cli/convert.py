"""`deepspike convert`."""

import dataclasses
import sys
from collections.abc import Iterator
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

import deepspike as ds
from deepspike.cli.common import Json, Switch, show
from deepspike.errors import InputError, printable, require_count
from deepspike.files import write_text

if TYPE_CHECKING:
    from deepspike.conversion import Quality
    from deepspike.data import Preprocessing, Split


def _unlabelled(data: str) -> "Split":
    """The training images of a data set, or else every image under a folder, in a fixed random order."""
    import numpy as np

    from deepspike.data.folders import every_image

    folder = Path(data).expanduser()
    try:
        splits = ds.data.open_dataset(data).splits
        split = splits.get("train", next(iter(splits.values())))
    except InputError:
        if not data or not folder.is_dir():
            raise
        split = every_image(folder)
    return split.subset(np.random.default_rng(0).permutation(len(split)))


def _batches(split: "Split", preprocessing: "Preprocessing", rows: range) -> Iterator[Any]:
    return (preprocessing.normalise(preprocessing.centre(*split.fetch(row))[None]) for row in rows)


def _quality_lines(quality: "Quality") -> list[str]:
    width = max(map(len, ["output", *quality.layer_errors]))
    errors = quality.layer_errors | {"output": quality.output_error}
    return [
        f"{'layer':<{width}}   error",
        *(f"{printable(name):<{width}} {error:7.2%}" for name, error in errors.items()),
        f"Same top class as the ANN on {quality.agreement:.1%} of {quality.samples:,} images not used to calibrate.",
    ]


def convert(
    ann: Annotated[str, tyro.conf.arg(metavar="TIMM_NAME")],
    /,
    data: str,
    out: Path,
    time_steps: Annotated[str, tyro.conf.arg(metavar="INT|auto")] = "8",
    agreement: float = 0.98,
    images: int = 128,
    check_images: int = 256,
    k: float = 2.0,
    bit_planes: Switch = False,
    weights: Path | None = None,
    classes: Path | None = None,
    overwrite: Switch = False,
    json: Json = False,
) -> None:
    """Turn a pretrained ReLU network into a spiking one, with no training.

    Args:
        ann: A timm model such as resnet18.a1_in1k, or a torchvision one such as torchvision:vgg16_bn.
        data: A folder of images like those that the model will see, or a data set. Labels are not used.
        out: The folder to save the model in.
        time_steps: T. auto takes the least that reaches --agreement.
        agreement: For auto: the share of checked images on which the top class must be the ANN's.
        images: Calibrate on this many images, or on three quarters of the data if that is fewer.
        check_images: Compare with the ANN on up to this many of the others.
        k: What multiplies the membrane at each step.
        bit_planes: Send the pixels as spikes too, so that not even the first layer multiplies.
        weights: A file of the ANN's weights, in place of its published ones.
        classes: A text file with one class name per line, in the order of the outputs.
        overwrite: Replace the run or model in --out.
    """
    from deepspike.conversion.converter import require_settings
    from deepspike.conversion.rewriting import convertible
    from deepspike.data.splits import read_class_list
    from deepspike.training.devices import best_device
    from deepspike.training.pretrained import by_name, with_own_weights
    from deepspike.training.run_folder import QUALITY, RunFolder

    steps: Any = int(time_steps) if time_steps.isdecimal() and len(time_steps) < 10 else time_steps.lower()
    require_settings(steps, k, agreement, bit_planes)
    require_count(images, "--images")
    require_count(check_images, "--check-images", least=int(steps == "auto"))
    folder = RunFolder(out)
    if not overwrite:
        folder.require_free("Give another --out, or add --overwrite to replace it.")
    if weights is not None and weights.resolve().parent == folder.path.resolve():
        raise InputError(f"Saving into {out} could replace {weights}. Give another --out.")
    split, names = _unlabelled(data), None if classes is None else read_class_list(classes)
    untrained, _, preprocessing = by_name(ann, published=False)  # a refusal should not wait for a download
    convertible(untrained, lambda: next(_batches(split, preprocessing, range(1))))
    network, own_names, preprocessing = by_name(ann) if weights is None else with_own_weights(ann, weights)

    used = min(images, len(split) - min(check_images, len(split) // 4))
    checked = range(used, min(used + check_images, len(split)))
    print(f"Calibrating on {used:,} images, and checking on {len(checked):,}.", file=sys.stderr)
    model = ds.convert(
        network.to(best_device()),
        _batches(split, preprocessing, range(used)),
        steps,
        k=k,
        bit_planes=(preprocessing.mean, preprocessing.std) if bit_planes else None,
        check=_batches(split, preprocessing, checked) if checked or steps == "auto" else None,
        agreement=agreement,
    )
    if names is not None and len(names) != model.class_count:
        raise InputError(f"{classes} names {len(names)} classes, but {ann} has {model.class_count} outputs.")
    model.classes, model.preprocessing = names or own_names, dataclasses.asdict(preprocessing)
    result = {"ann": ann, "time_steps": model.input.time_steps, "k": k, "calibration_samples": used}
    result |= dataclasses.asdict(model.quality) if model.quality else {}
    with folder.lock(0):
        folder.clear()
        ds.save(model, folder.path)
        write_text(folder.path / QUALITY, dumps(result, indent=2) + "\n")
    lines = _quality_lines(model.quality) if model.quality else []
    saved = f"Saved {printable(ann)} at T = {model.input.time_steps} in {printable(str(out))}."
    show({"out": str(out)} | result, [*lines, saved], json)
