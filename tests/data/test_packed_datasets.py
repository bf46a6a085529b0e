"""Parquet, CIFAR and digits give back the pixels and labels that were put in."""

import io
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from deepspike.data import Batches, Preprocessing, open_dataset
from deepspike.errors import InputError


def contents(split, size=2, channels=1):
    plain = Preprocessing(size, channels, (0,) * channels, (1,) * channels)
    ((images, labels),) = Batches(split, plain, len(split), workers=0).epoch(0)
    return (images * 255).round().numpy(), [split.classes[label] for label in labels]


def write_parquet(path, labels, names=None, column="label", first_shade=0, damaged=None):
    images = []
    for row in range(len(labels)):
        Image.new("L", (2, 2), first_shade + row).save(encoded := io.BytesIO(), "PNG")
        images.append({"bytes": b"junk" if row == damaged else encoded.getvalue(), "path": None})
    described = {"huggingface": json.dumps({"info": {"features": {column: {"names": names}}}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"image": images, column: labels}, metadata=described if names else None)
    pq.write_table(table, path, row_group_size=2)
    return path


@pytest.mark.parametrize("inside", [".", "data", "plain_text"])
def test_parquet_splits(tmp_path, inside):
    for name, labels in {"train-0-of-2": [1, 0, 1], "validation-0-of-1": [1], "test-0-of-1": [-1, -1]}.items():
        write_parquet(tmp_path / inside / f"{name}.parquet", labels, ["z", "a"], "fine_label")
    write_parquet(tmp_path / inside / "train-1-of-2.parquet", [0], ["z", "a"], "fine_label", first_shade=9)
    (tmp_path / inside / "._train-0-of-2.parquet").touch()
    data = open_dataset(tmp_path)
    assert (data.classes, set(data.splits)) == (["z", "a"], {"train", "val"})
    images, names = contents(data.splits["train"])
    assert (images[:, 0, 0, 0].tolist(), names) == ([0, 1, 2, 9], ["a", "z", "a", "z"])
    assert data.splits["val"].labels.tolist() == [1]


@pytest.mark.parametrize(
    ("labels", "listed", "classes", "numbers"),
    [
        ([10, 2], None, ["2", "10"], [1, 0]),
        ([2, 0], "x\ny\nz", ["x", "y", "z"], [2, 0]),
        (["dog", "cat"], None, ["cat", "dog"], [1, 0]),
        (["dog", "cat"], "dog\ncat", ["dog", "cat"], [0, 1]),
    ],
)
def test_parquet_class_names(tmp_path, labels, listed, classes, numbers):
    if listed:
        (tmp_path / "classes.txt").write_text(listed)
    data = open_dataset(write_parquet(tmp_path / "train.parquet", labels))
    assert (data.classes, data.splits["all"].labels.tolist()) == (classes, numbers)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [0, -1]}, "Row 1 .* no label"),
        ({"labels": [-1]}, "no labelled rows"),
        ({"labels": [2], "names": ["a", "b"]}, "label 2, but 2"),
        ({"labels": [[0, 1]]}, "one whole number"),
        ({"labels": [0], "column": "kind"}, "It has image, kind"),
        ({"labels": [0, 0], "damaged": 1}, r"row 1 of .*x\.parquet"),
    ],
)
def test_bad_parquet(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        contents(open_dataset(write_parquet(tmp_path / "x.parquet", **options)).splits["all"])


def test_large_parquet_is_read_from_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("deepspike.data.parquet.HELD_BYTES", 0)
    monkeypatch.setattr("deepspike.data.batches.MEMORY_BUDGET", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for shade in 0, 50:  # the second file replaces the first, whose copy must not be reused
        file = write_parquet(tmp_path / "x.parquet", [0] * 200, first_shade=shade)
        split = open_dataset(file).splits["all"].subset([199, 3])
        assert contents(split)[0][:, 0, 0, 0].tolist() == [199 + shade, 3 + shade]
        assert len(pickle.dumps(split)) < 200 * 67  # less than the smallest possible PNGs


def write_cifar(root, hundred, binary):
    """Two images per file. Returns the folder, and the pixels `[2,3,32,32]` of the test split."""
    folder = root / f"cifar-{100 if hundred else 10}-{'binary' if binary else 'python'}"
    folder.mkdir()
    prefix, generator = "fine_" if hundred else "", np.random.default_rng(0)
    for name in ["train", "test"] if hundred else [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
        planes = generator.integers(256, size=(2, 3072), dtype=np.uint8)
        if binary:
            labels = np.array([[1, 2], [1, 0]] if hundred else [[2], [0]], np.uint8)
            (folder / f"{name}.bin").write_bytes(np.hstack([labels, planes]).tobytes())
        else:
            fields = {"data": planes, "coarse_labels": [1, 1], f"{prefix}labels": [2, 0]}
            (folder / name).write_bytes(pickle.dumps(fields, 2).replace(b"numpy._core", b"numpy.core"))
    if binary:
        (folder / ("fine_label_names.txt" if hundred else "batches.meta.txt")).write_text("x\ny\nz\n\n")
    else:
        meta = pickle.dumps({f"{prefix}label_names": ["x", "y", "z"]}, 2)
        (folder / ("meta" if hundred else "batches.meta")).write_bytes(meta)
    return folder, planes.reshape(2, 3, 32, 32)


@pytest.mark.parametrize("hundred", [False, True])
@pytest.mark.parametrize("binary", [False, True])
def test_cifar(tmp_path, hundred, binary):
    folder, planes = write_cifar(tmp_path, hundred, binary)
    archive = shutil.make_archive(folder, "gztar", tmp_path, folder.name)
    for source in folder, archive, tmp_path:
        data = open_dataset(source)
        images, names = contents(data.splits["test"], 32, 3)
        assert (images == planes).all()
        assert (names, len(data.splits["train"])) == (["z", "x"], 2 if hundred else 10)


def test_cifar_pickles_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder, _ = write_cifar(tmp_path, hundred=False, binary=False)
    (folder / "data_batch_2").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(InputError, match=r"data_batch_2.*mkdir"):
        open_dataset(folder)
    assert not (tmp_path / "ran").exists()


def test_incomplete_or_ambiguous_cifar(tmp_path):
    folder, _ = write_cifar(tmp_path, hundred=False, binary=True)
    (folder / "test_batch.bin").write_bytes(b"\0" * 100)
    with pytest.raises(InputError, match=r"Cannot read test_batch\.bin"):
        open_dataset(folder)
    (folder / "data_batch_3.bin").unlink()
    with pytest.raises(InputError, match=r"lacks data_batch_3\.bin"):
        open_dataset(folder)
    write_cifar(tmp_path, hundred=True, binary=True)
    with pytest.raises(InputError, match="both CIFAR-10 and CIFAR-100"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("name", ["x.parquet", "x.tar.gz", "x.csv", "absent"])
def test_files_that_are_not_data_sets(tmp_path, name):
    if name != "absent":
        (tmp_path / name).write_text("a placeholder for a large file")
    with pytest.raises(InputError, match=name) as caught:
        open_dataset(tmp_path / name)
    assert "\n" not in str(caught.value)


def test_digits_are_scikit_learns():
    digits, splits = load_digits(), open_dataset("digits").splits
    assert sorted([*splits["train"].rows, *splits["test"].rows]) == list(range(1797))
    images, names = contents(splits["test"], 8)
    assert np.abs(images[:, 0] - digits.images[splits["test"].rows] * 255 / 16).max() <= 0.5
    assert names == [str(label) for label in digits.target[splits["test"].rows]]
    assert np.abs(np.bincount(splits["test"].labels) - 0.2 * np.bincount(digits.target)).max() < 1


@pytest.mark.skipif("DEEPSPIKE_DATA" not in os.environ, reason="DEEPSPIKE_DATA names no folder of data sets")
def test_cifar10_parquet():
    data = open_dataset(Path(os.environ["DEEPSPIKE_DATA"], "cifar10"))
    assert (data.classes[0], data.classes[9]) == ("airplane", "truck")
    assert np.bincount(data.splits["train"].labels).tolist() == [5000] * 10
    assert Preprocessing.fit(data.splits["test"], None).mean == pytest.approx((0.49, 0.48, 0.45), abs=0.02)
