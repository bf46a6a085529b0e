"""What detection and segmentation share: their settings, their batches, their starting model and their pictures."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

from PIL import Image
from torch import Tensor, nn

from deepspike.data import Split
from deepspike.data.loading import Loader
from deepspike.data.scene_batches import BoxTargets, MaskTargets, SceneAugmentation, SceneBatches
from deepspike.data.scenes import Scaling, Scene, upright_size
from deepspike.errors import InputError
from deepspike.models import Classifier, Model, model_defaults
from deepspike.models.backbone import Backbone
from deepspike.nn import Norm
from deepspike.recipes import Recipe, setting
from deepspike.training.tasks import pictures, starting
from deepspike.training.tasks.base import Task, evaluating
from deepspike.training.tasks.classification import evaluation_batch_size

_CLASSIFIERS_ONLY = "shift", "erase", "policy", "mixup", "cutmix", "crop_fraction", "interpolation", "loss"
_SIZES = "num_classes", "in_channels", "time_steps"
_FREE = "masks", "proposals", "samples", "detections"
"""The arguments that fine-tuning may change."""
_EXAMPLES = 6
_EXAMPLE_SIDE = 320


def scaling_of(model: Any) -> Scaling:
    scaling = Scaling.from_dict(model.preprocessing)
    starting.require_channels(model, scaling.channels)
    return scaling


def load_backbone(backbone: Backbone, classifier: Classifier) -> None:
    """Give `backbone` the classifier's weights. Layer scales that it lacks become 1, which keeps what it computes."""
    weights = classifier.body.state_dict()
    for name, layer in backbone.body.named_modules():
        if isinstance(layer, Norm) and layer.layer_scale is not None:
            weights.setdefault(f"{name}.layer_scale", layer.layer_scale.new_ones(layer.channels))
    if any(weights[key].shape != slot.shape for key, slot in backbone.body.state_dict().items()):
        raise InputError(f"The model to start from has tables for T = {classifier.input.time_steps}: keep that T.")
    backbone.body.load_state_dict(weights)


