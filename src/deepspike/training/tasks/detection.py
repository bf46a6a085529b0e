"""Object detection, with a mask for each object where the data has them."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, distributed, nn
from torchvision.models.detection.roi_heads import paste_masks_in_image

from deepspike.data import Split
from deepspike.data.coco import find_coco, has_masks, pycocotools, run_lengths
from deepspike.data.loading import Batch
from deepspike.data.scene_batches import BoxTargets
from deepspike.data.scenes import Scene, Size, store_of
from deepspike.errors import InputError, printable
from deepspike.models import Model
from deepspike.training.tasks import pictures, starting
from deepspike.training.tasks.base import Metric, Scores, evaluating
from deepspike.training.tasks.dense import Dense

_SHOWN_SCORE = 0.5
"""Pictures and the terminal show the objects that score at least this. JSON has them all."""

Record = dict[str, Any]
"""An object in COCO's terms: `category_id`, `bbox`, perhaps `segmentation`, and `score` or `iscrowd`."""


def _corner_and_size(box: Sequence[float]) -> list[float]:
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def _masks(found: dict[str, Tensor], size: Size) -> Iterator[np.ndarray]:
    """Each object's mask [H, W], one at a time, since a hundred of them can outgrow the memory."""
    for mask, box in zip(found["masks"], found["boxes"], strict=True):
        yield (paste_masks_in_image(mask[None, None], box[None], size[::-1])[0, 0] >= 0.5).numpy()


def _found_records(found: dict[str, Tensor], size: Size) -> list[Record]:
    rows = zip(*(found[key].tolist() for key in ("labels", "boxes", "scores")), strict=True)
    records = [{"category_id": label, "bbox": _corner_and_size(box), "score": score} for label, box, score in rows]
    for record, mask in zip(records, _masks(found, size) if "masks" in found else (), strict=False):
        coded = pycocotools("mask").encode(np.asfortranarray(mask, np.uint8))
        record["segmentation"] = {"size": coded["size"], "counts": coded["counts"].decode()}
    return records


def _true_records(scene: Scene, labels: np.ndarray, masks: bool) -> list[Record]:
    objects = scene.truth
    return [
        {"category_id": label, "bbox": _corner_and_size(box), "iscrowd": int(objects.crowds[index])}
        | ({"segmentation": run_lengths(scene, index)} if masks else {})
        for index, (label, box) in enumerate(zip(labels.tolist(), objects.boxes.tolist(), strict=True))
    ]


def average_precisions(
    truths: Sequence[list[Record]], guesses: Sequence[list[Record]], classes: int, kind: str = "bbox"
) -> np.ndarray:
    """pycocotools' AP [IoU from 0.5 to 0.95, classes] from each image's records; NaN for a class with no objects."""
    with redirect_stdout(io.StringIO()):  # it prints its progress
        sets = []
        for images in truths, guesses:
            records = [record | {"image_id": image} for image, records in enumerate(images) for record in records]
            coco = pycocotools("coco").COCO()
            coco.dataset = {
                "images": [{"id": image, "height": 0, "width": 0} for image in range(len(images))],
                "categories": [{"id": label} for label in range(classes)],
                # An id of 0 would be read as "unmatched". Areas only sort objects by size, which is not reported.
                "annotations": [record | {"id": number, "area": 1} for number, record in enumerate(records, 1)],
            }
            coco.createIndex()
            sets.append(coco)
        judge = pycocotools("cocoeval").COCOeval(*sets, kind)
        judge.params.areaRng, judge.params.maxDets = judge.params.areaRng[:1], [100]
        judge.evaluate()
        judge.accumulate()
    precisions = judge.eval["precision"][..., 0, 0].mean(1)
    return np.where(precisions < 0, np.nan, precisions)


def _from_all_ranks(items: list[Any]) -> list[Any]:
    if not distributed.is_initialized():
        return items
    gathered: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(gathered, items)
    return [item for part in gathered for item in part]


