"""The VoxelMorph network of Pinheiro Junior (2024), with each way of pooling that it compares."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpkern.nn.pooling import BPCAPool3d, BPCAUnpool3d
from hpkern.ops.bpca.functional import Basis
from hpkern.ops.conv.functional import conv3d
from hpkern.ops.spatial.functional import compose_fields, integrate_velocity, warp

# How each level is halved, from fine to coarse.
VARIANTS = {
    "strided": ("stride",) * 4,
    "max": ("max",) * 4,
    "bpca": ("bpca",) * 4,
    "max-bpca": ("max", "max", "max", "bpca"),
    "bpca-max": ("bpca", "bpca", "bpca", "max"),
    "bpca-revert": ("bpca",) * 4,
    "avg": ("avg",) * 4,
}
SLOPE = 0.2


class VoxelMorph(nn.Module):
    """A U-Net from a moving and a fixed image, (N, 1, D, H, W) each, to a displacement field.

    The field is float32 or wider, and follows `hpkern.functional.warp`. Any size works: an odd one
    is halved upwards. With the default arguments this is the thesis's network.

    Args:
        variant: One of `VARIANTS`. "bpca-revert" unpools the decoder with the encoder's bases,
            and the others upsample by nearest neighbour. "avg" is a control.
        width: Channels of the U-Net. The last two blocks have half as many.
        half_resolution: Stop the decoder one level early, and enlarge the field trilinearly.
        squarings: If positive, the U-Net gives a velocity, which is integrated in so many steps.
        standardize: Z-score each image, and start from He's weights, which keep the variance.
            With PyTorch's default weights the signal fades, and learning is slow to begin.
    """

    def __init__(
        self,
        variant: str = "bpca",
        width: int = 32,
        *,
        half_resolution: bool = False,
        squarings: int = 0,
        standardize: bool = False,
    ) -> None:
        super().__init__()
        if variant not in VARIANTS:
            raise ValueError(f"the variant must be one of {tuple(VARIANTS)}, got {variant!r}")
        if width < 2:
            raise ValueError(f"the width must be at least 2, got {width}")
        self.half_resolution, self.squarings = half_resolution, squarings
        self.standardize = standardize
        strided = variant == "strided"
        last_skip = 0 if half_resolution else 2 if strided else width
        self.encoder = nn.ModuleList(
            _convolution(channels, width, stride=2 if strided else 1)
            for channels in (2, width, width, width)
        )
        self.pools = nn.ModuleList(_pool(kind) for kind in VARIANTS[variant] if not strided)
        self.unpool = BPCAUnpool3d(2) if variant == "bpca-revert" else None
        self.decoder = nn.ModuleList(
            _convolution(width + skip, width) for skip in (0, width, width, width, last_skip)
        )
        self.refiner = nn.ModuleList(
            _convolution(channels, width // 2) for channels in (width, width // 2)
        )
        self.head = nn.Conv3d(width // 2, 3, 3, padding=1)
        nn.init.normal_(self.head.weight, std=1e-5)
        self.head.bias = nn.Parameter(torch.zeros(3))
        if standardize:
            for layer in self.hidden_layers():
                nn.init.kaiming_normal_(layer.weight, SLOPE)
                layer.bias = nn.Parameter(torch.zeros(layer.out_channels))

    def hidden_layers(self) -> list[nn.Conv3d]:
        layers = (each for each in self.modules() if isinstance(each, nn.Conv3d))
        return [layer for layer in layers if layer is not self.head]

    def forward(self, moving: Tensor, fixed: Tensor, passes: int = 1) -> Tensor:
        """Each pass after the first registers the warped image, and the fields are composed."""
        field = self.displacement(self.velocity(moving, fixed), fixed.shape[2:])
        for _ in range(passes - 1):
            field = compose_fields(field, self(warp(moving, field, "border"), fixed))
        return field

    def velocity(self, moving: Tensor, fixed: Tensor) -> Tensor:
        """The U-Net's own output, which is what to regularise, in voxels of its own grid."""
        if moving.dim() != 5 or moving.shape[1] != 1 or moving.shape != fixed.shape:
            raise ValueError(
                "expected two images of one shape (N, 1, D, H, W), "
                f"got {tuple(moving.shape)} and {tuple(fixed.shape)}"
            )
        images = [_z_scored(each) if self.standardize else each for each in (moving, fixed)]
        x, levels = self._encode(torch.stack([each[:, 0] for each in images], -1).movedim(-1, 1))
        x = _block(self.decoder[0], x)
        for layer in self.decoder[1:]:
            x = self._join(layer, x, *levels.pop()) if levels else _block(layer, x)
        for layer in self.refiner:
            x = _block(layer, x)
        return _convolve(x, self.head.weight, self.head.bias).contiguous()

    def displacement(self, velocity: Tensor, size: torch.Size) -> Tensor:
        """The field that `velocity` stands for, on images of this size."""
        if 1 in size:  # any step across a single slice would leave it
            velocity = velocity * velocity.new_tensor([n > 1 for n in size]).view(3, 1, 1, 1)
        field = integrate_velocity(velocity, self.squarings)
        if not self.half_resolution:
            return field
        return _crop(F.interpolate(2 * field, scale_factor=2, mode="trilinear"), size)

    def _encode(self, x: Tensor) -> tuple[Tensor, list[tuple[Tensor, Basis | None]]]:
        """The coarsest features, and each level that the decoder joins: its skip and basis."""
        levels: list[tuple[Tensor, Basis | None]] = []
        for level, layer in enumerate(self.encoder):
            if not self.pools:
                levels.append((x, None))
                x = _block(layer, x)
                continue
            skip = _block(layer, x)
            pooled = self.pools[level](_pad_to_even(skip))
            x, basis = pooled if isinstance(pooled, tuple) else (pooled, None)
            levels.append((skip, basis))
        return x, levels[1:] if self.half_resolution else levels

    def _join(self, layer: Any, x: Tensor, skip: Tensor, basis: Basis | None) -> Tensor:
        """Convolve the enlarged `x` and `skip` as one tensor, without making that tensor."""
        for_x, for_skip = layer.weight.split([x.shape[1], skip.shape[1]], 1)
        if self.unpool:
            enlarged = _convolve(self.unpool(x, basis), for_x, None)
        else:
            enlarged = _convolve_upsampled(x, for_x)
        joined = _convolve(skip, for_skip, layer.bias)
        return _activate(joined.add_(_crop(enlarged, skip.shape[2:])))