class Dense(Task):
    """A task on whole images of any shape, with a model that has a `backbone`."""

    @dataclasses.dataclass(frozen=True)
    class Options:
        longest_side: int = setting(0, "Images are scaled to no longer than this. 0: four times image_size.")
        min_zoom: float = setting(1.0, "Training scales images by a factor from this to max_zoom.", 0.1, 8)
        max_zoom: float = setting(1.0, "See min_zoom.", 0.1, 8)
        window: Literal["whole", "square", "evaluated"] = setting("whole", "The part of a zoomed image to train on.")
        vertical_flip: bool = setting(False, "Turn images upside down at random.")
        jitter: float = setting(0.0, "Strength of random changes to the colours.", most=1.9)

    small_model: ClassVar[str]

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        for key in _CLASSIFIERS_ONLY:
            if getattr(recipe, key) != getattr(Recipe, key):
                raise InputError(f"{key} has no meaning in {self.name}, so drop it.")
        options = self.options
        zooms = options.min_zoom, options.max_zoom
        self.augmentation = SceneAugmentation(
            recipe.crop_area, zooms, options.window, recipe.flip, options.vertical_flip, options.jitter
        )

    @abstractmethod
    def targets(self, split: Split, model: Any) -> MaskTargets | BoxTargets:
        """What reads the split's truths, with the classes numbered as `model` numbers them."""

    def batches(self, split: Split, model: Model, training_size: int | None = None, **loading: Any) -> Loader:
        scaling, augmentation = scaling_of(model), self.augmentation if training_size else None
        size = training_size or evaluation_batch_size(model, 2 * scaling.size**2)
        return SceneBatches(split, scaling, self.targets(split, model), size, augmentation=augmentation, **loading)

    def _architecture(self, source: Any) -> tuple[str, dict[str, Any]]:
        recipe = self.recipe
        if source is not None and source.task == self.name:
            name, own = source.origin
            if fixed := [k for k, value in recipe.model_options.items() if k not in _FREE and own.get(k) != value]:
                raise InputError(f"The model given by --init brings its own {fixed[0]}: drop it from --model-options.")
            return name, own | recipe.model_options
        name = self.small_model if recipe.model == Recipe.model else recipe.model
        defaults, arguments = model_defaults(name), dict(recipe.model_options)
        if "backbone" not in defaults:
            raise InputError(f"{name} is a classifier. To build on it, give --model-options backbone={name} instead.")
        if source is None:
            backbone = arguments.get("backbone", defaults["backbone"])
            return name, arguments | {"time_steps": model_defaults(backbone)["time_steps"]}
        if not isinstance(source, Classifier) or source.origin is None:
            raise InputError(f"The model in {recipe.init} is neither for {self.name} nor one of our classifiers.")
        if given := sorted({"backbone", "backbone_options"} & arguments.keys()):
            raise InputError(f"The model given by --init is the backbone: drop {given[0]} from --model-options.")
        backbone, own = source.origin
        options = {key: value for key, value in own.items() if key not in _SIZES}
        return name, arguments | {"backbone": backbone, "backbone_options": options, "time_steps": own["time_steps"]}

    def _scaling(self, train: Split, source: Model | None) -> Scaling:
        """A model to start from keeps its pixel statistics, and one for this task its sizes too."""
        recipe, size, longest = self.recipe, self.recipe.image_size, self.options.longest_side
        if source is not None and source.task == self.name:
            own = scaling_of(source)
            size, longest = size or own.size, longest or own.longest * (size or own.size) // own.size
            return dataclasses.replace(own, size=size, longest=longest)
        scaling = Scaling.fit(train, size, longest, imagenet=recipe.pixel_statistics == "imagenet")
        if source is None:
            return scaling
        theirs = starting.fit_preprocessing(recipe.replace(image_size=64), train, source)
        return dataclasses.replace(scaling, channels=theirs.channels, mean=theirs.mean, std=theirs.std)

    def new_model(self, train: Split, source: Any, classes: list[str], **settled: Any) -> Any:
        """The recipe's model, on `source` if that is a classifier; or else `source` with heads for `classes`.

        `settled` has arguments that the data decides, where the model takes them.
        """
        name, arguments = self._architecture(source)
        settled = {key: value for key, value in settled.items() if key in model_defaults(name)}
        scaling = self._scaling(train, source)
        model = starting.new_model(self.recipe, name, arguments | settled, classes, scaling.channels)
        if model.task != self.name:
            raise InputError(
                f"{name} is a model for {model.task}. Choose one for {self.name}: {self.small_model}, say."
            )
        model.preprocessing = dataclasses.asdict(scaling)
        if isinstance(source, Classifier):
            load_backbone(model.backbone, source)
        elif source is not None:
            self.copy_weights(source, model)
        return model

    def copy_weights(self, source: Any, model: Any) -> None:
        starting.copy_weights(source, model)

    @abstractmethod
    def interpret(self, model: nn.Module, images: Tensor, sizes: Sequence[tuple[int, int]]) -> list[Any]:
        """What `model` finds in each of `images`, in the pixels of a picture of that width and height."""

    @abstractmethod
    def draw(self, image: Image.Image, found: Any, classes: list[str]) -> Image.Image:
        """`image` with one result of `interpret` on it."""

    @abstractmethod
    def describe(self, found: Any, classes: list[str], size: tuple[int, int], stem: Path | None) -> dict[str, Any]:
        """One result of `interpret` for JSON. Any files of its own are named after `stem`."""

    def _look_at(self, model: Model, scenes: Sequence[Scene], sizes: Sequence[tuple[int, int]]) -> Iterator[Any]:
        scaling = scaling_of(model)
        for scene, size in zip(scenes, sizes, strict=True):
            with evaluating(model) as like:
                images = scaling.batch([scaling.read(scene, scaling.scaled(scene.size))])
                (found,) = self.interpret(model, images.to(like), [size])
            yield found

    def predict(self, model: Model, files: Sequence[str | Path], out: Path | None = None) -> list[dict[str, Any]]:
        classes, predictions = starting.class_names(model), []
        scenes = [Scene(Path(file), upright_size(Path(file))) for file in files]
        results = self._look_at(model, scenes, [scene.size for scene in scenes])
        for scene, name, found in zip(scenes, pictures.distinct_stems(files), results, strict=True):
            prediction = {"file": str(scene.path), "width": scene.size[0], "height": scene.size[1]}
            if out is not None:
                out.mkdir(parents=True, exist_ok=True)
                picture = self.draw(pictures.photograph(scene, scene.size), found, classes)
                prediction["picture"] = pictures.save(picture, out / f"{name}.{self.name}.png")
            predictions.append(prediction | self.describe(found, classes, scene.size, out and out / name))
        return predictions

    def write_examples(self, model: Model, batches: Any, path: Path) -> None:
        scenes = batches.scenes[:: max(1, len(batches.scenes) // _EXAMPLES)][:_EXAMPLES]
        thumbnail = dataclasses.replace(scaling_of(model), size=_EXAMPLE_SIDE, longest=2 * _EXAMPLE_SIDE)
        sizes, classes = [thumbnail.scaled(scene.size) for scene in scenes], starting.class_names(model)
        results = zip(scenes, sizes, self._look_at(model, scenes, sizes), strict=True)
        drawn = [self.draw(pictures.photograph(scene, size), found, classes) for scene, size, found in results]
        pictures.save(pictures.sheet(drawn, columns=3), path)
