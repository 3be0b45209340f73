"""Finding the image and its masks among a transform's arguments, and giving back the same types.

torchvision and Pillow are never imported here: whoever passes their objects has loaded them.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree  # as torchvision's transforms do

from hpkern.ops.color import arguments

Restore = Callable[[Tensor], Any]
Transform = Callable[[Tensor, list[Tensor]], tuple[Tensor, list[Tensor]]]


class ImageTransform(nn.Module):
    """Takes an image or a batch, alone or within tuples, lists and dicts, and returns the same.

    The image is the `tv_tensors.Image`, else the entry "image", else the first tensor, array or PIL
    image with three channels. Masks are `tv_tensors.Mask`s and other pictures of the image's size.
    """

    moves_pixels = False

    def __init__(self) -> None:
        super().__init__()
        self._checked_on_gpu = False

    def transform(self, images: Tensor, masks: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Images are ([N,] 3, H, W); masks, ([N,] C, H, W), come only if `moves_pixels`."""
        raise NotImplementedError

    def forward(self, *inputs: Any) -> Any:
        """The transformed sample. Several arguments come back as a tuple."""
        return self._on_sample(inputs[0] if len(inputs) == 1 else inputs, self.transform)

    def _on_sample(self, sample: Any, transform: Transform) -> Any:
        if _is_picture(sample):  # the common case skips the walk
            images, restore = _open_image(sample)
            return restore(transform(images, [])[0])
        leaves, structure = pytree.tree_flatten(sample)
        index = _find_image(sample, leaves)
        images, restore = _open_image(leaves[index])
        masks = _open_masks(leaves, index, images) if self.moves_pixels else {}
        images, moved = transform(images, [mask for mask, _ in masks.values()])
        leaves[index] = restore(images)
        for (position, (_, restore)), mask in zip(masks.items(), moved, strict=True):
            leaves[position] = restore(mask)
        return pytree.tree_unflatten(leaves, structure)

    def check_first_gpu_batch(self, images: Tensor) -> None:
        """Looking at the range of floats stalls a GPU, so it is done once."""
        due = not (images.is_cpu or images.is_meta or self._checked_on_gpu)
        if due and images.is_floating_point() and not torch.compiler.is_compiling():
            arguments.require_colours(images)
            self._checked_on_gpu = images.numel() > 0


def batches_in(samples: Any) -> Iterator[Tensor]:
    """As (N, 3, H, W): the image or batch of one sample, or of each in a list or other iterable."""
    if isinstance(samples, str | bytes | os.PathLike):
        raise TypeError(f"expected images, got the path {samples!r}; read the file first")
    is_one = isinstance(samples, Tensor | np.ndarray | Mapping) or not (
        isinstance(samples, Iterable) or hasattr(samples, "__getitem__")
    )
    if isinstance(samples, tuple | list):  # an image with its labels, as a DataLoader gives them
        is_one = sum(_is_picture(x) and _has_three_channels(x) for x in samples) == 1
    for sample in [samples] if is_one else samples:
        leaves = pytree.tree_leaves(sample)
        images, _ = _open_image(leaves[_find_image(sample, leaves)])
        arguments.require_colours(images)
        yield images.detach() if images.ndim == 4 else images.detach()[None]


