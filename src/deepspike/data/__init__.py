"""Labelled images: reading them from disk, and turning them into batches."""

from deepspike.data.augmentation import Augmentation
from deepspike.data.batches import Batches
from deepspike.data.clips import ClipBatches
from deepspike.data.images import list_images
from deepspike.data.loading import Loader
from deepspike.data.preprocessing import IMAGENET, Preprocessing
from deepspike.data.recording_files import holds_recordings
from deepspike.data.recording_sets import open_recordings
from deepspike.data.sources import open_dataset
from deepspike.data.splits import Dataset, Split

__all__ = [
    "IMAGENET",
    "Augmentation",
    "Batches",
    "ClipBatches",
    "Dataset",
    "Loader",
    "Preprocessing",
    "Split",
    "holds_recordings",
    "list_images",
    "open_dataset",
    "open_recordings",
]
