"""Batches of labelled images, from memory or streamed from disk."""

from typing import Any

import numpy as np
import torch

from deepspike.data.augmentation import DICE, Augmentation, resample
from deepspike.data.folders import naming_other_faults
from deepspike.data.images import read_image
from deepspike.data.loading import AUGMENT, MIRROR, Batch, Loader, run_jobs
from deepspike.data.preprocessing import Preprocessing
from deepspike.data.splits import PixelStore, Split

MEMORY_BUDGET = 1 << 30
"""A split whose decoded uint8 pixels fit in this many bytes is decoded once and held."""
CHUNK = 128
"""Images in each job of that decoding."""


class Batches(Loader):
    """Images as normalised, channels-last float32 `[B,C,H,W]`, with labels as int64 `[B]`.

    `loading` holds the keywords of `Loader`. Joined over ranks, training batches are those of one process with
    `batch_size * world_size`. Evaluation batches are in order.
    """

    def __init__(
        self,
        split: Split,
        preprocessing: Preprocessing,
        batch_size: int,
        *,
        augmentation: Augmentation | None = None,
        **loading: Any,
    ) -> None:
        super().__init__(batch_size, augmentation, **loading)
        self.split, self.preprocessing = split.subset(self._take(len(split), "images")), preprocessing
        self._crops = augmentation is not None and augmentation.crop_area < 1
        # Alternating flips: Jordan (2024), "94% on CIFAR-10 in 3.29 Seconds on a Single GPU".
        self._mirrored_first = np.random.default_rng([self.seed, MIRROR]).integers(2, size=len(self.split))
        self._held: tuple[np.ndarray, np.ndarray] | None = None
        if len(self.split):
            self.split.fetch(0)  # a store that has to unpack does so here, and not once in each worker
        side = preprocessing.short_side if self._crops else preprocessing.size
        if len(self.split) * side**2 * preprocessing.channels <= MEMORY_BUDGET:
            with naming_other_faults(split):
                self._held = self._decode_all(side)
            if not (augmentation and augmentation.policy):
                self._spare_the_workers()

    def check_files(self) -> None:
        if self._held is None:  # a held split was read on construction
            with naming_other_faults(self.split):
                super().check_files()

    def _batch(self, epoch: int, step: int, indices: np.ndarray) -> Batch:
        augmentation, labels = self.augmentation, torch.from_numpy(self.split.labels[indices])
        if augmentation is None:
            return self.preprocessing.normalise(self._centres(indices)), labels
        shape = self.world_size, self.batch_size, DICE
        dice = np.random.default_rng([self.seed, AUGMENT, epoch, step]).random(shape)[self.rank]
        pixels = self._random_crops(augmentation, indices, dice) if self._crops else self._centres(indices)
        return augmentation.apply(pixels, self._mirrored_first[indices] != epoch % 2, dice, self.preprocessing), labels

    def _centres(self, indices: np.ndarray) -> np.ndarray:
        if self._held:
            return self._held[0][indices]
        return np.stack([self.preprocessing.centre(*self.split.fetch(index)) for index in indices])

    def _random_crops(self, augmentation: Augmentation, indices: np.ndarray, dice: np.ndarray) -> np.ndarray:
        size = self.preprocessing.size
        if self._held:
            pixels, aspects = (array[indices] for array in self._held)
            return resample(pixels, augmentation.crop_boxes(aspects, dice), size, self.preprocessing.interpolation)
        crops = []
        for index, throw in zip(indices, dice, strict=True):
            image = read_image(*self.split.fetch(index), size / augmentation.crop_area**0.5)
            (box,) = augmentation.crop_boxes(np.array([image.width / image.height]), throw[None])
            crops.append(self.preprocessing.resize(image, size, tuple(box * (image.size * 2))))
        return np.stack(crops)

    def _decode_all(self, side: int) -> tuple[np.ndarray, np.ndarray]:
        """Pixels `[N,side,side,C]`, and each image's width / height for random crops."""
        count = len(self.split)
        pixels, aspects = (np.empty((count, side, side, self.preprocessing.channels), np.uint8), np.empty(count))
        workers = 0 if isinstance(self.split.store, PixelStore) else self.workers
        for job, chunk in enumerate(run_jobs(self._decode_chunk, -(-count // CHUNK), workers)):
            pixels[job * CHUNK : (job + 1) * CHUNK], aspects[job * CHUNK : (job + 1) * CHUNK] = chunk
        return pixels, aspects

    def _decode_chunk(self, job: int) -> tuple[np.ndarray, np.ndarray]:
        indices = np.arange(job * CHUNK, min((job + 1) * CHUNK, len(self.split)))
        if not self._crops:
            return self._centres(indices), np.ones(len(indices))
        # Random crops need the whole picture, so it is squeezed into a square, and the crop undoes that.
        side = self.preprocessing.short_side
        images = (read_image(*self.split.fetch(index), side) for index in indices)
        decoded = [(self.preprocessing.resize(image, side), image.width / image.height) for image in images]
        return np.stack([pixels for pixels, _ in decoded]), np.array([aspect for _, aspect in decoded])
