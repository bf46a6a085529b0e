"""Batches of images with their boxes or masks, and the augmentation that moves both together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from deepspike.data.coco import pycocotools, run_lengths
from deepspike.data.loading import AUGMENT, Batch, Loader
from deepspike.data.masks import read_mask
from deepspike.data.scenes import IGNORED, Scaling, Scene, Size, store_of
from deepspike.data.splits import Split
from deepspike.errors import InputError

_LUMA = np.array([0.299, 0.587, 0.114])
_LEAST_SIDE = 2
"""A box narrower than this many input pixels is not trained on."""
_LEAST_VISIBLE = 0.25
"""Nor is one of which a crop leaves less than this share."""
_CROP_TRIES = 10


class View(NamedTuple):
    """The part of an image inside `box` (left, top, right, bottom), at `size`, then perhaps mirrored in x and in y."""

    box: tuple[float, float, float, float]
    size: Size
    mirrors: tuple[bool, bool] = (False, False)

    def mirror(self, image: Image.Image) -> Image.Image:
        ways = Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM
        for way, mirrored in zip(ways, self.mirrors, strict=True):
            image = image.transpose(way) if mirrored else image
        return image

    def of_labels(self, labels: np.ndarray) -> np.ndarray:
        """`labels` [H, W, ...] as seen in the view: each pixel takes the label under its centre."""
        for axis, side in (1, 0), (0, 1):
            start, end, count = self.box[side], self.box[side + 2], self.size[side]
            centres = (start + (np.arange(count) + 0.5) * (end - start) / count).astype(int)
            labels = labels.take(centres[::-1] if self.mirrors[side] else centres, axis, mode="clip")
        return labels

    def of_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """`boxes` [N, 4] in the view's pixels. They may reach outside it."""
        start, end = np.reshape(self.box, (2, 2))
        corners = (boxes.reshape(-1, 2, 2) - start) * self.size / (end - start)
        return np.sort(np.where(self.mirrors, self.size - corners, corners), 1).reshape(-1, 4)


@dataclass(frozen=True)
class SceneAugmentation:
    """In this order: half of the time, a crop to as little as `crop_area` of the image; scaling to between `zooms`
    times the size for evaluation; a `window` at a random place; mirrors; and `jitter` of the colours.

    The window is the "whole" image, a "square" of the scaling's size, or the "evaluated" size of that image.
    """

    crop_area: float = 1.0
    zooms: tuple[float, float] = (1.0, 1.0)
    window: str = "whole"
    flip: bool = False
    vertical_flip: bool = False
    jitter: float = 0.0

    def __post_init__(self) -> None:
        if not 0.01 <= self.crop_area <= 1:
            raise InputError(f"crop_area must be from 0.01 to 1, not {self.crop_area}.")
        if self.zooms[0] > self.zooms[1]:
            raise InputError(f"min_zoom ({self.zooms[0]}) must not be above max_zoom ({self.zooms[1]}).")

    def views(self, size: Size, scaling: Scaling, random: np.random.Generator) -> Iterator[tuple[View, Size]]:
        """Without end, views that differ in their window's place alone, each with the size to pad it to."""
        sides, start = np.array(size, float), np.zeros(2)
        if random.random() < 0.5:
            sides *= random.uniform(self.crop_area**0.5, 1, 2)
            start = random.random(2) * (size - sides)
        scaled = np.array(scaling.scaled(sides.tolist(), random.uniform(*self.zooms)))
        windows = {"whole": scaled, "square": (scaling.size,) * 2, "evaluated": scaling.scaled(size)}
        window: Any = tuple(np.asarray(windows[self.window]).tolist())
        shown = np.minimum(scaled, window)
        mirrors: Any = tuple((random.random(2) < [self.flip / 2, self.vertical_flip / 2]).tolist())
        while True:
            corner = random.integers(scaled - shown + 1)
            box = (start + np.stack([corner, corner + shown]) * sides / scaled).ravel()
            yield View(tuple(box.tolist()), tuple(shown.tolist()), mirrors), window

    def recolour(self, image: Image.Image, random: np.random.Generator) -> Image.Image:
        """Brightness, contrast, saturation and hue, each changed half of the time, as one affine map.

        A `jitter` of 1 is ±32 grey levels, ×0.5 to 1.5, ×0.5 to 1.5 and ±36°.
        """
        if not self.jitter:
            return image
        changes = self.jitter * random.uniform(-1, 1, 4) * random.integers(2, size=4)
        brightness, contrast, saturation, hue = changes * (32, 0.5, 0.5, np.pi / 5)
        grey, turn = np.tile(_LUMA, (3, 1)), np.cross(np.eye(3), np.full(3, 3**-0.5))
        colour = (np.eye(3) - grey) @ (np.cos(hue) * np.eye(3) + np.sin(hue) * turn)
        matrix = (1 + contrast) * np.c_[grey + (1 + saturation) * colour, np.full(3, brightness)]
        return image.convert("RGB").convert("RGB", tuple(matrix.ravel())).convert(image.mode)


Sample = tuple[View, Size, Any]
"""A view, the size to pad it to, and its target."""


