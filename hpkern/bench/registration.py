"""A training step of the registration network, beside the same network written plainly."""

import copy
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpkern.bench.harness import Comparison, Contender, require_close
from hpkern.bench.spatial import plain_warp
from hpkern.models.registration_losses import diffusion
from hpkern.models.voxelmorph import SLOPE, VoxelMorph
from hpkern.ops.spatial.functional import warp


def plain_forward(network: VoxelMorph, moving: Tensor, fixed: Tensor) -> Tensor:
    """The thesis's network layer by layer, with `network`'s weights. Sizes are multiples of 16."""

    def block(layer: nn.Module, x: Tensor) -> Tensor:
        return F.leaky_relu(layer(x), SLOPE)

    x = torch.cat([moving, fixed], 1)
    skips, bases = [], []
    for level, layer in enumerate(network.encoder):
        if network.pools:
            skips.append(block(layer, x))
            pooled = network.pools[level](skips[-1])
            x, basis = pooled if isinstance(pooled, tuple) else (pooled, None)
            bases.append(basis)
        else:
            skips.append(x)
            x = block(layer, x)
    x = block(network.decoder[0], x)
    for layer in network.decoder[1:]:
        x = network.unpool(x, bases.pop()) if network.unpool else F.interpolate(x, scale_factor=2)
        x = block(layer, torch.cat([x, skips.pop()], 1))
    for layer in network.refiner:
        x = block(layer, x)
    return network.head(x)


def training_step(shape: tuple[int, int, int], dtype: torch.dtype, device: str) -> Comparison:
    """Forward, the thesis's loss, backward and Adam, on one pair; under autocast unless float32."""
    network = VoxelMorph("bpca").to(device)

    def inputs() -> list[Tensor]:
        coarse = torch.rand(2, 1, *(size // 4 for size in shape), device=device)
        return list(F.interpolate(coarse, shape, mode="trilinear").split(1))

    @torch.no_grad()
    def check(moving: Tensor, fixed: Tensor) -> None:
        require_close(network(moving, fixed), plain_forward(network, moving, fixed), 1e-4)

    def step(forward: Callable[..., Tensor], sample: Callable[..., Tensor]) -> Callable[..., None]:
        own = copy.deepcopy(network)
        optimizer = torch.optim.Adam(own.parameters(), 1e-4, amsgrad=True)

        def run(moving: Tensor, fixed: Tensor) -> None:
            with torch.autocast(moving.device.type, dtype, enabled=dtype != torch.float32):
                field = forward(own, moving, fixed).float()
            (F.mse_loss(sample(moving, field), fixed) + diffusion(field)).backward()
            optimizer.step()
            optimizer.zero_grad()

        return run

    plain = functools.partial(step, plain_forward, plain_warp)
    return Comparison(
        f"Registration step: {'×'.join(map(str, shape))}, {str(dtype).removeprefix('torch.')}",
        inputs,
        check,
        [
            Contender("VoxelMorph", step(VoxelMorph.forward, warp)),
            Contender("plain network, BPCA kernels", plain()),
            Contender("plain network, plain-PyTorch BPCA", plain(), backend="reference"),
        ],
    )
