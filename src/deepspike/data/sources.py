"""Recognising what kind of data set a source is."""

from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from deepspike.data.cifar import find_cifar, read_cifar
from deepspike.data.folders import read_folders, read_unlabelled
from deepspike.data.parquet import find_parquet, read_parquet
from deepspike.data.splits import UNLABELLED, Dataset, PixelStore, Split
from deepspike.errors import InputError

KINDS = "Give 'digits', a folder of class folders, parquet files, or a CIFAR folder or archive."


def open_dataset(source: str | Path, labelled: bool = True) -> Dataset:
    """Open the string "digits" or a path. Reads labels and file names, but decodes no image.

    Unless `labelled`, any folder of images will do, and every sample is of the one class "image".
    """
    dataset = _open(source, labelled)
    if labelled:
        return dataset
    splits = {name: Split(s.store, s.rows, np.zeros_like(s.rows), UNLABELLED) for name, s in dataset.splits.items()}
    return Dataset(UNLABELLED, splits)


def _open(source: str | Path, labelled: bool) -> Dataset:
    if source == "digits":
        return _digits()
    path = Path(source).expanduser()
    try:
        if not source or not path.exists():
            raise InputError(f"There is no data at '{source}'. {KINDS}")
        if cifar := find_cifar(path):
            return read_cifar(cifar)
        if files := find_parquet(path):
            return read_parquet(path, files, labelled)
        if not path.is_dir():
            is_archive = path.name.lower().endswith((".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".7z", ".rar"))
            raise InputError(f"{path} is not a data set. {'Unpack it, and give the folder.' if is_archive else KINDS}")
        return read_folders(path) if labelled else read_unlabelled(path)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error


def _digits() -> Dataset:
    # Importing scikit-learn takes far longer than reading its file: 64 values from 0 to 16, then the label.
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(file), delimiter=",")
    pixels = np.rint(table[:, :64] * (255 / 16)).astype(np.uint8).reshape(-1, 8, 8)
    classes = [str(digit) for digit in range(10)]
    train, test = Split.whole(PixelStore(pixels), table[:, 64], classes).hold_out(0.2, seed=0)
    return Dataset(classes, {"train": train, "test": test})
