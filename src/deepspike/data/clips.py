"""Batches of clips of frames, for training and evaluation."""

from typing import Any

import numpy as np
import torch

from deepspike.data.clip_cache import ClipCache
from deepspike.data.loading import AUGMENT, Batch, Loader
from deepspike.data.recordings import RecordingSplit
from deepspike.data.splits import Split
from deepspike.errors import InputError
from deepspike.events import ClipAugmentation, Framing

_WORTH_A_WORKER = 1 << 22
"""Counts in a batch. Handing a smaller one over would cost more than making it."""


class ClipBatches(Loader):
    """Event counts as float32 `[B,T,2,H,W]`, with labels as int64 `[B]`. `loading` holds the keywords of `Loader`."""

    def __init__(
        self,
        split: Split,
        framing: Framing,
        batch_size: int,
        *,
        augmentation: ClipAugmentation | None = None,
        **loading: Any,
    ) -> None:
        if not isinstance(split, RecordingSplit):
            raise InputError("ClipBatches takes a split from open_recordings. For images, use Batches.")
        super().__init__(batch_size, augmentation, **loading)
        self.cache = ClipCache.of(split.store, framing, self.workers)
        label_of_row = np.full(len(split.store.paths), -1)
        label_of_row[split.rows] = split.labels
        self.labels = label_of_row[self.cache.rows]
        clips = np.flatnonzero(self.labels >= 0)
        self.clips = clips[self._take(len(clips), "clips")]
        if self.batch_size * framing.time_steps * 2 * np.prod(framing.size) < _WORTH_A_WORKER:
            self._spare_the_workers()

    def check_files(self) -> None:
        """Every file was read when the cache was made."""

    def _batch(self, epoch: int, step: int, indices: np.ndarray) -> Batch:
        chosen = self.clips[indices]
        clips = torch.from_numpy(np.stack([self.cache.clip(number) for number in chosen], dtype=np.float32))
        if self.augmentation is not None:
            clips = self.augmentation(clips, np.random.default_rng([self.seed, AUGMENT, epoch, step, self.rank]))
        return clips, torch.from_numpy(self.labels[chosen])
