"""How an image becomes a model's input. Saved with the model, so that later uses agree with training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from deepspike.data.images import ImageSource, is_grey, read_image
from deepspike.data.splits import Split
from deepspike.errors import InputError, from_settings, require_count, require_known

SAMPLED = 512
"""How many images `fit` measures."""
GREY_CHECKED = 100_000
"""The largest set that `fit` will read through to prove it grey."""
DEFAULT_SIZE_CAP = 64


def is_within(value: object, low: float, high: float) -> bool:
    """Whether `value` is a number from `low` to `high`."""
    return isinstance(value, int | float) and not isinstance(value, bool) and low <= value <= high


@dataclass(frozen=True)
class Preprocessing:
    """Scale the short side to `size / crop_fraction` pixels, crop the central square, then normalise.

    `mean` and `std` have one value for each channel, on a scale where white is 1.
    """

    size: int
    channels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        require_count(self.size, "The image size", most=8192)
        if type(self.channels) is not int or self.channels not in (1, 3):
            raise InputError(f"Images must have 1 or 3 channels, not {self.channels!r}.")
        for name, least, kind in ("mean", -1e6, "number"), ("std", 1e-6, "positive number"):
            values = getattr(self, name)
            fits = isinstance(values, list | tuple) and len(values) == self.channels
            if not fits or not all(is_within(value, least, 1e6) for value in values):
                raise InputError(f"{name} needs one {kind} per channel ({self.channels}), not {values!r}.")
            object.__setattr__(self, name, tuple(map(float, values)))  # JSON gives lists
        if not is_within(self.crop_fraction, 0.1, 1):
            raise InputError(f"crop_fraction must be from 0.1 to 1, not {self.crop_fraction!r}.")
        require_known(self.interpolation, ("bilinear", "bicubic", "nearest"), "interpolation")

    @classmethod
    def from_dict(cls, values: Any) -> "Preprocessing":
        """The inverse of `dataclasses.asdict`, also after a trip through JSON."""
        return from_settings(cls, values, "preprocessing")

    @classmethod
    def fit(
        cls,
        split: Split,
        size: int | None = None,
        crop_fraction: float = 1.0,
        interpolation: str = "bilinear",
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> "Preprocessing":
        """Settings that suit `split`. What is not given is measured on a fixed sample of it."""
        if not len(split):
            raise InputError("The split has no images to measure. Give one with images.")
        order = np.random.default_rng(0).permutation(len(split))
        if size is None:
            sides = [min(read_image(*split.fetch(i), DEFAULT_SIZE_CAP).size) for i in order[:SAMPLED]]
            size = min(int(np.median(sides)), DEFAULT_SIZE_CAP)
        if given := mean or std:
            channels = len(given)
        else:
            channels = 1 if len(split) <= GREY_CHECKED and all(is_grey(*split.fetch(i)) for i in order) else 3
        centre, spread = tuple(mean or [0] * channels), tuple(std or [1] * channels)
        plain = cls(size, channels, centre, spread, crop_fraction, interpolation)
        if mean and std:
            return plain
        images = (plain.centre(*split.fetch(i)).reshape(-1, channels) / 255 for i in order[:SAMPLED])
        first, second = np.mean([(image.mean(0), (image**2).mean(0)) for image in images], axis=0)
        deviation = np.sqrt(np.maximum(second - first**2, 255**-2))  # a blank channel must not divide by zero
        return replace(plain, mean=tuple(mean or first.round(4)), std=tuple(std or deviation.round(4)))

    @property
    def short_side(self) -> int:
        """The length in pixels that the short side is scaled to before cropping."""
        return int(self.size / self.crop_fraction)

    def load(self, path: str | Path) -> torch.Tensor:
        """One file as float32 `[C,H,W]`, exactly as evaluation batches give it."""
        return self.normalise(self.centre(Path(path), str(path))[None])[0]

    def centre(self, source: ImageSource, name: str) -> np.ndarray:
        """The central crop as uint8 `[size,size,C]`, with torchvision's rounding of sides and offsets."""
        shape = (self.size, self.size, self.channels)
        if isinstance(source, np.ndarray) and source.shape == shape and self.short_side == self.size:
            return source  # a trip through Pillow would add seconds to loading CIFAR, and change nothing
        image = read_image(source, name, self.short_side)
        edges = []
        for side in image.size:
            scaled = int(self.short_side * side / min(image.size))
            start = round((scaled - self.size) / 2)
            edges.append((start * side / scaled, (start + self.size) * side / scaled))
        (left, right), (top, bottom) = edges
        return self.resize(image, self.size, (left, top, right, bottom))

    def resize(self, image: Image.Image, side: int, box: tuple[float, ...] | None = None) -> np.ndarray:
        """All of `image`, or its `box` (left, top, right, bottom in pixels), as uint8 `[side,side,C]`."""
        image = image.resize((side, side), Image.Resampling[self.interpolation.upper()], box)  # type: ignore[arg-type]
        return np.asarray(image.convert("L" if self.channels == 1 else "RGB")).reshape(side, side, -1)

    def normalise(self, pixels: np.ndarray) -> torch.Tensor:
        """uint8 `[B,H,W,C]` to float32 `[B,C,H,W]`, channels-last."""
        # Whole rows at a time, as broadcasting over three channels defeats vectorisation.
        mean, std = (np.tile(np.array(values, np.float32), self.size) for values in (self.mean, self.std))
        rows = pixels.reshape(-1, len(mean)).astype(np.float32)
        rows -= 255 * mean
        rows /= 255 * std
        return torch.from_numpy(rows).view(pixels.shape).permute(0, 3, 1, 2)


IMAGENET = Preprocessing(224, 3, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 0.875)
