"""Every common way of storing a picture gives the pixels that a viewer would show."""

import json
import struct
import zlib
from dataclasses import asdict

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from deepspike.data import IMAGENET, Batches, Preprocessing, list_images, open_dataset
from deepspike.errors import InputError


def pixels(path, size=4):
    return (Preprocessing(size, 3, (0,) * 3, (1,) * 3).load(path) * 255).round().permute(1, 2, 0).numpy()


def noise(*shape):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))


def folder_of(root, images):
    (root / "a").mkdir()
    for number, image in enumerate(images):
        image.save(root / "a" / f"{number}.png")
    return open_dataset(root).splits["all"]


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "shown"),
    [
        ("L", 100, "png", (100, 100, 100)),
        ("1", 1, "bmp", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("RGBA", (255, 0, 0, 51), "png", (255, 204, 204)),
        ("LA", (0, 204), "png", (51, 51, 51)),
        ("I;16", 100 * 257, "png", (100, 100, 100)),
        ("I;16", 100 * 257, "pgm", (100, 100, 100)),
        ("I;16B", 100 * 257, "tif", (100, 100, 100)),
        ("F", 0.2, "tif", (51, 51, 51)),
    ],
)
def test_modes(tmp_path, mode, colour, suffix, shown):
    Image.new(mode, (4, 4), colour).save(path := tmp_path / f"x.{suffix}")
    assert (pixels(path) == shown).all()


def test_palette_transparency_is_white(tmp_path):
    image = Image.new("P", (4, 4), 0)
    image.putpalette([0, 0, 0, 0, 0, 255])
    image.putpixel((1, 0), 1)
    image.save(tmp_path / "x.gif", transparency=0)
    assert pixels(tmp_path / "x.gif")[0, :2].tolist() == [[255, 255, 255], [0, 0, 255]]


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
def test_exif_orientation_6_turns_clockwise(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    noise(4, 4).save(path := tmp_path / f"x.{suffix}", exif=exif, quality=100)
    assert np.abs(pixels(path)[..., 0] - np.rot90(noise(4, 4), -1)).max() <= 2


@pytest.mark.parametrize("shape", [(37, 61), (90, 41), (11, 13)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_geometry_matches_torchvision(tmp_path, shape, interpolation):
    noise(*shape, 3).save(tmp_path / "x.png")
    ours = Preprocessing(21, 3, IMAGENET.mean, IMAGENET.std, 0.875, interpolation).load(tmp_path / "x.png")
    resized = transforms.Resize(24, transforms.InterpolationMode(interpolation))(noise(*shape, 3))
    theirs = transforms.ToTensor()(transforms.CenterCrop(21)(resized))
    theirs = transforms.Normalize(IMAGENET.mean, IMAGENET.std)(theirs)
    torch.testing.assert_close(ours, theirs, atol=1.1 / 255 / 0.224, rtol=0)


def test_load_equals_evaluation_for_a_shrunken_jpeg(tmp_path):
    (tmp_path / "a").mkdir()
    noise(200, 310, 3).save(path := tmp_path / "a" / "x.jpg")
    preprocessing = Preprocessing(14, 3, IMAGENET.mean, IMAGENET.std, 0.875)
    ((images, _),) = Batches(open_dataset(tmp_path).splits["all"], preprocessing, 4).epoch(0)
    assert torch.equal(images[0], preprocessing.load(path))


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("kept", [0, 0.7])
def test_truncated_files_are_named(tmp_path, suffix, kept):
    noise(40, 40, 3).save(path := tmp_path / f"cut.{suffix}")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=rf"cut\.{suffix}.*Replace"):
        pixels(path)


def test_huge_image_is_refused_from_its_header(tmp_path):
    noise(4, 4).save(path := tmp_path / "x.png")
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", 20_000, 20_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(InputError, match="400000000 pixels"):
        pixels(path)


def test_list_images(tmp_path):
    with pytest.raises(InputError, match="no images"):
        list_images(tmp_path)
    for name in "b.JPG", "sub/a.Png", "._b.JPG", ".git/c.png", "__MACOSX/d.png", "Thumbs.db", "notes.txt":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list_images(tmp_path) == [tmp_path / "b.JPG", tmp_path / "sub/a.Png"]
    (tmp_path / "phone.HEIC").touch()
    with pytest.raises(InputError, match=r"phone\.HEIC.*Convert"):
        list_images(tmp_path)


def test_fit_measures_size_and_moments(tmp_path):
    images = [Image.new("L", (10, 30), 51), Image.new("RGB", (20, 20), (153,) * 3)]
    split = folder_of(tmp_path, images)
    assert Preprocessing.fit(split, None) == Preprocessing(15, 1, (0.4,), (0.2,))
    assert Preprocessing.fit(split, 8, mean=(0.5,) * 3) == Preprocessing(8, 3, (0.5,) * 3, (0.2,) * 3)


def test_fit_keeps_colour_that_its_sample_misses(tmp_path, monkeypatch):
    monkeypatch.setattr("deepspike.data.preprocessing.SAMPLED", 1)
    split = folder_of(tmp_path, [Image.new("L", (99, 99))] * 3 + [Image.new("RGB", (99, 99), "red")])
    for turn in range(4):
        fitted = Preprocessing.fit(split.subset(np.roll(range(4), turn)), None)
        assert (fitted.channels, fitted.size) == (3, 64)


def test_settings_survive_json():
    assert Preprocessing.from_dict(json.loads(json.dumps(asdict(IMAGENET)))) == IMAGENET


@pytest.mark.parametrize(
    "change",
    [
        {"size": "8"},
        {"channels": 2},
        {"mean": [0.5]},
        {"mean": [0, 0, float("nan")]},
        {"std": [1, 1, 0]},
        {"crop_fraction": 87.5},
        {"interpolation": "cubic"},
        {"sise": 8},
    ],
)
def test_bad_settings_are_named(change):
    with pytest.raises(InputError, match=next(iter(change))):
        Preprocessing.from_dict(asdict(IMAGENET) | change)