def _convolution(in_channels: int, out_channels: int, stride: int = 1) -> nn.Conv3d:
    return nn.Conv3d(in_channels, out_channels, 3, stride, padding=1)


def _pool(kind: str) -> nn.Module:
    if kind == "bpca":
        return BPCAPool3d(2, return_basis=True)
    return nn.MaxPool3d(2) if kind == "max" else nn.AvgPool3d(2)


def _z_scored(images: Tensor) -> Tensor:
    deviation, mean = torch.std_mean(images, (2, 3, 4), correction=0, keepdim=True)
    return (images - mean) / (deviation + 1e-6)


def _block(layer: Any, x: Tensor) -> Tensor:
    return _activate(_convolve(x, layer.weight, layer.bias, layer.stride[0]))


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int = 1) -> Tensor:
    """On a GPU this is cuDNN's, whichever back end the other operations have been told to use."""
    return conv3d(x, weight, bias, stride, padding=1, backend=None if x.is_cpu else "reference")


def _convolve_upsampled(x: Tensor, weight: Tensor) -> Tensor:
    """Convolve `x` as if it had been doubled by nearest neighbour, in 8/27 of the arithmetic.

    Neighbouring taps then fall on one voxel of `x`. Adding them up gives the 4×4×4 kernel of a
    transposed convolution of stride 2.
    """
    kernel = F.pad(weight.transpose(0, 1).flip(2, 3, 4), [1] * 6)
    for axis in (2, 3, 4):
        kernel = kernel.narrow(axis, 0, 4) + kernel.narrow(axis, 1, 4)
    return F.conv_transpose3d(x, kernel, stride=2, padding=1)


def _activate(x: Tensor) -> Tensor:
    return F.leaky_relu_(x, SLOPE)


def _pad_to_even(x: Tensor) -> Tensor:
    """Repeat the last slice of each odd axis."""
    padding = [side for size in reversed(x.shape[2:]) for side in (0, size % 2)]
    return F.pad(x, padding, "replicate") if any(padding) else x


def _crop(x: Tensor, size: torch.Size) -> Tensor:
    return x if x.shape[2:] == size else x[:, :, : size[0], : size[1], : size[2]]
