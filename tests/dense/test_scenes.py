"""Reading boxes and masks, and keeping them on their objects through augmentation."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from shapes import add_awkward_cases, edit_coco, scenes, write_coco, write_masks

from deepspike.data.coco import find_coco, has_masks
from deepspike.data.masks import find_masks
from deepspike.data.scene_batches import BoxTargets, MaskTargets, SceneAugmentation, SceneBatches
from deepspike.data.scenes import IGNORED, Scaling
from deepspike.errors import InputError

pytest.importorskip("pycocotools")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

PLAIN = Scaling(60, 200, 3, (0, 0, 0), (1, 1, 1))
WILD = {"crop_area": 0.5, "zooms": (0.7, 1.6), "flip": True, "vertical_flip": True}


@pytest.fixture
def coco(tmp_path):
    return write_coco(tmp_path, outlines=True, train=6)


@pytest.fixture
def masks(tmp_path):
    return write_masks(tmp_path, train=6)


def labels_of(root, ignore_index=255, split="train"):
    store = find_masks(root)[split].store
    targets = MaskTargets(store.lookup(store.classes(ignore_index), ignore_index))
    return store.classes(ignore_index), [targets.truth(scene).tolist() for scene in store.scenes]


def boxes_of(source, split="train"):
    found = find_coco(source)[split]
    return [
        [(found.classes[n], box) for box, n in zip(s.truth.boxes.tolist(), s.truth.labels, strict=True)]
        for s in found.store.scenes
    ]


def rewrite_masks(root, change, suffix=".png"):
    for path in list((root / "annotations" / "train").iterdir()):
        image = change(np.asarray(Image.open(path)))
        path.unlink()
        image.save(path.with_suffix(suffix))


def seen_classes(image):
    """1 where a pixel is red, 2 where it is blue, and 0 elsewhere."""
    return (image[0] - image[2] > 0.37).long() + 2 * (image[2] - image[0] > 0.37)


@pytest.mark.parametrize("window", ["whole", "square", "evaluated"])
def test_masks_stay_on_their_pixels(masks, window):
    split, augmentation = find_masks(masks)["train"], SceneAugmentation(window=window, **WILD)
    batches = SceneBatches(split, PLAIN, MaskTargets(np.arange(3)), 3, augmentation=augmentation)
    for images, targets in (batch for epoch in range(4) for batch in batches.epoch(epoch)):
        assert window != "square" or targets.shape == (3, 60, 60)
        for image, labels in zip(images, targets, strict=True):
            assert torch.equal(labels == IGNORED, (image == 0).all(0))
            assert (seen_classes(image) == labels)[labels != IGNORED].float().mean() > 0.98


@pytest.mark.parametrize("window", ["whole", "evaluated"])
def test_boxes_and_outlines_stay_on_their_objects(coco, window):
    split, augmentation, count = find_coco(coco)["train"], SceneAugmentation(window=window, **WILD), 0
    batches = SceneBatches(split, PLAIN, BoxTargets(np.arange(2), masks=True), 3, augmentation=augmentation)
    for images, targets in (batch for epoch in range(4) for batch in batches.epoch(epoch)):
        for image, target in zip(images, targets, strict=True):
            seen = seen_classes(image)[: target["size"][0], : target["size"][1]]
            for box, label, mask in zip(target["boxes"], target["labels"], target["masks"], strict=True):
                rows, columns = (seen == label + 1).nonzero().T
                tight = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
                assert (box - tight).abs().max() <= 0.75
                assert (mask == (seen == label + 1)).float().mean() > 0.99
                count += 1
    assert count > 30


def test_ranks_share_out_one_process_s_batches(masks):
    def labels(size, **options):
        batches = SceneBatches(find_masks(masks)["train"], PLAIN, MaskTargets(np.arange(3)), size, seed=5, **options)
        return [targets for _, targets in batches.epoch(1)]

    options = {"augmentation": SceneAugmentation(window="square", jitter=1, **WILD)}
    ranks = [labels(1, rank=rank, world_size=2, **options) for rank in (0, 1)]
    assert torch.equal(
        torch.cat([x for pair in zip(*ranks, strict=True) for x in pair]), torch.cat(labels(2, **options))
    )
    scored = [truth.tolist() for rank in range(4) for batch in labels(4, rank=rank, world_size=4) for truth in batch]
    assert sorted(scored) == sorted(mask.tolist() for _, mask, _ in scenes("train", 6))


def test_windows_avoid_one_class(masks):
    def dominated(share):
        targets, augmentation = MaskTargets(np.arange(3), share), SceneAugmentation(zooms=(3, 3), window="square")
        batches = SceneBatches(find_masks(masks)["train"], PLAIN, targets, 6, augmentation=augmentation)
        windows = [labels for epoch in range(5) for labels in next(batches.epoch(epoch))[1]]
        return sum(labels.flatten().bincount().max() > 0.75 * labels.numel() for labels in windows)

    assert dominated(0.75) <= 2 < 8 <= dominated(1)


def test_jitter_keeps_grey_grey_and_changes_colours():
    image, augmentation = Image.fromarray(np.array([[[90] * 3, [150, 60, 60]]], np.uint8)), SceneAugmentation(jitter=1)
    pixels = np.array([augmentation.recolour(image, np.random.default_rng(seed)) for seed in range(40)])[:, 0]
    assert np.ptp(pixels[:, 0], axis=1).max() <= 1
    assert np.ptp(pixels[:, 0]) > 50
    assert (pixels[:, 1, 1] != pixels[:, 1, 2]).any()
    assert (pixels[:, 1].argmax(1) == 0).all()


def palette(labels):
    image = Image.fromarray(labels)
    image.putpalette([9, 200, 9, 0, 0, 0, 255, 0, 9])
    return image


@pytest.mark.parametrize(
    ("change", "suffix"),
    [
        (palette, ".png"),
        (palette, ".BMP"),
        (lambda labels: Image.fromarray(labels).convert("RGBA"), ".PNG"),
        (lambda labels: Image.fromarray(labels.astype(np.uint16)), ".tif"),
    ],
)
def test_masks_read_alike_however_they_are_stored(masks, change, suffix):
    rewrite_masks(masks, change, suffix)
    (masks / "annotations" / "train" / "._0.png").write_bytes(b"junk")
    assert labels_of(masks) == (["ground", "red", "blue"], [mask.tolist() for _, mask, _ in scenes("train", 6)])


def test_other_layouts_of_masks(masks):
    expected = labels_of(masks)
    (masks / "Training").mkdir()
    (masks / "images" / "train").rename(masks / "Training" / "Images")
    (masks / "annotations" / "train").rename(masks / "Training" / "masks")
    shutil.rmtree(masks / "images")
    assert labels_of(masks) == expected
    assert labels_of(masks / "Training", split="all") == (["0", "1", "2"], expected[1])


def test_ade20k_and_an_ignore_index_leave_out_a_class(masks):
    expected = ["red", "blue"], [(mask.astype(int) - 1).tolist() for _, mask, _ in scenes("train", 6)]
    assert labels_of(masks, ignore_index=0) == expected
    (masks / "classes.txt").unlink()
    (masks / "objectInfo150.txt").write_text("Idx\tRatio\tTrain\tVal\tName\n1\t0.1\t9\t1\tred\n2\t0.1\t9\t1\tblue\n")
    assert labels_of(masks) == expected


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda mask, image: Image.new("L", (40, 48)).save(mask), r"2\.png is 40×48, but its image .* is 48×40"),
        (lambda mask, image: Image.new("L", (48, 40), 9).save(mask), r"2\.png has the label 9.*ignore_index=9"),
        (lambda mask, image: Image.new("RGB", (48, 40), "red").save(mask), r"2\.png holds colours"),
        (lambda mask, image: Image.new("L", (48, 40)).save(mask, "JPEG"), r"2\.png is a JPEG"),
        (lambda mask, image: mask.write_bytes(mask.read_bytes()[:50]), r"Cannot read the image .*2\.png"),
        (lambda mask, image: mask.unlink(), r"no mask for 2\.png"),
        (lambda mask, image: image.unlink(), r"no image for the masks 2\.png"),
        (lambda mask, image: shutil.rmtree(mask.parent), "train split .* has no masks"),
    ],
)
def test_a_bad_mask_is_named(masks, damage, message):
    damage(masks / "annotations" / "train" / "2.png", masks / "images" / "train" / "2.png")
    with pytest.raises(InputError, match=message):
        labels_of(masks)


def test_other_layouts_of_coco(coco):
    expected = [[(name, [x, y, x + w, y + h]) for name, (x, y, w, h) in objects] for *_, objects in scenes("train", 6)]
    assert boxes_of(coco) == expected
    (coco / "train").rename(coco / "train2017")
    file = (coco / "annotations" / "instances_train.json").rename(coco / "annotations" / "instances_train2017.json")
    (coco / "annotations" / "captions_train2017.json").write_text("{}")
    assert boxes_of(coco) == boxes_of(file, "all") == expected
    (coco / "train2017" / "_annotations.coco.JSON").write_text(file.read_text(), "utf-8-sig")
    shutil.rmtree(coco / "annotations")
    assert boxes_of(coco) == boxes_of(coco / "train2017", "all") == expected


def test_awkward_annotations_train_on_what_is_sound(coco):
    edit_coco(coco, "train", add_awkward_cases)
    split = find_coco(coco)["train"]
    assert has_masks(split.store)
    scaling, targets = Scaling(40, 200, 3, (0, 0, 0), (1, 1, 1)), BoxTargets(np.arange(2), masks=True)
    views = lambda scene: SceneAugmentation().views(scene.size, scaling, np.random.default_rng(0))  # noqa: E731
    samples = [targets.sample(scene, views(scene))[2] for scene in split.store.scenes[:3]]
    assert [(len(t["boxes"]), len(t["masks"]), len(t["crowds"])) for t in samples] == [(0, 0, 0), (2, 2, 1), (2, 2, 0)]


def test_boxes_refer_to_the_upright_image(coco):
    path, exif = coco / "train" / "0.png", Image.Exif()
    exif[0x0112] = 6
    Image.open(path).rotate(90, expand=True).save(path, exif=exif)
    scene = find_coco(coco)["train"].store.scenes[0]
    assert np.array_equal(PLAIN.read(scene, scene.size), scenes("train", 1)[0][0])


@pytest.mark.parametrize(
    ("table", "change", "message"),
    [
        ("images", {"file_name": "gone.png"}, r"lacks: gone\.png"),
        ("images", {"width": 96}, r"says that .*0\.png is 96×40"),
        ("images", {"id": 1}, "two images have the same id"),
        ("categories", {"name": None}, "entry 1 of categories needs id and name"),
        ("annotations", {"image_id": 77}, "does not list: 77"),
        ("annotations", {"category_id": 8}, "annotation 1 of image 0 .* category_id 8"),
        ("annotations", {"bbox": [1, 2, 3]}, r"not \[x, y, width, height\]"),
        ("annotations", {"bbox": [1, 2, 3, float("nan")]}, r"not \[x, y, width, height\]"),
        ("annotations", {"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}, "not lists of x, y"),
        ("annotations", {"segmentation": {"size": [40, 48], "counts": [5, 5]}}, "do not add up"),
        ("annotations", {"segmentation": {"size": [4, 4], "counts": "04"}}, "mask's size"),
    ],
)
def test_a_bad_annotation_is_named(coco, table, change, message):
    edit_coco(coco, "train", lambda content: content[table][0].update(change))
    with pytest.raises(InputError, match=message):
        boxes_of(coco)


@pytest.mark.parametrize(
    ("text", "message"), [('{"images": [', "not valid JSON"), (json.dumps([1]), "lists no images")]
)
def test_a_file_that_is_not_coco_is_named(coco, text, message):
    (coco / "annotations" / "instances_train.json").write_text(text)
    with pytest.raises(InputError, match=message):
        boxes_of(coco)


def test_a_missing_pycocotools_names_its_extra(coco, monkeypatch):
    from deepspike.training.tasks import make_task

    monkeypatch.setitem(sys.modules, "pycocotools.coco", None)
    with pytest.raises(InputError, match=r"\.\[detection\]"):
        make_task("detection").open(str(coco))
