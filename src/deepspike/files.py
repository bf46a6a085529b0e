"""Writing files so that a crash leaves the old one or the new one, never part of either."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from deepspike.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a scratch path to write to, which becomes `path` only if the block ends well."""
    scratch = path.with_name(f".partial.{path.name}")
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except InputError:
        raise
    except Exception as error:  # each writer reports a full disk by its own type
        raise InputError(f"Could not write {path} ({error}). Check the free space and permissions.") from error
    finally:
        scratch.unlink(missing_ok=True)


def cache_folder(name: str) -> Path:
    """Where to keep what is slow to make and safe to delete. The folder may not exist yet."""
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "deepspike", name)
    except RuntimeError:
        raise InputError("This user has no home folder. Set XDG_CACHE_HOME to a folder with room.") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
