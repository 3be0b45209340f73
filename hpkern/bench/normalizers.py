"""The stain normalisers, on synthetic tissue. benchmarks/test_normalizers.py adds the peers."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from hpkern._runtime.backends import use_backend
from hpkern.bench.harness import Comparison, Contender, require_close
from hpkern.bench.stain import LAYOUTS, Shape
from hpkern.stain.matching import MatchingNormalizer
from hpkern.stain.table import TableNormalizer

SOURCE_STAINS = ((0.62, 0.73, 0.29), (0.16, 0.90, 0.40))
TEMPLATE_STAINS = ((0.56, 0.72, 0.41), (0.22, 0.80, 0.56))


def tissue(
    shape: Shape,
    stains: Sequence[Sequence[float]] = SOURCE_STAINS,
    strengths: tuple[float, float] = (1.0, 1.0),
) -> Tensor:
    """(N, 3, H, W) uint8 nuclei, stroma and gaps of glass, drawn from torch's generator."""
    count, height, width = shape
    coarse = torch.randn(count, 2, height // 6 + 2, width // 6 + 2)
    nuclear, stromal = F.interpolate(coarse, (height, width), mode="bilinear").split(1, 1)
    nuclei = (3 * nuclear - 1).clamp(0, 1)
    cover = (3 * stromal + 3).clamp(0, 1)
    haematoxylin = 0.1 * cover + nuclei * (0.8 + 0.3 * nuclear)
    eosin = (1 - nuclei) * cover * (0.7 + 0.2 * stromal)
    first, second = (torch.tensor(stains) * torch.tensor(strengths)[:, None]).view(2, 3, 1, 1)
    levels = 240 * torch.exp(-haematoxylin * first - eosin * second)
    return levels.add_(torch.randn_like(levels), alpha=1.5).clamp_(0, 255).to(torch.uint8)


def template() -> Tensor:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        return tissue((1, 128, 128), TEMPLATE_STAINS, (1.3, 0.8))[0]


def comparison(
    kind: type[MatchingNormalizer],
    shape: Shape,
    layout: str,
    device: str,
    peers: Sequence[Contender] = (),
) -> Comparison:
    """Fitted per slide, beforehand, and per image, within the timed call."""

    @functools.cache
    def fitted(per_slide: bool) -> MatchingNormalizer:
        normalizer = kind().fit(template())
        if per_slide:
            normalizer.fit_source(tissue((4, 128, 128)))
            if isinstance(normalizer, TableNormalizer):
                normalizer.table(device)
        return normalizer

    def check(images: Tensor) -> None:
        corner = images[:2, :, :256, :256]
        for normalizer in fitted(True), fitted(False):
            result = normalizer(corner)
            with use_backend("reference"):
                require_close(result, (255 * normalizer(corner.cpu() / 255)).round(), 1)

    return Comparison(
        f"{kind.__name__}, {'×'.join(map(str, shape))} uint8 {layout}",
        lambda: [tissue(shape).to(device, memory_format=LAYOUTS[layout])],
        check,
        [
            Contender("hpkern, fitted per slide", lambda images: fitted(True)(images)),
            Contender("hpkern, fitted per image", lambda images: fitted(False)(images)),
            *peers,
        ],
    )
