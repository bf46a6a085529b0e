"""Random changes to training images, a batch at a time.

Nothing here draws its own random numbers. Each function takes `dice`, uniform values in [0, 1) with a row for
each image, so that an image's fate does not depend on which process handles it.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from deepspike.data.preprocessing import Preprocessing, is_within
from deepspike.errors import InputError, require_count

DICE = 12
CROP, SHIFT, ERASE, POLICY = slice(0, 4), slice(4, 6), slice(6, 11), 11
"""The columns of `dice` that each step uses."""


@dataclass(frozen=True)
class Augmentation:
    """What is done to training images, in the order crop, flip and shift, policy, erase."""

    flip: bool = False
    """Mirror a random half of the images in epoch 0, then the other half, and so on in turn."""
    shift: int = 0
    """Translate by up to this many pixels each way, reflecting at the edges."""
    crop_area: float = 1.0
    """Below 1, take a random resized crop with from this fraction of the area to all of it."""
    erase: float = 0.0
    """The probability of setting a random rectangle to the mean colour."""
    policy: str = ""
    """A timm RandAugment string, such as rand-m9-mstd0.5-inc1."""

    def __post_init__(self) -> None:
        require_count(self.shift, "shift", least=0, most=8192)
        if not is_within(self.crop_area, 0.001, 1):
            raise InputError(f"crop_area must be from 0.001 to 1, not {self.crop_area!r}.")
        if not is_within(self.erase, 0, 1):
            raise InputError(f"erase must be a probability from 0 to 1, not {self.erase!r}.")
        if self.policy:
            _rand_augment(self.policy, (0,))

    def crop_boxes(self, aspects: np.ndarray, dice: np.ndarray) -> np.ndarray:
        """Left, top, right and bottom `[B,4]`, as fractions of images whose width / height is `aspects`."""
        area, ratio, *corner = dice[:, CROP].T
        area = self.crop_area + (1 - self.crop_area) * area
        # Bend the shape towards one that fits. Only where 3:4 to 4:3 allows none does the area give way.
        ratio = np.clip((4 / 3) ** (2 * ratio - 1), aspects * area, aspects / area).clip(3 / 4, 4 / 3)
        sides = np.sqrt([area * ratio / aspects, area * aspects / ratio])
        sides /= sides.max(0).clip(min=1)
        start = (1 - sides) * corner
        return np.concatenate([start, start + sides]).clip(0, 1).T

    def apply(
        self, pixels: np.ndarray, mirrored: np.ndarray, dice: np.ndarray, preprocessing: Preprocessing
    ) -> torch.Tensor:
        """Every step after the crop: uint8 `[B,H,W,C]` to normalised float32 `[B,C,H,W]`."""
        if self.flip or self.shift:
            pixels = _move(pixels, self.shift, mirrored & self.flip, dice[:, SHIFT])
        if self.policy:
            pixels = _apply_policy(pixels, self.policy, preprocessing.mean, dice[:, POLICY])
        images = preprocessing.normalise(pixels)
        if self.erase:
            images.masked_fill_(_rectangles(preprocessing.size, self.erase, dice[:, ERASE]), 0)
        return images


def resample(pixels: np.ndarray, boxes: np.ndarray, size: int, interpolation: str) -> np.ndarray:
    """The fractional `boxes` `[B,4]` of uint8 `[B,H,W,C]`, each scaled to `[size,size,C]`."""
    start, end = torch.from_numpy(2 * boxes - 1).float()[:, :, None].split(2, dim=1)
    x, y = (start + (end - start) * (torch.arange(size) + 0.5) / size).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2).float()
    images = torch.nn.functional.grid_sample(images, grid, interpolation, "border", align_corners=False)
    return images.round_().clamp_(0, 255).byte().permute(0, 2, 3, 1).contiguous().numpy()


def _move(pixels: np.ndarray, shift: int, mirrored: np.ndarray, dice: np.ndarray) -> np.ndarray:
    """Shift and mirror in one gather."""
    count, size, _, channels = pixels.shape
    reflected = np.pad(np.arange(size), shift, "reflect")
    rows, columns = reflected[(dice.T * (2 * shift + 1)).astype(int)[:, :, None] + np.arange(size)]
    columns = np.where(mirrored[:, None], size - 1 - columns, columns)
    rows = (np.arange(count)[:, None] * size + rows) * size
    return pixels.reshape(-1, channels).take(rows[:, :, None] + columns[:, None, :], axis=0)


def _rectangles(size: int, probability: float, dice: np.ndarray) -> torch.Tensor:
    """A mask `[B,1,size,size]` over 2% to a third of each chosen image, with sides from 1:3 to 3:1."""
    chance, area, ratio, *corner = dice.T
    area, ratio = 0.02 + (1 / 3 - 0.02) * area, 3 ** (2 * ratio - 1)
    sides = np.rint(size * np.sqrt([area * ratio, area / ratio])) * (chance < probability)
    offsets = np.arange(size) - np.floor((size - sides + 1) * corner)[:, :, None]
    rows, columns = (offsets >= 0) & (offsets < sides[:, :, None])
    return torch.from_numpy(rows[:, None, :, None] & columns[:, None, None, :])


def _apply_policy(pixels: np.ndarray, policy: str, mean: tuple[float, ...], dice: np.ndarray) -> np.ndarray:
    transform = _rand_augment(policy, mean)
    # timm draws from the global generators, so they are borrowed and then put back as they were.
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        changed = []
        for image, seed in zip(pixels, (dice * 2**32).astype(np.int64).tolist(), strict=True):
            random.seed(seed)
            np.random.seed([seed, 1])  # the same seed would start both generators alike
            changed.append(np.asarray(transform(Image.fromarray(image if len(mean) == 3 else image[..., 0]))))
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
    return np.stack(changed).reshape(pixels.shape)


def _rand_augment(policy: str, mean: tuple[float, ...]) -> Callable[[Image.Image], Image.Image]:
    from timm.data.auto_augment import rand_augment_transform

    fill = tuple(min(max(round(255 * value), 0), 255) for value in mean)
    try:
        return rand_augment_transform(policy, {"img_mean": fill})
    except (AssertionError, AttributeError, ValueError) as error:
        raise InputError(f"policy {policy!r} is not a RandAugment string like rand-m9-mstd0.5-inc1.") from error
