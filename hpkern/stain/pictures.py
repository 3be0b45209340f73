"""Turning tensors, arrays and PIL images into RGB tensors, and results back into the same types.

torchvision and Pillow are never imported here: whoever passes their objects has loaded them.
"""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpkern.ops.color.functional import replace_colours
from hpkern.stain.tissue import measuring_backend

Restore = Callable[[Tensor], Any]
"""Gives a result the type and the order of axes that the input had."""


def is_picture(value: Any) -> bool:
    """Whether it could be an image or a mask."""
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim >= 2 and (not is_tv_tensor(value) or is_tv_tensor(value, "Image"))
    return _is_instance(value, "PIL.Image", "Image")


def is_tv_tensor(value: Any, kind: str = "TVTensor") -> bool:
    return type(value) is not Tensor and _is_instance(value, "torchvision.tv_tensors", kind)


def channel_count(picture: Any) -> int:
    if isinstance(picture, Tensor | np.ndarray):
        return picture.shape[-3 if isinstance(picture, Tensor) else -1] if picture.ndim > 2 else 1
    return len(picture.getbands())


def open_image(image: Any) -> tuple[Tensor, Restore]:
    """As ([N,] C, H, W), sharing memory where it can."""
    if isinstance(image, np.ndarray):
        if image.ndim not in (3, 4) or image.shape[-1] not in (3, 4):
            raise ValueError(
                "an array must have three channels, or four with alpha, and the shape (H, W, C) or "
                f"(N, H, W, C), got {image.shape}; pass channels-first data as a tensor"
            )
    elif not isinstance(image, Tensor) and image.mode not in ("RGB", "RGBA"):
        raise ValueError(
            "a PIL image must have three channels, or four with alpha, got mode "
            f'{image.mode!r}; pass image.convert("RGBA"), which keeps any transparency'
        )
    return open_picture(image, channels_last=not isinstance(image, Tensor))


def has_alpha(images: Tensor) -> bool:
    return images.ndim in (3, 4) and images.shape[-3] == 4


def _find_transparent(images: Tensor) -> Tensor | None:
    """A mask of the RGBA pixels that are mostly transparent, or None if there are none."""
    alpha, half = images[..., 3:, :, :], 0.5 if images.is_floating_point() else 128
    if not images.is_cpu or torch.compiler.is_compiling():
        return alpha < half
    if images.dtype == torch.uint8 and images.stride(-3) == 1:
        # As a little-endian word, a pixel has its alpha in the top byte. NumPy's minimum of whole
        # words uses SIMD, and one of every fourth byte would not.
        words = images.movedim(-3, -1).numpy().view("<u4")
        is_opaque = words.min(initial=128 << 24) >= 128 << 24
    else:
        is_opaque = alpha.numel() == 0 or alpha.contiguous().amin() >= half
    return None if is_opaque else alpha < half


def to_rgb(images: Tensor) -> Tensor:
    """The colours of RGBA images, with white in place of the transparent pixels."""
    colours, white = images[..., :3, :, :], 1 if images.is_floating_point() else 255
    transparent = _find_transparent(images)
    return colours if transparent is None else colours.masked_fill(transparent, white)


def with_colours(images: Tensor, colours: Tensor) -> Tensor:
    """A copy of RGBA images, in which all but the transparent pixels have new colours."""
    images = images.detach()
    if colours.dtype != images.dtype:
        images = images.to(colours.dtype) / 255
    if images.ndim == 3:
        return with_colours(images[None], colours[None])[0]
    return replace_colours(images, colours, measuring_backend())


def open_picture(picture: Any, channels_last: bool) -> tuple[Tensor, Restore]:
    if is_tv_tensor(picture):
        return picture.as_subclass(Tensor), lambda result: result.as_subclass(type(picture))
    if isinstance(picture, Tensor):
        return picture, lambda result: result

    def restore(result: Tensor) -> Any:
        is_array = isinstance(picture, np.ndarray)
        if not is_array and result.dtype != tensor.dtype:
            return result  # A PIL image cannot hold floats in colour.
        if result.dtype == torch.bfloat16:
            raise TypeError("NumPy has no bfloat16; pass a tensor, or choose another dtype")
        array = result.numpy()
        if channels_last:  # NumPy moves an axis in a fraction of torch's time.
            array = array.swapaxes(-3, -2).swapaxes(-2, -1)
        return array if is_array else _pil_like(picture, array)

    tensor = _from_numpy(np.asarray(picture), channels_last)
    return tensor, restore


def _from_numpy(array: np.ndarray, channels_last: bool) -> Tensor:
    if min(array.strides) < 0 or not array.dtype.isnative:  # A tensor can hold neither.
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    elif not array.flags.writeable:  # It is only read, but torch would warn.
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array.swapaxes(-1, -2).swapaxes(-2, -3) if channels_last else array)


def _pil_like(original: Any, array: np.ndarray) -> Any:
    image = sys.modules["PIL.Image"].fromarray(array)
    if original.mode == "P":
        image.putpalette(original.getpalette())
    return image


def _is_instance(value: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))
