"""Finding the image and its masks among a transform's arguments."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpkern._runtime import torch_compat
from hpkern.ops.color.functional import check_images, check_range
from hpkern.stain import pictures
from hpkern.stain.pictures import Restore, channel_count, is_picture, is_tv_tensor


def batches_in(samples: Any) -> Iterator[Tensor]:
    """As (N, 3, H, W): the image or batch of one sample, or of each in a list or other iterable."""
    if isinstance(samples, str | bytes | os.PathLike):
        raise TypeError(
            f"expected images, got the path {samples!r}; read the file first, or if it is a slide "
            "pass it to hpkern.data.slides.sample_tissue"
        )
    for sample in [samples] if _is_one_sample(samples) else samples:
        leaves = torch_compat.pytree.tree_leaves(sample)
        images = pictures.open_image(leaves[find_image(sample, leaves)])[0].detach()
        if pictures.has_alpha(images):
            images = pictures.to_rgb(images)
        check_images(images)
        check_range(images, synchronize=True)
        yield images if images.ndim == 4 else images[None]


def _is_one_sample(samples: Any) -> bool:
    if isinstance(samples, tuple | list):  # An image with its labels, as a DataLoader gives them.
        coloured = [each for each in samples if is_picture(each) and channel_count(each) in (3, 4)]
        return len(coloured) == 1 or (len(coloured) > 1 and not _look_alike(coloured))
    if isinstance(samples, Tensor | np.ndarray | Mapping):
        return True
    return not (isinstance(samples, Iterable) or hasattr(samples, "__getitem__"))


def _look_alike(candidates: list[Any]) -> bool:
    """Whether the others could be images like the first.

    The (N, H, W) masks of a batch of three or four images only seem to have colour channels.
    """
    first, *others = (getattr(each, "ndim", 3) for each in candidates)
    return any(ndim >= first for ndim in others)


def find_image(sample: Any, leaves: list[Any]) -> int:
    """The position of the image among the sample's leaves."""
    positions = [index for index, leaf in enumerate(leaves) if is_picture(leaf)]
    if not positions:
        kinds = [type(leaf).__name__ for leaf in leaves]
        raise TypeError(f"expected an image as a tensor, NumPy array or PIL image, got {kinds}")
    named = sample.get("image") if isinstance(sample, Mapping) else None
    coloured = [index for index in positions if channel_count(leaves[index]) in (3, 4)]
    axes = max([0, *[getattr(leaves[index], "ndim", 3) for index in coloured]])
    # The masks of a batch of three or four only seem to have channels, and have fewer axes.
    coloured = [index for index in coloured if getattr(leaves[index], "ndim", 3) == axes]
    found = (
        [index for index in positions if is_tv_tensor(leaves[index], "Image")]
        or [index for index in positions if leaves[index] is named]
        # Beside an RGB image, four channels are a mask's.
        or [index for index in coloured if channel_count(leaves[index]) == 3]
        or coloured
    )
    if len(found) > 1:
        raise ValueError(
            f"expected one image or batch, got {len(found)}; stack images into a batch, and wrap "
            "a mask with three or four channels in torchvision.tv_tensors.Mask"
        )
    return (found or positions)[0]


def open_masks(leaves: list[Any], image: int, images: Tensor) -> dict[int, tuple[Tensor, Restore]]:
    """The masks among the leaves, by their position, as ([N,] C, H, W)."""
    batch, size = images.shape[:-3], images.shape[-2:]
    masks = {}
    for index, leaf in enumerate(leaves):
        is_mask = is_tv_tensor(leaf, "Mask")
        if is_tv_tensor(leaf, "BoundingBoxes") or is_tv_tensor(leaf, "KeyPoints"):
            raise TypeError(f"only masks can follow an elastic warp, got {type(leaf).__name__}")
        if index == image or not (is_mask or is_picture(leaf)):
            continue
        shape = tuple(np.shape(leaf))
        channels_last = not isinstance(leaf, Tensor) and shape[:-1] == (*batch, *size)
        if channels_last or (shape[: len(batch)] == batch and shape[len(batch) :][-2:] == size):
            masks[index] = _open_mask(leaf, channels_last, batch)
        elif is_mask or len(shape) >= len(batch) + 2 or (shape == size and shape[:1] != batch):
            # Anything else has too few axes for a mask, and is a batch's labels.
            raise ValueError(
                f"a mask must match its image of shape {tuple(images.shape)}, got {shape}; "
                "pass other arrays around the transform"
            )
    return masks


def _open_mask(leaf: Any, channels_last: bool, batch: torch.Size) -> tuple[Tensor, Restore]:
    mask, restore = pictures.open_picture(leaf, channels_last)
    channels = mask.shape[len(batch) : -2]
    return (
        mask.reshape(*batch, channels.numel(), *mask.shape[-2:]),
        lambda result: restore(result.reshape(*batch, *channels, *result.shape[-2:])),
    )
