"""A data set of volumes as a list of files, which are read only when needed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hpkern.data.volumes.files import read_labels, read_volume
from hpkern.data.volumes.volume import Volume


@dataclass(frozen=True)
class Case:
    name: str
    subject: str
    image: Path
    labels: Path | None = None
    part: str | None = None
    """Where the data set itself puts the case: train, validation or test."""
    items: tuple[int | None, int | None] = (None, None)
    """Where the image and the labels stand in a .pkl file of several cases."""

    def read(self) -> tuple[Volume, Volume | None]:
        """The image, and the labels on the image's grid if the case has any."""
        image = read_volume(self.image, self.items[0])
        if self.labels is None:
            return image, None
        return image, read_labels(self.labels, self.items[1], image=(self.image, image.grid))


@dataclass(frozen=True)
class VolumeSet:
    path: Path
    cases: tuple[Case, ...]
    label_names: Mapping[int, str] = field(default_factory=dict)
    pairs: tuple[tuple[Case, Case], ...] = ()
    """The (moving, fixed) pairs that the data set prescribes."""
    atlas: Case | None = None
    """The atlas is not among `cases`."""
    problems: tuple[str, ...] = ()
    """Faults of the layout, which are reported together with those of the files."""
    skipped: tuple[Path, ...] = ()
    """The files in the data's folder that belong to no case."""
