"""Layouts of class folders, matching classes by name, and holding samples out."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from deepspike.data import open_dataset
from deepspike.errors import InputError


def tree(root, paths):
    """Make the space-separated `paths`: folders if they end in a slash, otherwise small pictures."""
    for name in paths.split():
        (root / name if name.endswith("/") else (root / name).parent).mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            Image.frombytes("L", (len(name), 1), os.fsencode(name)).save(root / name, "PNG")
    return root


def names(split):
    return [split.classes[label] for label in split.labels]


def test_val_that_lacks_classes_keeps_the_training_numbers(tmp_path):
    tree(tmp_path, "Training/ant/1.png Training/bee/deep/1.PNG Training/cat/1.png VALID/cat/1.png VALID/bee/")
    tree(tmp_path, "Training/ant/._1.png Training/.DS_Store Training/.ipynb_checkpoints/1.png __MACOSX/x/1.png")
    data = open_dataset(tmp_path)
    assert data.classes == ["ant", "bee", "cat"]
    assert {key: split.labels.tolist() for key, split in data.splits.items()} == {"train": [0, 1, 2], "val": [2]}


def test_accents_match_however_they_are_stored(tmp_path):
    data = open_dataset(tree(tmp_path, "train/a/1.png train/cafe\u0301/1.png val/caf\u00e9/1.png"))
    assert names(data.splits["val"]) == ["caf\u00e9"]


@pytest.mark.parametrize(
    ("paths", "splits", "classes"),
    [
        ("car/1.png train/1.png", ["all"], ["car", "train"]),
        ("train/a/1.png train/b/1.png test/1.png", ["train"], ["a", "b"]),
        ("train/a/1.png train/b/1.png test/images/1.png", ["train"], ["a", "b"]),
        ("train/a/1.png train/b/1.png test/b/1.png samples/1.png", ["test", "train"], ["a", "b"]),
        ("val/b/1.png test/a/1.png test/c/1.png", ["test", "val"], ["a", "b", "c"]),
    ],
)
def test_layouts(tmp_path, paths, splits, classes):
    data = open_dataset(tree(tmp_path, paths))
    assert (sorted(data.splits), data.classes) == (splits, classes)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("", "no images"),
        ("a/1.png b/ c/notes.txt", "no images: b, c"),
        ("train/a/1.png train/b/ val/a/1.png", "no images: b"),
        ("train/a/1.png val/z/1.png", "train split lacks: z"),
        ("train/a/1.png val/1.png", "val holds images outside any class folder"),
        ("a/1.png 2.png", "outside any class folder: 2.png"),
        ("train/a/1.png val/a/1.png valid/a/1.png", "both be the val split"),
        ("train/steam/1.png car/1.png", "look like classes: car"),
        ("pets/cat/1.png pets/dog/1.png", "Give .*pets"),
        ("a/train/1.png a/test/1.png b/train/1.png", "<split>/<class>"),
        ("a/1.png a/2.heic", "2.heic"),
    ],
)
def test_bad_layouts_name_the_cause(tmp_path, paths, message):
    with pytest.raises(InputError, match=message):
        open_dataset(tree(tmp_path, paths))


def test_link_loop(tmp_path):
    (tree(tmp_path, "a/1.png b/1.png") / "a" / "again").symlink_to(tmp_path / "a")
    with pytest.raises(InputError, match="again links back"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("file", "text"),
    [("classes.txt", "\ufeffz \r\n\r\nm\r\n a\r\n\r\n"), ("synset_words.txt", "z zebra, horse\nm\tmoth\na ant")],
)
def test_class_list_sets_the_order(tmp_path, file, text):
    (tree(tmp_path, "train/a/1.png train/z/1.png val/m/1.png") / file).write_bytes(text.encode())
    data = open_dataset(tmp_path)
    assert data.classes == ["z", "m", "a"]
    assert data.splits["train"].labels.tolist() == [2, 0]
    assert open_dataset(tmp_path / "val").splits["all"].labels.tolist() == [1]


@pytest.mark.parametrize(
    ("text", "message"), [(b"a\n", "lacks: b"), (b"a\nb\na", "twice: a"), (b"\n", "empty"), (b"\xe9", "UTF-8")]
)
def test_bad_class_lists(tmp_path, text, message):
    (tree(tmp_path, "a/1.png b/1.png") / "classes.txt").write_bytes(text)
    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path)


def test_relabel(tmp_path):
    split = open_dataset(tree(tmp_path, "a/1.png b/1.png c/1.png")).splits["all"]
    assert split.relabel(["c", "x", "a", "b"]).labels.tolist() == [2, 3, 0]
    assert split.subset([2]).relabel(["c"]).labels.tolist() == [0]
    assert names(split.subset([2, 0]).relabel(["0", "1", "2"])) == ["2", "0"]
    with pytest.raises(InputError, match="lacks: b, c"):
        split.relabel(["a", "x", "y"])
    with pytest.raises(InputError, match=r"classes\.txt"):
        split.relabel(["0", "1", "2", "3"])


def test_classes_counted_from_one_are_not_matched_by_position(tmp_path):
    with pytest.raises(InputError, match="lacks: 2"):
        open_dataset(tree(tmp_path, "1/1.png 2/1.png")).splits["all"].relabel(["0", "1"])


def test_hold_out(tmp_path):
    files = [f"{name}/{n}.png" for name, count in (("a", 20), ("b", 10), ("c", 1)) for n in range(count)]
    split = open_dataset(tree(tmp_path / "here", " ".join(files))).splits["all"]
    rest, held = split.hold_out(0.2, seed=3)
    assert names(held) == ["a"] * 4 + ["b"] * 2
    assert sorted(rest.keys() + held.keys()) == sorted(set(split.keys()))
    assert split.hold_out(0.2, seed=4)[1].keys() != held.keys()
    assert names(split.hold_out(0.99, seed=0)[0]) == ["a", "b", "c"]
    assert len(split.hold_out(0.001, seed=0)[1]) == 1
    with pytest.raises(InputError, match="second image"):
        split.subset([0, 20]).hold_out(0.5, seed=0)
    keys = held.keys()
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert open_dataset(moved).splits["all"].hold_out(0.2, seed=3)[1].keys() == keys


@pytest.mark.skipif("DEEPSPIKE_DATA" not in os.environ, reason="DEEPSPIKE_DATA names no folder of data sets")
def test_imagenet_subset():
    root = Path(os.environ["DEEPSPIKE_DATA"], "imagenet")
    synsets = [line[:9] for line in (root / "synset_words.txt").read_text().splitlines()]
    expected = sorted(synsets.index(path.parent.name) for path in root.glob("val/*/*.JPEG"))
    val = open_dataset(root).splits["val"].relabel([str(n) for n in range(1000)])
    assert np.sort(val.labels).tolist() == expected


@pytest.mark.parametrize(
    "names", [("training_set", "test_set"), ("seg_train", "seg_test", "seg_pred"), ("train", "my val")]
)
def test_splits_under_other_names_do_not_pass_for_classes(names, tmp_path):
    for name in names:
        (tmp_path / name / "cat").mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(tmp_path / name / "cat" / "1.png")
    with pytest.raises(InputError, match="could be splits or classes"):
        open_dataset(tmp_path)