class Detection(Dense):
    name = "detection"
    metric = Metric("ap50", "AP50")
    small_model = "espikeformer_det_small"

    def open(self, source: str) -> Mapping[str, Split]:
        pycocotools("coco")  # its absence should not wait for the end of an epoch
        return find_coco(source)

    def targets(self, split: Split, model: Any) -> BoxTargets:
        store = store_of(split)
        return BoxTargets(store.lookup(starting.class_names(model)), model.mask_head is not None and has_masks(store))

    def starting_model(self, train: Split, source: Model | None) -> Model:
        masks = has_masks(store_of(train))
        if (wanted := self.recipe.model_options.get("masks", masks)) and not masks:
            raise InputError(f"Most objects in {self.recipe.data} have no segmentation, so drop masks=true.")
        return self.new_model(train, source, train.classes, masks=wanted)

    def copy_weights(self, source: Any, model: Any) -> None:
        """A mask head that only one of them has is left out."""
        head = model.mask_head
        if head is None or source.mask_head is None:
            source.mask_head = model.mask_head = None
        starting.copy_weights(source, model)
        model.mask_head = head

    def loss(self, network: nn.Module, inputs: Tensor, targets: Any) -> tuple[Tensor, dict[str, Tensor]]:
        losses = network(inputs, torch.stack([target["size"] for target in targets]), targets)
        return torch.stack(list(losses.values())).sum(), {
            f"{key}_loss": value.detach() for key, value in losses.items()
        }

    def interpret(self, model: nn.Module, images: Tensor, sizes: Sequence[Size]) -> list[dict[str, Tensor]]:
        results = [{key: value.cpu() for key, value in found.items()} for found in model(images)]
        for found, (width, height) in zip(results, sizes, strict=True):
            found["boxes"] = found["boxes"] * torch.tensor([width / images.shape[-1], height / images.shape[-2]] * 2)
        return results

    def evaluate(self, model: Any, batches: Iterable[Batch]) -> Scores:
        """COCO's `ap`, `ap50` and `ap75` of boxes, and `ap50_by_class`; with masks, also `mask_ap` and `mask_ap50`."""
        classes, images = starting.class_names(model), []
        with evaluating(model) as like:
            for inputs, truths in batches:
                results = self.interpret(model, inputs.to(like), [truth["scene"].size for truth in truths])
                for found, truth in zip(results, truths, strict=True):
                    found = found if truth["masks"] else {key: found[key] for key in found.keys() - {"masks"}}
                    guessed = _found_records(found, truth["scene"].size)
                    images.append((str(truth["scene"].path), _true_records(**truth), guessed, truth["masks"]))
        # In one order on any number of ranks, since pycocotools breaks ties of score by it.
        images = sorted(_from_all_ranks(images), key=lambda image: image[0])
        true, guesses = [image[1] for image in images], [image[2] for image in images]
        if all(record["iscrowd"] for records in true for record in records):
            raise InputError("The images to evaluate have no objects. Give data with more annotated images.")
        boxes = average_precisions(true, guesses, len(classes))
        means = {"ap50": boxes[0], "ap75": boxes[5], "ap": boxes}
        if images[0][3]:
            masks = average_precisions(true, guesses, len(classes), "segm")
            means |= {"mask_ap50": masks[0], "mask_ap": masks}
        by_class = {name: ap for name, ap in zip(classes, boxes[0].tolist(), strict=True) if not np.isnan(ap)}
        scores = {key: float(np.nanmean(values)) for key, values in means.items()}
        return {"samples": len(images)} | scores | {"ap50_by_class": by_class}

    def summary(self, scores: Scores) -> str:
        masks = f", mask AP50 {scores['mask_ap50']:.2%}, mask AP {scores['mask_ap']:.2%}" if "mask_ap" in scores else ""
        return f"AP50 {scores['ap50']:.2%}, AP {scores['ap']:.2%}{masks}"

    def draw(self, image: Image.Image, found: dict[str, Tensor], classes: list[str]) -> Image.Image:
        # The best go last, and so on top.
        shown = {key: value[found["scores"] >= _SHOWN_SCORE].flip(0) for key, value in found.items()}
        labels, colours = shown["labels"].tolist(), pictures.colours(len(classes))
        for label, mask in zip(labels, _masks(shown, image.size) if "masks" in shown else (), strict=False):
            pictures.tint(image, mask, colours[label])
        for label, box, score in zip(labels, shown["boxes"].tolist(), shown["scores"].tolist(), strict=True):
            pictures.draw_box(image, box, f"{classes[label]} {score:.0%}", colours[label])
        return image

    def describe(self, found: dict[str, Tensor], classes: list[str], size: Size, stem: Path | None) -> dict[str, Any]:
        """`objects`, each with `label`, `index`, `score`, and `bbox` and any `segmentation` as COCO has them."""
        objects = []
        for record in _found_records(found, size):
            index, box = record.pop("category_id"), [round(value, 2) for value in record["bbox"]]
            objects.append({"label": classes[index], "index": index} | record | {"bbox": box})
        return {"objects": objects}

    def line(self, prediction: dict[str, Any]) -> str:
        counts = Counter(each["label"] for each in prediction["objects"] if each["score"] >= _SHOWN_SCORE)
        listed = ", ".join(f"{count} {label}" for label, count in counts.most_common()) or "nothing"
        return f"{printable(prediction['file'])}\t{printable(listed)}"
