"""Synthetic tiles beside `hpkern.bench.normalizers.tissue`, and how far two results are apart."""

import numpy as np
import torch

from hpkern.bench.normalizers import tissue
from hpkern.data.images import read_image

HAEMATOXYLIN, DAB = (0.65, 0.70, 0.29), (0.27, 0.57, 0.78)


def glass(*shape):
    return (243 + 2 * torch.randn(shape)).round().to(torch.uint8)


def flat(colour, height, width, noise=1.0):
    levels = torch.tensor(colour).view(3, 1, 1) + noise * torch.randn(3, height, width)
    return levels.round().clamp(0, 255).to(torch.uint8)


def h_dab(dab, size=48):
    return tissue((1, size, size), (HAEMATOXYLIN, DAB), (0.8, dab))[0]


def blood(size=48):
    return flat((150, 30, 28), size, size, noise=5)


def read_images(folder, pattern):
    paths = sorted(folder.glob(pattern))
    return [torch.from_numpy(np.array(read_image(path))).movedim(-1, 0) for path in paths]


def distance(a, b):
    return (a.float() - b.float()).abs().max().item()


def mean_distance(a, b):
    return (a.float() - b.float()).abs().mean().item()


def spread(images):
    return images.float().mean((2, 3)).std(0).mean().item()


def seeded(transform, *inputs, **named):
    torch.manual_seed(1)
    return transform(*inputs, **named)
