"""Finding image files, and decoding them to upright 8-bit grey or RGB."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from deepspike.errors import InputError, some_of

ImageSource = Path | BinaryIO | np.ndarray
"""An encoded image, or uint8 pixels `[H,W]` or `[H,W,3]`."""

# Pillow picks a decoder by content, and some of those left out here start other programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "TGA", "AVIF")
SUFFIXES: tuple[str, ...] = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff")
SUFFIXES += (".ppm", ".pgm", ".pbm", ".pnm", ".webp", ".jp2", ".tga", ".avif")
UNREADABLE = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm", ".exr", ".psd", ".svg")


class UnreadableImageError(InputError):
    """An image cannot be decoded."""


class FileKind(NamedTuple):
    """The files that make up a data set."""

    noun: str
    accepts: Callable[[str], bool]
    unreadable: tuple[str, ...]
    """The endings of such files that we cannot decode."""
    formats: str
    """Some that we can."""


IMAGES = FileKind("images", lambda name: name.lower().endswith(SUFFIXES), UNREADABLE, "JPEG or PNG")


def is_visible(name: str) -> bool:
    """False for what file managers and archivers leave behind, such as `._photo.jpg`."""
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__", "@eaDir")


def scan(folder: Path, kind: FileKind = IMAGES) -> tuple[list[Path], list[str]]:
    """The visible sub-folders of `folder` and the names of the images directly in it, each sorted."""
    with os.scandir(folder) as found:
        entries = sorted((entry.name, entry.is_dir()) for entry in found if is_visible(entry.name))
    files = [name for name, is_folder in entries if not is_folder]
    if unreadable := [name for name in files if name.lower().endswith(kind.unreadable)]:
        raise InputError(
            f"{folder} holds {kind.noun} in a format that cannot be read: {some_of(unreadable)}. "
            f"Convert them to {kind.formats}, or move them away."
        )
    folders = [folder / name for name, is_folder in entries if is_folder]
    return folders, list(filter(kind.accepts, files))


def walk(folder: Path, kind: FileKind = IMAGES, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """The images at any depth under `folder`, as relative paths in a fixed order."""
    if (real := folder.resolve()) in above:
        raise InputError(f"{folder} links back to a folder that contains it. Remove the link.")
    folders, names = scan(folder, kind)
    yield from names
    for child in folders:
        yield from (f"{child.name}/{name}" for name in walk(child, kind, (*above, real)))


def list_images(folder: str | Path, kind: FileKind = IMAGES) -> list[Path]:
    """Every image at any depth under `folder`, in a fixed order. Finding none is an error."""
    try:
        paths = [Path(folder, name) for name in walk(Path(folder), kind)]
    except OSError as error:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}. Check the path.") from error
    if not paths:
        raise InputError(f"{folder} holds no {kind.noun}. Give a folder of {kind.formats} files, or the like.")
    return paths


def read_image(source: ImageSource, name: str, needed: float) -> Image.Image:
    """Decode to mode L or RGB. A large JPEG may shrink, but its sides stay at least `2 * needed` pixels."""
    with opened_image(source, name) as image:
        image.draft(None, (int(2 * needed),) * 2)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _eight_bit(image)


def is_grey(source: ImageSource, name: str) -> bool:
    """Whether an image has no colour, however it is stored. Usually reads only the header."""
    with opened_image(source, name) as image:
        if Image.getmodebase(image.mode) == "L":
            return True
        pixels = np.asarray(_eight_bit(image).convert("RGB"))
    return bool((pixels == pixels[..., :1]).all())


@contextmanager
def opened_image(source: ImageSource, name: str) -> Iterator[Image.Image]:
    try:
        # Pillow warns of odd metadata, and of sizes from half its pixel limit. Neither harms the pixels.
        with warnings.catch_warnings(action="ignore"):
            if isinstance(source, np.ndarray):
                yield Image.fromarray(source)
            else:
                with Image.open(source, formats=FORMATS) as image:
                    yield image
    except Exception as error:  # damaged files make Pillow's decoders raise nearly every built-in type
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        if isinstance(error, UnidentifiedImageError):
            reason = "it is damaged, or not in a supported format"
        is_absent = isinstance(source, Path) and not os.path.lexists(source)
        cure = "Check the path" if is_absent else "Replace or remove it"
        raise UnreadableImageError(f"Cannot read the image {name}: {reason}. {cure}.") from error


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # `convert` would clip these at 255
        pixels, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
        if not 0 <= pixels.min() <= pixels.max() <= white:
            raise ValueError(f"its values lie outside 0 to {white}, so their scale is unknown")
        return Image.fromarray(np.rint(pixels * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if image.mode in ("1", "L") else "RGB")
