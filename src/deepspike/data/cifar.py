"""CIFAR-10 and CIFAR-100 as their authors distribute them: python or binary, packed or not."""

import io
import pickle
import tarfile
from pathlib import Path
from typing import Any

import numpy as np

from deepspike.data.splits import Dataset, PixelStore, Split
from deepspike.errors import InputError, some_of

PIXELS = 3 * 32 * 32
# Each version's file of class names, its training files, and its test file.
VERSIONS = {
    "batches.meta": ([f"data_batch_{n}" for n in range(1, 6)], "test_batch"),
    "batches.meta.txt": ([f"data_batch_{n}.bin" for n in range(1, 6)], "test_batch.bin"),
    "meta": (["train"], "test"),
    "fine_label_names.txt": (["train.bin"], "test.bin"),
}
FILES = {name for meta, (train, test) in VERSIONS.items() for name in (meta, *train, test)}
ARCHIVES = (".tar.gz", ".tgz", ".tar")


class _ArrayUnpickler(pickle.Unpickler):
    """Builds arrays and plain containers only, since a free pickle can run any code."""

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}".replace("numpy.core.", "numpy._core.")
        arrays = ("ndarray", "dtype", "_core.multiarray._reconstruct", "_core.numeric._frombuffer")
        if path not in ("_codecs.encode", *(f"numpy.{part}" for part in arrays)):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(path.removesuffix(f".{name}"), name)


def find_cifar(path: Path) -> Path | None:
    """The CIFAR folder or archive that `path` is, or that it holds as torchvision's root does."""
    if _is_cifar(path):
        return path
    found = [child for child in sorted(path.glob("cifar-10*"), key=Path.is_file) if _is_cifar(child)]
    if len({child.name.startswith("cifar-100") for child in found}) > 1:
        raise InputError(f"{path} holds both CIFAR-10 and CIFAR-100. Give one: {some_of([*map(str, found)])}.")
    return found[0] if found else None


def read_cifar(path: Path) -> Dataset:
    """The train and test splits. CIFAR-100 gets its 100 fine labels."""
    name = "the archive"
    try:
        files = _contents(path)
        meta = next((meta for meta, (train, test) in VERSIONS.items() if {meta, *train, test} & {*files}), None)
        if meta is None:
            raise InputError(f"{path} is not a CIFAR archive. Unpack it, and give the folder.")
        train, test = VERSIONS[meta]
        if missing := [name for name in (meta, *train, test) if name not in files]:
            raise InputError(f"{path} lacks {some_of(missing)}. Download CIFAR again.")
        name = meta
        if meta.endswith(".txt"):
            classes = files[meta].decode("utf-8-sig").split()
        else:
            classes = list(_unpickle(files[meta])["label_names"])
        splits = {}
        for key, names in ("train", train), ("test", [test]):
            parts = []
            for name in names:
                parts.append(_records(files.pop(name), name, len(classes)))
            pixels, labels = (np.concatenate(column) for column in zip(*parts, strict=True))
            splits[key] = Split.whole(PixelStore(pixels), labels, classes)
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise any type
        reason = str(error).partition("\n")[0].rstrip(":.")
        raise InputError(f"Cannot read {name} at {path}: {reason}. Download CIFAR again.") from error
    return Dataset(classes, splits)


def _is_cifar(path: Path) -> bool:
    if path.is_file():
        return path.name.lower().endswith(ARCHIVES)
    return sum((path / name).is_file() for name in FILES) > 1


def _contents(path: Path) -> dict[str, bytes]:
    if path.is_dir():
        return {name: (path / name).read_bytes() for name in FILES if (path / name).is_file()}
    with tarfile.open(path) as archive:
        members = (member for member in archive if member.isfile() and Path(member.name).name in FILES)
        return {Path(m.name).name: stream.read() for m in members if (stream := archive.extractfile(m))}


def _unpickle(content: bytes) -> dict[str, Any]:
    """CIFAR-100 says "fine_labels" where CIFAR-10 says "labels", so the prefix is dropped."""
    fields = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
    return {key.removeprefix("fine_"): value for key, value in fields.items()}


def _records(content: bytes, name: str, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Pixels `[N,32,32,3]` and labels `[N]` from one file."""
    if name.endswith(".bin"):
        label_bytes = 1 if "batch" in name else 2  # CIFAR-100 puts a coarse label before the fine one
        rows = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + PIXELS)
        planes, labels = rows[:, label_bytes:], rows[:, label_bytes - 1]
    else:
        fields = _unpickle(content)
        planes, labels = np.asarray(fields["data"], np.uint8), np.asarray(fields["labels"], np.int64)
    if not len(labels) or labels.min() < 0 or labels.max() >= classes:
        raise ValueError(f"its labels do not fit {classes} classes")
    return planes.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1), labels
