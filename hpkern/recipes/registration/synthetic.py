"""Cases for a run without data: the MNI152 brain, deformed at random."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from hpkern.data import mni152
from hpkern.data.volumes import Volume, resample
from hpkern.ops.spatial.functional import integrate_velocity, warp

SPACING = 4.0  # mm
NOTE = (
    "SYNTHETIC DATA. Without --data, every case is a random smooth deformation of one average "
    "brain. This shows that the recipe works, and says nothing about real subjects or about which "
    f"variant is best. {mni152.CREDIT}."
)
LABEL_NAMES = dict(enumerate(mni152.CLASSES[1:], 1))

_COUNTS = {"train": 96, "validation": 4, "test": 8}
_BRAIN = np.s_[18:178, 22:214, :160]
_KNOTS = (6, 7, 6)  # about 30 mm apart
_DEVIATION = 5.0  # mm, of the velocity at a knot


@dataclass(frozen=True)
class Deformed:
    name: str
    image: Volume
    labels: Volume
    seed: int | None
    """The seed of the deformation, or None for the brain itself."""

    @property
    def subject(self) -> str:
        return self.name

    def read(self) -> tuple[Volume, Volume]:
        if self.seed is None:
            return self.image, self.labels
        knots = torch.randn(1, 3, *_KNOTS, generator=torch.Generator().manual_seed(self.seed))
        grid = self.image.grid
        velocity = F.interpolate(knots, grid.shape, mode="trilinear", align_corners=True)
        field = integrate_velocity(velocity * _DEVIATION / grid.spacing[0], 3)
        image = warp(self.image.values[None, None], field)
        labels = warp(self.labels.values[None, None], field, mode="nearest")
        return self.image.with_values(image[0, 0]), self.labels.with_values(labels[0, 0])


def cases(spacing: float, seed: int) -> tuple[Deformed, dict[str, list[Deformed]]]:
    """The brain itself, and each part's deformations of it."""
    image, labels = (Volume(values[_BRAIN], np.eye(4)) for values in mni152.load())
    grid = image.grid.with_spacing((spacing,) * 3)
    labels = resample(labels, grid)
    image = labels.with_values(
        F.interpolate(image.values[None, None], grid.shape, mode="area")[0, 0]
    )
    seeds = iter(np.random.SeedSequence(seed).generate_state(sum(_COUNTS.values())).tolist())
    parts = {
        part: [Deformed(f"synthetic {part} {n}", image, labels, next(seeds)) for n in range(count)]
        for part, count in _COUNTS.items()
    }
    return Deformed("MNI152", image, labels, None), parts
