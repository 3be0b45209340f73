"""Warping beside `grid_sample`, and local NCC beside box filters in plain PyTorch."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from hpkern import functional as HF
from hpkern import reference
from hpkern.bench.harness import Comparison, Contender, on_each_backend, require_close
from hpkern.ops.spatial.primitives import KERNELS

Size = tuple[int, ...]
Function = Callable[..., Tensor]

_TOLERANCE = 1e-4
_AS_USUAL = "grid_sample, as VoxelMorph calls it"


def warp_comparisons(size: Size, device: str) -> Iterator[Comparison]:
    """Warping one channel and composing a field with itself, with the gradients of all inputs."""
    _check_size(size)

    @functools.cache
    def identity() -> tuple[Tensor, Tensor]:
        grid = F.affine_grid(torch.eye(3, 4, device=device)[None], [1, 1, *size], False)
        return grid, 2 / grid.new_tensor(size[::-1])

    def grid_sample(volume: Tensor, field: Tensor, padding: str = "zeros") -> Tensor:
        grid, scale = identity()
        grid = grid.addcmul(field.flip(1).movedim(1, -1), scale)
        return F.grid_sample(volume, grid, "bilinear", padding, align_corners=False)

    yield from _comparisons(
        "Warp",
        size,
        device,
        lambda: [torch.rand(1, 1, *size, device=device), _smooth_field(size, device)],
        HF.warp,
        {"grid_sample": grid_sample, _AS_USUAL: plain_warp},
        exact=reference.warp,
        volumes_moved=(5, 14),
    )
    yield from _comparisons(
        "Compose",
        size,
        device,
        lambda: [_smooth_field(size, device)],
        lambda field: HF.compose_fields(field, field),
        {
            "grid_sample": lambda field: field + grid_sample(field, field, "border"),
            _AS_USUAL: lambda field: field + plain_warp(field, field),
        },
        exact=lambda field: reference.compose_fields(field, field),
        volumes_moved=(6, 15),
    )


def plain_warp(volume: Tensor, field: Tensor) -> Tensor:
    """`warp` through `grid_sample`, with its grid made anew."""
    sizes = field.shape[2:]
    voxels = torch.meshgrid([torch.arange(n, device=field.device) for n in sizes], indexing="ij")
    grid = [2 * (voxels[axis] + field[:, axis]) / (sizes[axis] - 1) - 1 for axis in (2, 1, 0)]
    return F.grid_sample(volume, torch.stack(grid, -1), align_corners=True)


def ncc_comparisons(
    size: Size, window: int, device: str, peers: Mapping[str, Function] | None = None
) -> Iterator[Comparison]:
    """With the gradient of one image, as in training."""
    _check_size(size)

    def box_filters(first: Tensor, second: Tensor) -> Tensor:
        """As it is usually written, which float32 rounding spoils on bright, flat regions."""
        sums = torch.cat([first, second, first * first, second * second, first * second], 1)
        for shape in (window, 1, 1), (1, window, 1), (1, 1, window):
            sums = F.conv3d(sums, sums.new_ones(5, 1, *shape), padding="same", groups=5)
        a, b, aa, bb, ab = sums.unbind(1)
        count = window**3
        spread = (aa - a * a / count) * (bb - b * b / count)
        return -((ab - a * b / count).square() / (spread + 1e-5)).mean()

    yield from _comparisons(
        f"Local NCC, window {window},",
        size,
        device,
        lambda: [torch.rand(1, 1, *size, device=device) for _ in range(2)],
        functools.partial(HF.local_ncc, window=window),
        {"box filters": box_filters, **(peers or {})},
        exact=box_filters,
        volumes_moved=(2, 5),
        gradients=1,
    )


def _comparisons(
    job: str,
    size: Size,
    device: str,
    draw: Callable[[], list[Tensor]],
    ours: Function,
    peers: Mapping[str, Function],
    exact: Function,
    volumes_moved: tuple[int, int],
    gradients: int | None = None,
) -> Iterator[Comparison]:
    """The forward pass, and forward + backward. The last input is the upstream gradient."""

    def make_inputs() -> list[Tensor]:
        inputs = draw()
        upstream = torch.rand_like(ours(*inputs))
        for leaf in inputs[:gradients]:
            leaf.requires_grad_()
        return [*inputs, upstream]

    @torch.no_grad()
    def check(*inputs: Tensor) -> None:
        expected = exact(*(each.double() for each in inputs[:-1]))
        require_close(ours(*inputs[:-1]), expected, _TOLERANCE)

    passes = {"forward": _forward, "forward + backward": _both_passes}
    for (name, run), volumes in zip(passes.items(), volumes_moved, strict=True):
        least_bytes = 4 * volumes * math.prod(size)
        contenders = [
            *on_each_backend(KERNELS, "hpkern", functools.partial(run, ours), device, least_bytes),
            *(Contender(peer, functools.partial(run, each)) for peer, each in peers.items()),
        ]
        yield Comparison(
            f"{job} {name}: {'×'.join(map(str, size))}", make_inputs, check, contenders
        )


def _check_size(size: Size) -> None:
    if len(size) != 3:
        raise ValueError(f"the size must be DxHxW, got {size}")


def _smooth_field(size: Size, device: str) -> Tensor:
    """Like one between two brains: a few voxels long, and turning over about sixteen."""
    knots = 3 * torch.randn(1, 3, *(side // 16 + 2 for side in size), device=device)
    return F.interpolate(knots, size, mode="trilinear", align_corners=True)


@torch.no_grad()
def _forward(function: Function, *inputs: Tensor) -> Tensor:
    return function(*inputs[:-1])


def _both_passes(function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
    *arguments, upstream = inputs
    leaves = [each for each in arguments if each.requires_grad]
    return torch.autograd.grad(function(*arguments), leaves, upstream)
