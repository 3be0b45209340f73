"""Stain and HSV jitter, and the augmentation groups. benchmarks/test_stain.py adds the peers."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hpkern._runtime.backends import use_backend
from hpkern.bench.harness import Comparison, Contender, on_each_backend, require_close
from hpkern.ops.color import reference
from hpkern.ops.color.functional import hed_jitter, hsv_jitter
from hpkern.ops.color.primitives import KERNELS
from hpkern.stain.groups import augmentation
from hpkern.stain.jitter import HEDJitter

Shape = tuple[int, ...]  # images, height, width
Peers = Sequence[Contender]

LAYOUTS = {"planar": torch.contiguous_format, "interleaved": torch.channels_last}
_STANDARDISED: dict[str, Any] = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_MAX_PIXELS = 2**27  # The reference needs about 100 bytes for each.
_CHECKED_ROWS = 64


def comparisons(shape: Shape, device: str) -> Iterator[Comparison]:
    if len(shape) != 3 or _pixels(shape) > _MAX_PIXELS:
        raise ValueError(
            f"the shape must be images×height×width, {_MAX_PIXELS:,} pixels at most, got {shape}"
        )
    for layout in LAYOUTS:
        yield hed(shape, layout, device)
        yield hsv(shape, layout, device)
    yield standardised(shape, "interleaved", device)
    yield backward(shape, "planar", device)
    yield module((1, *shape[1:]), device)
    yield group("hed-light", shape, device)


def hed(shape: Shape, layout: str, device: str, peers: Peers = ()) -> Comparison:
    return _of_function(
        "HED jitter, uint8", hed_jitter, reference.hed_jitter, 6, shape, layout, device, peers
    )


def hsv(shape: Shape, layout: str, device: str, peers: Peers = ()) -> Comparison:
    def per_image(jitter: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda images, _, beta: jitter(images, *beta.view(3, -1)[:2])

    functions = per_image(hsv_jitter), per_image(reference.hsv_jitter)
    return _of_function("HSV jitter, uint8", *functions, 6, shape, layout, device, peers)


def standardised(shape: Shape, layout: str, device: str, peers: Peers = ()) -> Comparison:
    kernel, plain = (
        functools.partial(each, **_STANDARDISED) for each in (hed_jitter, reference.hed_jitter)
    )
    return _of_function(
        "HED jitter, uint8 to standardised float32", kernel, plain, 15, shape, layout, device, peers
    )


def backward(shape: Shape, layout: str, device: str) -> Comparison:
    def gradients(jitter: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def run(*inputs: Tensor) -> Tensor:
            leaves = [each.detach().requires_grad_() for each in inputs]
            result = jitter(*leaves)
            return torch.autograd.grad(result, leaves, result.detach())[1]

        return run

    functions = gradients(hed_jitter), gradients(reference.hed_jitter)
    return _of_function(
        "HED jitter and its gradients, float32",
        *functions,
        60,
        shape,
        layout,
        device,
        dtype=torch.float32,
    )


def module(shape: Shape, device: str, peers: Peers = ()) -> Comparison:
    return _of_transform("HEDJitter", HEDJitter(), shape, device, peers)


def group(name: str, shape: Shape, device: str, peers: Peers = ()) -> Comparison:
    return _of_transform(f"augmentation({name!r})", augmentation(name), shape, device, peers)


def _of_function(
    job: str,
    kernel: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    bytes_per_pixel: int,
    shape: Shape,
    layout: str,
    device: str,
    peers: Peers = (),
    dtype: torch.dtype = torch.uint8,
) -> Comparison:
    def check(images: Tensor, *parameters: Tensor) -> None:
        strip = images[:, :, :_CHECKED_ROWS]
        result = kernel(strip, *parameters)
        exact = plain(strip, *(each.double() for each in parameters))
        require_close(result, exact, 1e-4 if result.is_floating_point() else 1)

    copy = Contender(
        "copy of the input", lambda images, *_: images.clone(), 6 * dtype.itemsize * _pixels(shape)
    )
    return Comparison(
        f"{job}, {_label(shape)} {layout}",
        lambda: _inputs(shape, layout, device, dtype),
        check,
        [
            *on_each_backend(KERNELS, "hpkern", kernel, device, bytes_per_pixel * _pixels(shape)),
            copy,
            Contender("plain PyTorch", plain),
            *peers,
        ],
    )


def _of_transform(
    job: str, transform: Callable[..., Any], shape: Shape, device: str, peers: Peers
) -> Comparison:
    def check(images: Tensor) -> None:
        torch.manual_seed(0)
        result = transform(images[:2])
        torch.manual_seed(0)
        with use_backend("reference"):
            require_close(result, transform(images[:2]), 1)

    # A named GPU back end would refuse a group, whose other steps it has no kernels for.
    contenders = [Contender("hpkern", transform)] if shape[0] > 1 or device != "cpu" else []
    if device == "cpu":
        contenders.append(
            Contender(
                "hpkern, array by array",
                lambda arrays: [transform(each) for each in arrays],
                prepare=as_arrays,
            )
        )
    return Comparison(
        f"{job}, {_label(shape)} uint8",
        lambda: _inputs(shape, "interleaved", device, torch.uint8)[:1],
        check,
        [*contenders, *peers],
    )


def as_arrays(images: Tensor, *parameters: Tensor) -> list[Any]:
    """A comparison's inputs for code that takes contiguous H×W×3 arrays."""
    return [each.contiguous().numpy() for each in (images.movedim(1, -1), *parameters)]


def _inputs(shape: Shape, layout: str, device: str, dtype: torch.dtype) -> list[Tensor]:
    count, height, width = shape
    images = torch.empty(
        count, 3, height, width, dtype=dtype, device=device, memory_format=LAYOUTS[layout]
    )
    images = images.random_() if dtype == torch.uint8 else images.uniform_()
    gain, beta = torch.empty(2, count, 3, device=device).uniform_(-0.05, 0.05)
    return [images, 1 + gain, beta]


def _pixels(shape: Shape) -> int:
    return torch.Size(shape).numel()


def _label(shape: Shape) -> str:
    return "×".join(map(str, shape))
