"""Sharding, repeatability, and what each augmentation does to a known picture."""

import random

import numpy as np
import pytest
import torch
from PIL import Image

from deepspike.data import Augmentation, Batches, Preprocessing, open_dataset
from deepspike.errors import InputError

PLAIN = Preprocessing(8, 3, (0,) * 3, (1,) * 3)
EVERYTHING = Augmentation(flip=True, shift=2, crop_area=0.3, erase=0.5, policy="rand-m9-mstd0.5-inc1")


@pytest.fixture(params=["held", "streamed"])
def either_path(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr("deepspike.data.batches.MEMORY_BUDGET", 0)


def save(root, pictures):
    """One class for each picture, so that a label tells which picture it was."""
    for number, picture in enumerate(pictures):
        (root / f"{number:03}").mkdir()
        Image.fromarray(picture).save(root / f"{number:03}" / "x.png")
    return open_dataset(root).splits["all"]


@pytest.fixture
def split(tmp_path):
    return save(tmp_path, np.random.default_rng(0).integers(1, 256, size=(23, 8, 8, 3), dtype=np.uint8))


def epoch(split, augmentation=None, number=0, batch_size=23, preprocessing=PLAIN, workers=0, **options):
    batches = Batches(split, preprocessing, batch_size, augmentation=augmentation, workers=workers, **options)
    made = list(batches.epoch(number))
    assert len(made) == len(batches)
    return made


def by_picture(batches):
    images, labels = map(torch.cat, zip(*batches, strict=True))
    return images[labels.argsort()]


@pytest.mark.parametrize("world_size", [1, 3, 30])
def test_evaluation_counts_each_sample_once(split, either_path, world_size):
    shards = [epoch(split, batch_size=4, rank=rank, world_size=world_size) for rank in range(world_size)]
    assert [int(label) for shard in shards for _, labels in shard for label in labels] == list(range(23))


def test_ranks_join_into_one_process(split, either_path):
    whole = epoch(split, EVERYTHING, 2, batch_size=6)
    shards = [epoch(split, EVERYTHING, 2, batch_size=2, rank=rank, world_size=3) for rank in range(3)]
    assert len({int(label) for _, labels in whole for label in labels}) == 18
    for (images, labels), *parts in zip(whole, *shards, strict=True):
        assert torch.equal(images, torch.cat([part[0] for part in parts]))
        assert torch.equal(labels, torch.cat([part[1] for part in parts]))
        assert images.is_contiguous(memory_format=torch.channels_last)
        assert (images.dtype, labels.dtype) == (torch.float32, torch.int64)


def test_an_epoch_depends_on_neither_workers_nor_history(split, either_path):
    unbroken = Batches(split, PLAIN, 5, augmentation=EVERYTHING, workers=0)
    first, second = (list(unbroken.epoch(number)) for number in range(2))
    torch.testing.assert_close(epoch(split, EVERYTHING, 1, 5, workers=2), second, atol=0, rtol=0)
    assert not torch.equal(first[0][1], second[0][1])
    assert not torch.equal(first[0][1], epoch(split, EVERYTHING, 0, 5, seed=1)[0][1])


def test_global_generators_are_left_alone(split):
    def next_draws(action):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        action()
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert next_draws(lambda: epoch(split, EVERYTHING)) == next_draws(lambda: None)


def test_batch_shrinks_for_a_tiny_set(split):
    assert [len(labels) for _, labels in epoch(split, Augmentation(), batch_size=64, world_size=2)] == [11]
    with pytest.raises(InputError, match="too few for 24"):
        epoch(split, Augmentation(), world_size=24)


def test_corrupt_file_in_a_worker_is_one_line(split, either_path, tmp_path, monkeypatch):
    monkeypatch.setattr("deepspike.data.batches.CHUNK", 4)
    (tmp_path / "017" / "x.png").write_text("not a picture")
    with pytest.raises(InputError, match=r"\ACannot read the image \S+017.x\.png[^\n]*\Z"):
        epoch(split, batch_size=4, workers=2)


def test_only_small_sets_are_decoded_in_advance(split, tmp_path, monkeypatch):
    (tmp_path / "017" / "x.png").write_text("not a picture")
    with pytest.raises(InputError, match="017"):
        Batches(split, PLAIN, 4)
    monkeypatch.setattr("deepspike.data.batches.MEMORY_BUDGET", 23 * 8 * 8 * 3 - 1)
    assert next(Batches(split, PLAIN, 4, workers=0).epoch(0))[1].tolist() == [0, 1, 2, 3]


def test_flips_alternate(split):
    originals = by_picture(epoch(split))
    first, second, third = (by_picture(epoch(split, Augmentation(flip=True), number)) for number in range(3))
    assert 4 < (first == originals).flatten(1).all(1).sum() < 19
    assert torch.equal(first + second, originals + originals.flip(3))
    assert torch.equal(first, third)


def test_shift_is_a_crop_of_the_reflected_image(split):
    padded = torch.nn.functional.pad(by_picture(epoch(split)), (1,) * 4, "reflect")
    crops = torch.stack([padded[..., y : y + 8, x : x + 8] for y in range(3) for x in range(3)])
    shifted = torch.stack([by_picture(epoch(split, Augmentation(shift=1), number)) for number in range(4)])
    matches = (shifted[:, None] == crops).flatten(3).all(3)  # [epoch, offset, picture]
    assert matches.any(1).all()
    assert matches.any(2).any(0).all()


def test_erase_blanks_one_rectangle(split):
    originals, erased = by_picture(epoch(split)), by_picture(epoch(split, Augmentation(erase=0.5)))
    mask = erased[:, 0] == 0
    assert torch.equal(erased, originals * ~mask[:, None])
    assert torch.equal(mask, mask.any(1, keepdim=True) & mask.any(2, keepdim=True))
    assert 4 < mask.flatten(1).any(1).sum() < 19
    assert mask.float().mean((1, 2)).max() < 0.45


def test_random_crops_span_the_whole_picture_in_proportion(tmp_path, either_path):
    y, x = np.mgrid[:160, :240].astype(np.uint8)  # each pixel's colour is its position
    split = save(tmp_path, [np.dstack([x, y, x])] * 40)
    preprocessing = Preprocessing(32, 3, (0,) * 3, (1,) * 3)
    images = 255 * by_picture(epoch(split, Augmentation(crop_area=0.25), 0, 40, preprocessing))
    width, height = (images[:, :2, 28, 28] - images[:, :2, 3, 3]).T * 32 / 25
    assert 0.23 < (width * height / (160 * 240)).min() < 0.35
    assert 0.72 < (width / height).min() < (width / height).max() < 1.38
    assert images[:, 0].min() < 20 and images[:, 0].max() > 220  # the central square spans only 40 to 200


@pytest.mark.parametrize("channels", [1, 3])
def test_policy_changes_most_images(split, channels):
    preprocessing = Preprocessing(8, channels, (0.5,) * channels, (1,) * channels)
    before = by_picture(epoch(split, preprocessing=preprocessing))
    after = by_picture(epoch(split, Augmentation(policy="rand-m9-n4-p1"), preprocessing=preprocessing))
    assert (before != after).flatten(1).any(1).sum() > 20


@pytest.mark.parametrize("options", [{"shift": -1}, {"crop_area": 0}, {"erase": 25}, {"policy": "auto"}])
def test_bad_augmentations_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Augmentation(**options)


def test_only_evaluation_batches_can_be_looped_over_without_an_epoch(split):
    assert [len(labels) for _, labels in Batches(split, PLAIN, 20)] == [20, 3]
    with pytest.raises(InputError, match=r"batches\.epoch"):
        iter(Batches(split, PLAIN, 20, augmentation=Augmentation()))
