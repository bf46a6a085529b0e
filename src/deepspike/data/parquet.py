"""Parquet files as Hugging Face publishes them: a column of encoded images and a column of labels."""

import hashlib
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock

from deepspike.data.images import ImageSource, is_visible
from deepspike.data.splits import SPLIT_NAMES, UNLABELLED, Dataset, Split, class_names, listed_classes, nfc
from deepspike.errors import InputError, some_of
from deepspike.files import cache_folder

LABEL_COLUMNS = ("label", "labels", "fine_label")
HELD_BYTES = 256 << 20
"""A split whose files are larger than this is unpacked to disk instead of memory."""


@dataclass(eq=False)
class ParquetStore:
    """The images of one split. `starts` is the first row of each file, then the number of rows.

    Parquet reads a whole row group to reach one row, and shuffling only nearby rows would mix a set that is
    sorted by class badly. So on first use the encoded images are copied end to end, followed by an index.
    """

    files: list[Path]
    starts: np.ndarray

    def fetch(self, row: int) -> tuple[ImageSource, str]:
        packed, index = self._unpacked
        with _reader(packed) as stream:
            stream.seek(index[row, 0])
            encoded = stream.read(index[row, 1])
        shard = self.starts.searchsorted(row, "right") - 1
        return io.BytesIO(encoded), f"in row {row - self.starts[shard]} of {self.files[shard]}"

    def key(self, row: int) -> str:
        return f"{row}:{self._unpacked[1][row, 2]:08x}"

    @cached_property
    def _unpacked(self) -> tuple[bytes | Path, np.ndarray]:
        """The copy, and each row's offset, length and checksum as int64 `[N,3]`."""
        packed: bytes | Path
        if sum(file.stat().st_size for file in self.files) > HELD_BYTES:
            packed = self._cache_file()
        else:
            self._write(buffer := io.BytesIO())
            packed = buffer.getvalue()
        with _reader(packed) as stream:
            stream.seek(-24 * int(self.starts[-1]), os.SEEK_END)
            return packed, np.frombuffer(stream.read(), np.int64).reshape(-1, 3)

    def _cache_file(self) -> Path:
        stamp = repr([(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in self.files])
        folder = cache_folder("parquet")
        path = folder / hashlib.sha256(stamp.encode()).hexdigest()[:32]
        try:
            if not path.exists():
                folder.mkdir(parents=True, exist_ok=True)
                # Of several ranks, one makes the copy while the others wait.
                with FileLock(path.with_suffix(".lock")):
                    if not path.exists():
                        with path.with_suffix(".partial").open("wb") as stream:
                            self._write(stream)
                        path.with_suffix(".partial").replace(path)
        except OSError as error:
            raise InputError(
                f"Cannot unpack {self.files[0].parent} into {folder}: {error.strerror}. "
                "Set XDG_CACHE_HOME to a folder with room for a copy of the images."
            ) from error
        return path

    def _write(self, stream: IO[bytes]) -> None:
        index = np.empty((self.starts[-1], 3), np.int64)
        for row, encoded in enumerate(encoded for file in self.files for encoded in _encoded_images(file)):
            index[row] = stream.tell(), stream.write(encoded), zlib.crc32(encoded)
        stream.write(index.tobytes())


def find_parquet(path: Path) -> list[Path]:
    """The parquet files that `path` stands for: itself, those in it, or those one folder down."""
    for found in ([path], path.glob("*.[pP]*"), path.glob("*/*.[pP][aA]*")):
        files = [file for file in found if file.suffix.lower() == ".parquet" and file.stem != "metadata"]
        if files := [file for file in files if all(map(is_visible, file.relative_to(path).parts))]:
            return sorted(files)
    return []


def read_parquet(source: Path, files: list[Path], labelled: bool = True) -> Dataset:
    """The splits among `files`, told apart by file or folder name; if `labelled`, only those with labels."""
    homes = {file.parent.name for file in files if file.parent.name.lower() not in SPLIT_NAMES}
    if len(homes) > 1:
        raise InputError(f"{source} holds several parquet sets: {some_of(sorted(homes))}. Give one of them.")
    groups: dict[str, list[Path]] = {}
    for file in files:
        words = re.findall("[a-z]+", file.relative_to(source).as_posix().lower())
        if key := next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), None):
            groups.setdefault(key, []).append(file)
    groups = groups or {"all": files}
    if not labelled:
        return Dataset(UNLABELLED, {key: _read_unlabelled(group) for key, group in groups.items()})
    listed = _schema_classes(groups.get("train", files)[0]) or listed_classes(files[0].parent, source)
    found = {key: _read_split(group, listed) for key, group in groups.items()}
    if not (splits := {key: split for key, split in found.items() if split is not None}):
        raise InputError(f"{source} has no labelled rows. Give a split that has labels.")
    return Dataset.matched(splits, listed, source)