def _is_a(value: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _is_tagged(value: Any, kind: str = "TVTensor") -> bool:
    return type(value) is not Tensor and _is_a(value, "torchvision.tv_tensors", kind)


def _is_picture(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim >= 2 and (not _is_tagged(value) or _is_tagged(value, "Image"))
    return _is_a(value, "PIL.Image", "Image")


def _has_three_channels(picture: Any) -> bool:
    if isinstance(picture, Tensor | np.ndarray):
        return picture.ndim >= 3 and picture.shape[-3 if isinstance(picture, Tensor) else -1] == 3
    return len(picture.getbands()) >= 3


def _find_image(sample: Any, leaves: list[Any]) -> int:
    pictures = [index for index, leaf in enumerate(leaves) if _is_picture(leaf)]
    if not pictures:
        kinds = [type(leaf).__name__ for leaf in leaves]
        raise TypeError(f"expected an image as a tensor, NumPy array or PIL image, got {kinds}")
    named = sample.get("image") if isinstance(sample, Mapping) else None
    found = (
        [index for index in pictures if _is_tagged(leaves[index], "Image")]
        or [index for index in pictures if leaves[index] is named]
        or [index for index in pictures if _has_three_channels(leaves[index])]
    )
    if len(found) > 1 and _is_in_doubt([leaves[index] for index in found]):
        raise ValueError(
            f"expected one image or batch, got {len(found)}; stack images into a batch, and wrap "
            "a mask with three channels in torchvision.tv_tensors.Mask"
        )
    return (found or pictures)[0]


def _is_in_doubt(candidates: list[Any]) -> bool:
    """Beside a batch of three images, their masks only seem to have three channels."""
    first, *others = (getattr(each, "ndim", 3) for each in candidates)
    return any(ndim >= first for ndim in others)


def _open_image(image: Any) -> tuple[Tensor, Restore]:
    if isinstance(image, np.ndarray):
        if image.ndim not in (3, 4) or image.shape[-1] != 3:
            raise ValueError(
                "an array must have three channels and the shape (H, W, 3) or (N, H, W, 3), got "
                f"{image.shape}; convert it to RGB, or pass channels-first data as a tensor"
            )
    elif not isinstance(image, Tensor) and image.mode != "RGB":
        raise ValueError(
            f"a PIL image must have three channels, got mode {image.mode!r}; "
            'pass image.convert("RGB")'
        )
    images, restore = _open(image, channels_last=not isinstance(image, Tensor))
    arguments.check_images(images)
    return images, restore


def _open_masks(leaves: list[Any], image: int, images: Tensor) -> dict[int, tuple[Tensor, Restore]]:
    batch, size = images.shape[:-3], images.shape[-2:]
    masks = {}
    for index, leaf in enumerate(leaves):
        tagged = _is_tagged(leaf, "Mask")
        if _is_tagged(leaf, "BoundingBoxes") or _is_tagged(leaf, "KeyPoints"):
            raise TypeError(f"only masks can follow an elastic warp, got {type(leaf).__name__}")
        if index == image or not (tagged or _is_picture(leaf)):
            continue
        shape = tuple(np.shape(leaf))
        channels_last = not isinstance(leaf, Tensor) and shape[:-1] == (*batch, *size)
        if channels_last or (shape[: len(batch)] == batch and shape[len(batch) :][-2:] == size):
            masks[index] = _open_mask(leaf, channels_last, batch)
        elif tagged or len(shape) >= len(batch) + 2 or (shape == size and shape[:1] != batch):
            # Anything else has too few axes for a mask, and is a batch's labels.
            raise ValueError(
                f"a mask must match its image of shape {tuple(images.shape)}, got {shape}; "
                "pass other arrays around the transform"
            )
    return masks


def _open_mask(leaf: Any, channels_last: bool, batch: torch.Size) -> tuple[Tensor, Restore]:
    mask, restore = _open(leaf, channels_last)
    channels = mask.shape[len(batch) : -2]
    return (
        mask.reshape(*batch, channels.numel(), *mask.shape[-2:]),
        lambda result: restore(result.reshape(*batch, *channels, *result.shape[-2:])),
    )


def _open(picture: Any, channels_last: bool) -> tuple[Tensor, Restore]:
    if _is_tagged(picture):
        return picture.as_subclass(Tensor), lambda result: result.as_subclass(type(picture))
    if isinstance(picture, Tensor):
        return picture, lambda result: result

    def restore(result: Tensor) -> Any:
        is_array = isinstance(picture, np.ndarray)
        if not is_array and result.dtype != tensor.dtype:
            return result  # a PIL image cannot hold standardised colours
        if result.dtype == torch.bfloat16:
            raise TypeError("NumPy has no bfloat16; pass a tensor, or choose another dtype")
        array = result.numpy()
        if channels_last:  # NumPy moves an axis in a fraction of torch's time
            array = array.swapaxes(-3, -2).swapaxes(-2, -1)
        return array if is_array else _pil_like(picture, array)

    tensor = _from_numpy(np.asarray(picture), channels_last)
    return tensor, restore


def _from_numpy(array: np.ndarray, channels_last: bool) -> Tensor:
    if min(array.strides) < 0 or not array.dtype.isnative:  # which tensors cannot hold
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    elif not array.flags.writeable:  # it is only read, but torch would warn
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array.swapaxes(-1, -2).swapaxes(-2, -3) if channels_last else array)


def _pil_like(original: Any, array: np.ndarray) -> Any:
    image = sys.modules["PIL.Image"].fromarray(array)
    if original.mode == "P":
        image.putpalette(original.getpalette())
    return image
