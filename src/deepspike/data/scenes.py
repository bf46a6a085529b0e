"""Images with boxes or masks, and how such an image, of any shape, becomes a model's input."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image

from deepspike.data.folders import file_key
from deepspike.data.images import opened_image, read_image
from deepspike.data.preprocessing import IMAGENET, Preprocessing
from deepspike.data.splits import SPLIT_NAMES, Split, nfc
from deepspike.errors import InputError, from_settings, require_count, some_of

IGNORED = -1
"""The label of a pixel that neither trains nor scores."""

Size = tuple[int, int]
"""Width and height in pixels, in Pillow's order."""


class Scene(NamedTuple):
    """An image, its upright size, and its `truth`: the path of its mask, or its objects."""

    path: Path
    size: Size
    truth: Any = None


@dataclass(frozen=True, eq=False)
class SceneStore:
    """The scenes whose images lie under `root`.

    `names` has the class that each label in their truths stands for, and `found` a file for each label that occurs.
    """

    root: Path
    scenes: list[Scene]
    names: dict[int, str | None]
    found: dict[int, Path]

    def fetch(self, row: int) -> tuple[Path, str]:
        return self.scenes[row].path, str(self.scenes[row].path)

    def key(self, row: int) -> str:
        return file_key(self.scenes[row].path)

    def classes(self, ignore_index: int = -1) -> list[str]:
        """The names in order, but for that of the label `ignore_index`."""
        return [name for label, name in self.names.items() if name is not None and label != ignore_index]

    def lookup(self, classes: list[str], ignore_index: int = -1) -> np.ndarray:
        """For each label, its place in `classes` by name, or `IGNORED`."""
        position = {nfc(name): index for index, name in enumerate(classes)}
        table = np.full(max(self.found) + 1, IGNORED)
        for label, file in self.found.items():
            if label == ignore_index or self.names.get(label, "") is None:
                continue
            if label not in self.names:
                raise InputError(
                    f"{file} has the label {label}, but the list of classes ends at {max(self.names)}. Correct the "
                    f"mask or the list; if it marks unlabelled pixels, train with --task-options ignore_index={label}."
                )
            if (name := self.names[label]) not in position:
                raise InputError(
                    f"{file} has the class {name!r}, which the model lacks: its classes, from its train split, are "
                    f"{some_of(classes)}. Rename or remove it."
                )
            table[label] = position[name]
        if (table == IGNORED).all():
            raise InputError(f"Nothing is labelled in the masks for {self.root}. Check them, and ignore_index.")
        return table


class SceneSplits(Mapping[str, Split]):
    """Keyed "train", "val" and "test", or only "all". Each is read and checked on first use. All `labels` are 0."""

    def __init__(self, readers: Mapping[str, Callable[[], SceneStore]]) -> None:
        self._readers = {key: cache(read) for key, read in readers.items()}

    def __getitem__(self, key: str) -> Split:
        store = self._readers[key]()
        return Split.whole(store, np.zeros(len(store.scenes)), store.classes())

    def __contains__(self, key: object) -> bool:
        return key in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def store_of(split: Split) -> SceneStore:
    if not isinstance(split.store, SceneStore):
        raise InputError("This split has no boxes or masks. Open the data with find_coco or find_masks.")
    return split.store


def split_named(name: str) -> str | None:
    """The split that a file or folder is named for, as in `val`, `Training` or `instances_val2017.json`."""
    words = "".join(letter if letter.isalpha() else " " for letter in name.lower()).split()
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)


def upright_size(path: Path) -> Size:
    """An image's size once its EXIF orientation is applied, from its header."""
    with opened_image(path, str(path)) as image:
        width, height = image.size
        return (height, width) if image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8) else (width, height)


def in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """`function` of each item. The first error ends the rest."""
    pool = ThreadPoolExecutor()
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class Scaling:
    """Scale the whole image until its short side is `size` or its long side `longest`, then normalise.

    `mean` and `std` are on a scale where white is 1. `ignore_index` is the value of unlabelled pixels in masks.
    """

    size: int
    longest: int
    channels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    ignore_index: int = 255

    def __post_init__(self) -> None:
        checked = Preprocessing(self.size, self.channels, self.mean, self.std)
        require_count(self.longest, "The longest side", least=self.size, most=2**15)
        require_count(self.ignore_index, "ignore_index", least=-1)
        object.__setattr__(self, "mean", checked.mean)
        object.__setattr__(self, "std", checked.std)

    @classmethod
    def from_dict(cls, values: Any) -> "Scaling":
        """The inverse of `dataclasses.asdict`, also after a trip through JSON."""
        if isinstance(values, dict):  # an imported model's settings include those of ImageNet's central crop
            values = {name: value for name, value in values.items() if name not in ("crop_fraction", "interpolation")}
        return from_settings(cls, values, "preprocessing")

    @classmethod
    def fit(cls, split: Split, size: int = 0, longest: int = 0, imagenet: bool = False) -> "Scaling":
        """Settings that suit `split`. A `size` of 0 is its own, up to 256; a `longest` of 0 is four sizes."""
        size = size or min(256, int(np.median([min(scene.size) for scene in store_of(split).scenes])))
        measured = IMAGENET if imagenet else Preprocessing.fit(split, min(size, 64))
        return cls(size, longest or 4 * size, measured.channels, measured.mean, measured.std)

    def scaled(self, size: Sequence[float], zoom: float = 1.0) -> Size:
        """What an image of `size` is scaled to, times `zoom`."""
        factor = zoom * min(self.size / min(size), self.longest / max(size))
        return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))

    def read(self, scene: Scene, size: Size, box: Sequence[float] | None = None) -> Image.Image:
        """The scene's image, or its `box` (left, top, right, bottom in its own pixels), at `size`."""
        left, top, right, bottom = box or (0, 0, *scene.size)
        scale = max(size[0] / (right - left), size[1] / (bottom - top))
        image = read_image(scene.path, str(scene.path), max(1, scale * min(scene.size) / 2))
        x, y = image.width / scene.size[0], image.height / scene.size[1]  # a JPEG may have shrunk in decoding
        inside = left * x, top * y, min(right * x, image.width), min(bottom * y, image.height)
        return image.resize(size, Image.Resampling.BILINEAR, inside).convert("L" if self.channels == 1 else "RGB")

    def batch(self, images: Sequence[Image.Image], size: Size | None = None) -> torch.Tensor:
        """float32 `[B,C,H,W]`, channels-last. Images under `size` are padded with the mean, below and to the right."""
        width, height = size or images[0].size
        pixels = np.zeros((len(images), height, width * self.channels), np.float32)
        for slot, image in zip(pixels, images, strict=True):
            mean, std = (np.tile(np.float32(255) * np.array(v, np.float32), image.width) for v in (self.mean, self.std))
            slot[: image.height, : len(mean)] = (np.asarray(image).reshape(image.height, -1) - mean) / std
        return torch.from_numpy(pixels).unflatten(2, (-1, self.channels)).permute(0, 3, 1, 2)