def _read_unlabelled(files: list[Path]) -> Split:
    counts = [0]
    for file in files:
        with _opened(file, labelled=False) as (table, _, _):
            counts.append(table.metadata.num_rows)
    return Split.whole(ParquetStore(files, np.cumsum(counts)), np.zeros(sum(counts)), UNLABELLED)


def _read_split(files: list[Path], listed: list[str] | None) -> Split | None:
    shards = [_labels(file, _schema_classes(file) or listed) for file in files]
    values = [value for shard in shards for value in shard]
    if set(values) <= {None}:
        return None
    for file, shard in zip(files, shards, strict=True):
        if None in shard:
            raise InputError(f"Row {shard.index(None)} of {file} has no label. Label or remove such rows.")
    position = {value: index for index, value in enumerate(sorted(set(values)))}
    store = ParquetStore(files, np.cumsum([0, *map(len, shards)]))
    return Split.whole(store, [position[value] for value in values], [str(value) for value in position])


def _labels(file: Path, names: list[str] | None) -> list[Any]:
    """Each row's class name, or its number where there are no names, or None."""
    with _opened(file) as (table, _, column):
        values = table.read([column])[column].to_pylist()
    if not all(isinstance(value, int | str | None) for value in values):
        raise InputError(f"The {column} column of {file} must hold one whole number or name in each row.")
    meaning: dict[Any, Any] = {}
    for value in set(values) - {None, -1}:
        if isinstance(value, int) and names and not 0 <= value < len(names):
            raise InputError(f"{file} has the label {value}, but {len(names)} class names. List them all.")
        meaning[value] = nfc(value) if isinstance(value, str) else names[value] if names else value
    return [meaning.get(value) for value in values]


def _schema_classes(file: Path) -> list[str] | None:
    with _opened(file) as (table, _, column):
        described = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    names = described.get("info", {}).get("features", {}).get(column, {}).get("names")
    return class_names(map(str, names), file) if names else None


def _encoded_images(file: Path) -> Iterator[bytes]:
    with _opened(file, labelled=False) as (table, column, _):
        for batch in table.iter_batches(256, columns=[column], use_threads=False):
            yield from ((image or {}).get("bytes") or b"" for image in batch[column].to_pylist())


@contextmanager
def _opened(file: Path, labelled: bool = True) -> Iterator[tuple[Any, str, str]]:
    """The open file, and the names of its image and label columns."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            schema = table.schema_arrow
            images = [c.name for c in schema if pa.types.is_struct(c.type) and c.type.get_field_index("bytes") >= 0]
            labels = [name for name in LABEL_COLUMNS if name in schema.names]
            if not images or (labelled and not labels):
                label = f", and a column named {' or '.join(LABEL_COLUMNS)}" if labelled else ""
                raise InputError(
                    f"{file} needs an image column, struct(bytes, path){label}. It has {some_of(schema.names, 8)}."
                )
            yield table, images[0], labels[0] if labels else ""
    except (pa.ArrowException, OSError, json.JSONDecodeError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"Cannot read {file} as parquet: {reason}. Download it again.") from error


def _reader(packed: bytes | Path) -> IO[bytes]:
    return packed.open("rb") if isinstance(packed, Path) else io.BytesIO(packed)
