"""The stain normalisers beside their peers, and the network beside a plain U-Net.

`python -m benchmarks.test_normalizers [THREADS [PART OF A NAME]]` prints a table for each shape.
"""

import functools
import sys

import torch
from torch.nn import functional as F
from torchstain.base.normalizers import MacenkoNormalizer, ReinhardNormalizer

from hpkern.bench import normalizers, report
from hpkern.bench.harness import Comparison, Contender, require_close
from hpkern.stain import LUT, Macenko, Network, Reinhard, Vahadane
from hpkern.stain.unet import pad

JOBS = [
    ((64, 224, 224), "planar"),
    ((64, 224, 224), "interleaved"),
    ((1, 224, 224), "interleaved"),
    ((256, 64, 64), "planar"),
    ((1, 2048, 2048), "interleaved"),
]


def torchstain(kind, **options):
    """It takes one image at a time, and always measures it."""
    normalizer = kind(backend="torch")
    normalizer.fit(normalizers.template())
    return Contender(
        "torchstain", lambda images: [normalizer.normalize(each, **options) for each in images]
    )


def torch_staintools():
    """Its Vahadane, with its defaults but uncompiled: compiling its solver takes minutes."""

    @functools.cache
    def fitted():
        from torch_staintools.constants import CONFIG
        from torch_staintools.normalizer import NormalizerBuilder

        CONFIG.ENABLE_COMPILE = False
        normalizer = NormalizerBuilder.build("vahadane")
        normalizer.fit(normalizers.template()[None] / 255)
        return normalizer

    return Contender("torch-staintools", lambda images: fitted()(images / 255))


def plain_unet(unet, images):
    """The same weights, applied as U-Nets are usually written, to the whole batch."""
    x, skips = (images / 127.5 - 1).contiguous(memory_format=torch.channels_last), []
    for down in unet.down:
        skips.append(x)
        x = down(pad(x))
    for up, after, weight in zip(unet.up, unet.after, joined_weights(unet), strict=True):
        x = torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1)
        x = after(F.conv2d(pad(x), weight, up.skip.bias))
    return x.add_(1).mul_(127.5).round_().byte()


@functools.cache
def joined_weights(unet):
    return [torch.cat([up.coarse.weight, up.skip.weight], 1) for up in unet.up]


def network(shape, device):
    fitted = functools.cache(lambda: Network(steps=2).fit(normalizers.template().to(device)).eval())

    def check(images):
        corner = images[:1, :, :224, :224]
        is_tissue = (corner[:, 1:2] <= 205).expand_as(corner)
        require_close(fitted()(corner)[is_tissue], plain_unet(fitted().unet, corner)[is_tissue], 1)

    return Comparison(
        f"Network, {'×'.join(map(str, shape))} uint8",
        lambda: [normalizers.tissue(shape).to(device)],
        check,
        [
            Contender("hpkern", lambda images: fitted()(images)),
            Contender("plain U-Net", lambda images: plain_unet(fitted().unet, images)),
        ],
    )


def comparisons(device):
    peers = {
        Macenko: [torchstain(MacenkoNormalizer, stains=False)],
        Vahadane: [torch_staintools()],
        Reinhard: [torchstain(ReinhardNormalizer)],
        LUT: [],
    }
    for kind, others in peers.items():
        for shape, layout in JOBS:
            yield normalizers.comparison(kind, shape, layout, device, others * (device == "cpu"))
    for shape in (64, 224, 224), (1, 224, 224), (1, 2048, 2048):
        yield network(shape, device)


def test_normalizers(comparison, contender, time_contender):
    time_contender(comparison, contender)


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[1]) if sys.argv[1:] else torch.get_num_threads())
    part = "".join(sys.argv[2:3])
    report.run([each for each in comparisons("cpu") if part in each.name], "cpu")