@dataclass(frozen=True, eq=False)
class MaskTargets:
    """Labels, as int64 [B, H, W] to train on, or as a list of each image's own [H, W] to score against.

    A window is placed again, a few times, while one class has over `dominant_share` of its labelled pixels.
    """

    lookup: np.ndarray
    dominant_share: float = 1.0

    def truth(self, scene: Scene) -> torch.Tensor:
        return torch.from_numpy(self.lookup[read_mask(scene.truth)])

    def sample(self, scene: Scene, views: Iterator[tuple[View, Size]]) -> Sample:
        stored = read_mask(scene.truth)
        for _ in range(_CROP_TRIES):
            view, window = next(views)
            labels = self.lookup[view.of_labels(stored)]
            counts = np.bincount(labels[labels != IGNORED], minlength=1)
            if counts.max() <= self.dominant_share * counts.sum():
                break
        return view, window, labels

    def collate(self, targets: Sequence[np.ndarray], size: Size) -> torch.Tensor:
        batch = np.full((len(targets), size[1], size[0]), IGNORED)
        for slot, labels in zip(batch, targets, strict=True):
            slot[: labels.shape[0], : labels.shape[1]] = labels
        return torch.from_numpy(batch)


@dataclass(frozen=True, eq=False)
class BoxTargets:
    """A list of the detector's targets to train on, each with its image's `size`.

    To score against, each is the `scene`, its objects' `labels` as the model's classes, and whether `masks` count.
    """

    lookup: np.ndarray
    masks: bool

    def truth(self, scene: Scene) -> dict[str, Any]:
        return {"scene": scene, "labels": self.lookup[scene.truth.labels], "masks": self.masks}

    def sample(self, scene: Scene, views: Iterator[tuple[View, Size]]) -> Sample:
        (view, window), objects = next(views), scene.truth
        whole = view.of_boxes(objects.boxes)
        boxes = whole.clip(0, view.size * 2)
        sides, crowds = boxes[:, 2:] - boxes[:, :2], objects.crowds
        visible = sides.prod(1) >= _LEAST_VISIBLE * (whole[:, 2:] - whole[:, :2]).prod(1)
        kept = (sides.min(1) >= _LEAST_SIDE) & visible & ~crowds
        target = {
            "boxes": boxes[kept].astype(np.float32),
            "labels": self.lookup[objects.labels[kept]],
            "crowds": boxes[crowds].astype(np.float32),
            "size": np.array(view.size[::-1]),
        }
        if self.masks:
            decode = pycocotools("mask").decode
            masks = [view.of_labels(decode(run_lengths(scene, index))) for index in np.flatnonzero(kept).tolist()]
            target["masks"] = np.array(masks, np.uint8).reshape(-1, *view.size[::-1])
        return view, window, {key: torch.from_numpy(value) for key, value in target.items()}

    def collate(self, targets: Sequence[dict[str, torch.Tensor]], size: Size) -> list[dict[str, torch.Tensor]]:
        return list(targets)


class SceneBatches(Loader):
    """Images `[B,C,H,W]`, and what `targets` makes of their truths. `loading` holds the keywords of `Loader`.

    For evaluation, only images of one size share a batch, as padding would change what attention sees.
    """

    def __init__(
        self,
        split: Split,
        scaling: Scaling,
        targets: MaskTargets | BoxTargets,
        batch_size: int,
        *,
        augmentation: SceneAugmentation | None = None,
        **loading: Any,
    ) -> None:
        super().__init__(batch_size, augmentation, **loading)
        self.scenes = [store_of(split).scenes[row] for row in split.rows[self._take(len(split), "images")]]
        self.scaling, self.targets = scaling, targets
        if scaling.size <= 256 and not self.pin_memory:  # small images are a small share of a CPU's step
            self._spare_the_workers()

    def _evaluation_steps(self) -> list[list[int]]:
        def size(index: int) -> Size:
            return self.scaling.scaled(self.scenes[index].size)

        groups = [list(group) for _, group in groupby(sorted(range(len(self.scenes)), key=size), size)]
        return [group[i : i + self.batch_size] for group in groups for i in range(0, len(group), self.batch_size)]

    def _batch(self, epoch: int, step: int, indices: np.ndarray) -> Batch:
        if self.augmentation is not None:
            return self._training_batch(self.augmentation, epoch, indices)
        scenes = [self.scenes[index] for index in indices]
        images = [self.scaling.read(scene, self.scaling.scaled(scene.size)) for scene in scenes]
        return self.scaling.batch(images), [self.targets.truth(scene) for scene in scenes]

    def _training_batch(self, augmentation: SceneAugmentation, epoch: int, indices: np.ndarray) -> Batch:
        images, windows, targets = [], [], []
        for index in indices:
            scene, random = self.scenes[index], np.random.default_rng([self.seed, AUGMENT, epoch, index])
            view, window, target = self.targets.sample(scene, augmentation.views(scene.size, self.scaling, random))
            images.append(augmentation.recolour(view.mirror(self.scaling.read(scene, view.size, view.box)), random))
            windows.append(window)
            targets.append(target)
        size = tuple(np.max(windows, 0).tolist())
        return self.scaling.batch(images, size), self.targets.collate(targets, size)
