"""Class folders: `[<split>/]<class>/**/<image>`."""

import os
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deepspike.data.images import IMAGES, FileKind, ImageSource, UnreadableImageError, read_image, scan, walk
from deepspike.data.splits import SPLIT_NAMES, UNLABELLED, Dataset, Split, class_names, listed_classes, nfc
from deepspike.errors import InputError, some_of

_KEY_BYTES = 8192
"""A file is known by its size and by this much from its middle, so renaming it changes nothing."""
_SECONDS_TO_SEEK_FAULTS = 10


def file_key(path: Path) -> str:
    if not path.exists():
        return ""  # a dead link, which decoding will name
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(0, size - _KEY_BYTES) // 2)
        return f"{size}:{zlib.crc32(file.read(_KEY_BYTES)):08x}"


@dataclass(frozen=True, eq=False)
class FileStore:
    """Image files under `root`. Their paths are one array, as each worker would end up copying a list."""

    root: Path
    paths: np.ndarray

    def fetch(self, row: int) -> tuple[ImageSource, str]:
        path = self.root / os.fsdecode(self.paths[row])
        return path, str(path)

    def key(self, row: int) -> str:
        return file_key(self.root / os.fsdecode(self.paths[row]))


@contextmanager
def naming_other_faults(split: Split) -> Iterator[None]:
    """If one of a folder's images proves unreadable, name others too, so that they are not found one run at a time."""
    try:
        yield
    except UnreadableImageError as error:
        others, deadline = [], time.monotonic() + _SECONDS_TO_SEEK_FAULTS
        for row in range(len(split.store.paths) if isinstance(split.store, FileStore) else 0):
            source, name = split.store.fetch(row)
            try:
                read_image(source, name, 1)
            except UnreadableImageError as fault:
                others += [name] if fault.args != error.args else []
            if time.monotonic() > deadline:
                break
        if not others:
            raise
        raise UnreadableImageError(f"{error} These cannot be read either: {some_of(others, 20)}.") from error


def read_folders(root: Path, kind: FileKind = IMAGES) -> Dataset:
    """Class folders directly under `root`, or under its split folders."""
    folders = _split_folders(root, kind)
    if not folders:
        absolute = Path(os.path.abspath(root))  # noqa: PTH100 (`resolve` would follow a linked split away)
        role = SPLIT_NAMES.get(absolute.name.lower())
        listed = listed_classes(root, absolute.parent) if role else listed_classes(root)
        return Dataset.matched({"all": _read_split(root, role or "train", kind)}, listed, root)
    listed = listed_classes(root)
    if "test" in folders and len(folders) > 1:
        # Competitions ship test images unlabelled: flat, or in one folder such as test/images.
        inside = [nfc(child.name) for child in scan(folders["test"])[0]]
        known = listed or [nfc(c.name) for key in folders if key != "test" for c in scan(folders[key])[0]]
        if len(inside) < 2 and not set(inside) & set(known):
            del folders["test"]
    return Dataset.matched({key: _read_split(folder, key, kind) for key, folder in folders.items()}, listed, root)


def every_image(folder: Path) -> Split:
    """The images at any depth under `folder`, without labels."""
    paths = np.array([os.fsencode(name) for name in walk(folder)], bytes)
    if not len(paths):
        raise InputError(f"{folder} holds no images. Give a folder of JPEG, PNG or similar files.")
    return Split.whole(FileStore(folder, paths), np.zeros(len(paths)), UNLABELLED)


def read_unlabelled(root: Path) -> Dataset:
    """Every image under `root`, or under each of its split folders."""
    folders = _split_folders(root) or {"all": root}
    return Dataset(UNLABELLED, {key: every_image(folder) for key, folder in folders.items()})


def _split_folders(root: Path, kind: FileKind = IMAGES) -> dict[str, Path]:
    children = scan(root)[0]
    splits: dict[str, Path] = {}
    for child in children:
        if (key := SPLIT_NAMES.get(child.name.lower())) and splits.setdefault(key, child) != child:
            raise InputError(f"{splits[key]} and {child} could both be the {key} split. Keep one.")
    # Kaggle's training_set and seg_test, say, would otherwise pass for two classes.
    lookalikes = [
        child.name
        for child in children
        if child not in splits.values()
        and SPLIT_NAMES.keys() & re.split("[^a-z]", child.name.lower())
        and scan(child)[0]
    ]
    if len(splits) < 2 and len(splits) + len(lookalikes) > 1:
        raise InputError(
            f"In {root}, {some_of(lookalikes)} could be splits or classes. Rename splits to train, val and test, "
            "or name classes without those words."
        )
    if len(splits) == 1:
        (only,) = splits.values()
        if others := [child.name for child in children if child != only and any(walk(child, kind))]:
            if not scan(only)[0]:
                return {}  # a class that happens to be called "train"
            raise InputError(
                f"{only} looks like a split, but the folders beside it look like classes: {some_of(others)}. "
                f"If it is a split, give {only} itself or move the others away; if a class, rename it."
            )
    return splits


def _read_split(folder: Path, role: str, kind: FileKind) -> Split:
    children, loose = scan(folder, kind)
    if loose:
        raise InputError(
            f"{folder} holds {kind.noun} outside any class folder: {some_of(loose)}. "
            "Move each into a folder named after its class."
        )
    paths = [np.array([os.fsencode(f"{c.name}/{name}") for name in walk(c, kind)], bytes) for c in children]
    counts = [len(found) for found in paths]
    if not any(counts):
        raise InputError(f"{folder} holds no {kind.noun}. Expected one folder of {kind.noun} for each class.")
    if role == "train" and not all(counts):
        empty = [child.name for child, count in zip(children, counts, strict=True) if not count]
        raise InputError(
            f"{folder} has class folders with no {kind.noun}: {some_of(empty)}. Add some, or remove the folders."
        )
    inner, direct = scan(children[0], kind)
    if len(children) == 1 and len(inner) > 1 and not direct:
        raise InputError(f"{folder} holds only one folder, so the classes seem to be deeper. Give {children[0]}.")
    if sum(child.name.lower() in SPLIT_NAMES for child in inner) > 1:
        raise InputError(
            f"{children[0]} holds split folders. If it is a data set, give it instead; "
            "if it is a class, arrange the folders as <split>/<class>."
        )
    classes = class_names((child.name for child in children), folder)
    labels = np.repeat(np.arange(len(counts)), counts)
    return Split.whole(FileStore(folder, np.concatenate(paths)), labels, classes).relabel(sorted(classes))
