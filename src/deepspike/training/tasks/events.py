"""Classifying the recordings of event cameras."""

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from deepspike.data import ClipBatches, Split, list_images, open_recordings
from deepspike.data.loading import Loader
from deepspike.data.recordings import RECORDINGS, RecordingSplit
from deepspike.errors import InputError, printable
from deepspike.events import ClipAugmentation, Framing, read_recording
from deepspike.events.arrays import MAX_SIDE, Size, shrunk
from deepspike.models import Model, model_defaults
from deepspike.recipes import Recipe, setting
from deepspike.training.tasks.base import evaluating
from deepspike.training.tasks.classification import Classification, evaluation_batch_size

_CHANNELS = 2
_LONGEST_SIDE = 64
"""Of the frames, unless the recipe gives a size."""
_LONG_US, _CLIP_US = 10_000_000, 200_000
"""Recordings that typically last longer than the first are cut into clips of the second, unless the recipe says."""


class Events(Classification):
    @dataclasses.dataclass(frozen=True)
    class Options:  # type: ignore[override]
        by: Literal["count", "duration"] = setting("count", "What is equal between the frames of a clip.")
        clip_ms: float = setting(
            -1.0, "Cut recordings into clips this long. 0: keep them whole. -1: by length.", -1, 1e9
        )
        zoom: float = setting(1.0, "Enlarge or shrink training clips by up to this factor.", 1, 10)
        rotate: float = setting(0.0, "Turn them by up to this many degrees.", most=180)
        rate: float = setting(1.0, "Multiply or divide their events by up to this factor.", 1, 100)
        drop_frames: int = setting(0, "Train without this many random frames of each clip.")
        sensor_height: int = setting(0, "For files that do not state it. 0: by the training events.", most=MAX_SIDE)
        sensor_width: int = setting(0, "Likewise.", most=MAX_SIDE)
        dataset: str = setting("", "A published set, so that the error for missing data can say where to get it.")

    name = "events"
    noun = "recordings"
    sample_noun = "clips"

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        if recipe.erase or recipe.policy:
            raise InputError("erase and policy are for images. For recordings, use flip, shift, mixup and cutmix.")
        settings = vars(recipe) | vars(self.options)
        self.changes = ClipAugmentation(
            **{field.name: settings[field.name] for field in dataclasses.fields(ClipAugmentation)}
        )

    def open(self, source: str) -> dict[str, Split]:
        return open_recordings(source, self.options.dataset).splits

    def files(self, folder: Path) -> list[Path]:
        return list_images(folder, RECORDINGS)

    def batches(self, split: Split, model: Model, training_size: int | None = None, **loading: Any) -> Loader:
        assert isinstance(split, RecordingSplit)
        framing = framing_of(model) or _plain_framing(model, split.sensor())
        size, changes = training_size or _batch_size(model, framing), self.changes if training_size else None
        return ClipBatches(split, framing, size, augmentation=changes, **loading)

    def fit_preprocessing(self, train: Split, source: Model | None) -> tuple[dict[str, Any], int]:
        """The recipe's framing. What it leaves open comes from the `init` model, or else from the data."""
        assert isinstance(train, RecordingSplit)
        recipe, options = self.recipe, self.options
        own = None if source is None else framing_of(source)
        sensor = options.sensor_height, options.sensor_width
        if not all(sensor):
            height, width = train.sensor()
            sensor = sensor[0] or height, sensor[1] or width
        if recipe.image_size:
            wanted = recipe.image_size, recipe.image_size
        else:
            wanted = own.size if own else sensor if source else shrunk(sensor, _LONGEST_SIDE)
        size = min(sensor[0], wanted[0]), min(sensor[1], wanted[1])
        if options.clip_ms >= 0:
            clip_us = int(np.ceil(options.clip_ms * 1000))
        elif own and own.clip_us:
            clip_us = own.clip_us
        else:
            clip_us = _CLIP_US if train.typical_duration_us() > _LONG_US else 0
        steps = recipe.time_steps or (source.input.time_steps if source else model_defaults(recipe.model)["time_steps"])
        by = own.by if own and "by" not in recipe.task_options else options.by
        return dataclasses.asdict(Framing(sensor, size, steps, by, clip_us)), _CHANNELS

    def describe_input(self, model: Model) -> str:
        framing = Framing.from_dict(model.preprocessing)
        cut = f"cut into clips of {framing.clip_us / 1000:g} ms," if framing.clip_us else "taken whole,"
        return f", {cut} as {framing.time_steps} frames of {framing.size[0]}×{framing.size[1]} by {framing.by}"

    def network(self, model: Model) -> nn.Module:
        network, classes = super().network(model), model.class_count

        def mix(clips: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            rng = np.random.default_rng(np.random.randint(2**31))  # the loop seeds the global one for each epoch
            return self.changes.mix(clips, functional.one_hot(labels, classes).float(), rng)

        if self.mix is not None:
            self.mix = mix
        return network

    def predict(self, model: Model, files: Sequence[str | Path], out: Path | None = None) -> list[dict[str, Any]]:
        """A verdict for each recording, from the mean logits of its `clips`."""
        predictions = []
        with evaluating(model) as like:
            for file in files:
                framing, clips = _clips(model, file)
                size, logits = _batch_size(model, framing), []
                while batch := [frames for _, frames in islice(clips, size)]:
                    logits.append(model(torch.stack(batch).to(like)))
                (verdict,) = self.verdicts(model, [file], torch.cat(logits).float().mean(0, keepdim=True))
                predictions.append(verdict | {"clips": sum(map(len, logits))})
        return predictions

    def stream(self, model: Model, files: Sequence[str | Path]) -> Iterator[dict[str, Any]]:
        """A verdict after each frame, from all frames so far. The last is that of `predict`.

        The neurons start each clip at rest, as they did in training.
        """
        from deepspike import runtime

        deployed, like = runtime.deploy(model), next(model.parameters())
        for file in files:
            earlier: Any = 0
            for number, (ends, frames) in enumerate(_clips(model, file)[1]):
                state = None
                for step, (end, frame) in enumerate(zip(ends.tolist(), frames, strict=True), 1):
                    logits, state = runtime.stream(deployed, frame[None, None].to(like), state)
                    share = step / len(frames)
                    (verdict,) = self.verdicts(model, [file], (earlier + share * logits) / (number + share))
                    yield verdict | {"frame": number * len(frames) + step, "time_ms": end / 1000}
                earlier = earlier + logits

    def line(self, prediction: dict[str, Any]) -> str:
        if "time_ms" not in prediction:
            return super().line(prediction)
        when = f"{printable(prediction['file'])}\t{prediction['time_ms']:9.1f} ms"
        return f"{when}\t{printable(prediction['label'])}\t{prediction['probability']:.1%}"


def framing_of(model: Model) -> Framing | None:
    """The framing that `model` was trained with, if it says."""
    if model.input.channels != _CHANNELS:
        raise InputError(
            f"The model takes {model.input.channels} channels, and frames of events have {_CHANNELS}. "
            "Use a model made for recordings."
        )
    return None if model.preprocessing is None else Framing.from_dict(model.preprocessing)


def _plain_framing(model: Model, sensor: Size) -> Framing:
    """The papers' framing, for a model imported from its authors: whole recordings, by count, at full size."""
    return Framing(sensor, sensor, model.input.time_steps)


def _batch_size(model: Model, framing: Framing) -> int:
    return evaluation_batch_size(model, framing.size[0] * framing.size[1])


def _clips(model: Model, file: str | Path) -> tuple[Framing, Iterator[tuple[np.ndarray, Tensor]]]:
    """The framing, and each clip of a file with the ends of its frames in microseconds from the first event."""
    recording = read_recording(file)
    framing, start = framing_of(model) or _plain_framing(model, recording.size()), recording.events["t"][0]
    return framing, ((ends - start, frames) for ends, frames in framing.clips(recording, file))
