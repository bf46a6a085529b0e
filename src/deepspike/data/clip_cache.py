"""Recordings framed once, and kept on disk as compressed counts.

A cache file holds each clip under zstd, then an int64 index, then the index's length and checksum.
"""

import hashlib
import zlib
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow
from filelock import FileLock
from rich.console import Console
from rich.progress import track

from deepspike.data.loading import run_jobs
from deepspike.data.recordings import RecordingStore
from deepspike.errors import InputError
from deepspike.events import Framing, read_recording
from deepspike.files import cache_folder, replacing

VERSION = 1
"""Part of every key. Raise it when reading or framing changes what a clip holds."""
_COLUMNS = 4
"""Of the index: the store's row, the clip's offset and length in bytes, and the bytes in each count."""
_BYTES_PER_JOB = 16 << 20


@dataclass(frozen=True, eq=False)
class ClipCache:
    """Every clip of a store's recordings."""

    path: Path
    framing: Framing
    index: np.ndarray

    @classmethod
    def of(cls, store: RecordingStore, framing: Framing, workers: int = 0) -> "ClipCache":
        """The cache for these settings and these very files. One that is missing or incomplete is made first."""
        files = [(stat.st_size, stat.st_mtime_ns) for stat in (store.path(r).stat() for r in range(len(store.paths)))]
        spans = None if store.spans is None else store.spans.tolist()
        stamp = repr((VERSION, framing, store.root.resolve(), store.paths.tolist(), spans, files))
        folder = cache_folder("events")
        path = folder / hashlib.sha256(stamp.encode()).hexdigest()[:32]
        while (index := _read_index(path)) is None:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with FileLock(path.with_suffix(".lock")):  # of several ranks, one frames while the others wait
                    if _read_index(path) is None:
                        with replacing(path) as scratch, scratch.open("wb") as stream:
                            _write(stream, _Framer(store, framing, [size for size, _ in files]), workers)
            except OSError as error:
                raise InputError(
                    f"Cannot keep frames in {folder}: {error.strerror}. Set XDG_CACHE_HOME to a folder with room."
                ) from error
        return cls(path, framing, index)

    @property
    def rows(self) -> np.ndarray:
        """The store's row that each clip comes from."""
        return self.index[:, 0]

    def clip(self, number: int) -> np.ndarray:
        """Counts `[T,2,H,W]`, in the narrowest unsigned type that holds them."""
        _, start, length, width = self.index[number].tolist()
        shape = self.framing.time_steps, 2, *self.framing.size
        try:
            counts = pyarrow.decompress(self._bytes[start : start + length], np.prod(shape) * width, "zstd")
        except OSError as error:
            raise InputError(f"The cached frames in {self.path} are damaged. Delete that file.") from error
        return np.frombuffer(counts, f"u{width}").reshape(shape)

    @cached_property
    def _bytes(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, mode="r"))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_bytes"}  # a worker maps the file itself


class _Framer:
    """Frames a store in jobs of whole files."""

    def __init__(self, store: RecordingStore, framing: Framing, sizes: list[int]) -> None:
        self.store, self.framing = store, framing
        self.jobs: list[list[list[int]]] = []
        load = _BYTES_PER_JOB
        for _, group in groupby(range(len(sizes)), store.paths.__getitem__):
            if load >= _BYTES_PER_JOB:
                self.jobs.append([])
                load = 0
            self.jobs[-1].append(rows := list(group))
            load += sizes[rows[0]]

    def __call__(self, job: int) -> list[tuple[int, bytes, int]]:
        clips = []
        for rows in self.jobs[job]:
            recording = read_recording(path := self.store.path(rows[0]))
            for row in rows:
                for _, frames in self.framing.clips(recording, path, self.store.span(row)):
                    counts = frames.numpy()
                    counts = counts.astype(np.min_scalar_type(int(counts.max())))
                    clips.append((row, pyarrow.compress(counts.data, "zstd", asbytes=True), counts.itemsize))
        return clips


def _write(stream: IO[bytes], framer: _Framer, workers: int) -> None:
    console, count, index = Console(stderr=True), len(framer.jobs), []
    jobs = run_jobs(framer, count, workers)
    for clips in track(jobs, "framing", count, console=console, transient=True, disable=not console.is_terminal):
        index += [(row, stream.tell(), stream.write(packed), width) for row, packed, width in clips]
    table = np.array(index, "<i8").tobytes()
    stream.write(table + np.array([len(table), zlib.crc32(table)], "<i8").tobytes())


def _read_index(path: Path) -> np.ndarray | None:
    """None unless the file is there, and ends as a complete one does."""
    if not path.is_file() or (size := path.stat().st_size - 16) <= 0:
        return None
    with path.open("rb") as stream:
        stream.seek(size)
        length, checksum = np.frombuffer(stream.read(), "<i8").tolist()
        if not 0 < length <= size:
            return None
        stream.seek(size - length)
        table = stream.read(length)
    return np.frombuffer(table, "<i8").reshape(-1, _COLUMNS) if zlib.crc32(table) == checksum else None
