"""A data set of volumes as a list of files, which are read only when needed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hpkern.data.volumes.files import read_channels, read_labels
from hpkern.data.volumes.formats import files_of
from hpkern.data.volumes.grid import Grid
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
    more_channels: tuple[Path, ...] = ()
    """The files whose channels follow those of `image`."""

    @property
    def image_files(self) -> tuple[Path, ...]:
        return (self.image, *self.more_channels)

    def read(self) -> tuple[Volume, Volume | None]:
        """The image, and the labels on the image's grid if the case has any."""
        image = self.read_image()
        return image, self.read_labels(image.grid)

    def read_image(self) -> Volume:
        """(D, H, W), or (C, D, H, W) if there are several channels."""
        image = read_channels(self.image_files, self.items[0])
        return image.with_values(image.values.squeeze(0))

    def read_labels(self, grid: Grid | None) -> Volume | None:
        """On the image's `grid`, if that is known."""
        if self.labels is None:
            return None
        return read_labels(self.labels, self.items[1], (self.image, grid) if grid else None)


def files_read_for(cases: Iterable[Case]) -> list[Path]:
    """Their images and label maps, with any DICOM slices and files of voxels."""
    named = (file for case in cases for file in (*case.image_files, case.labels) if file)
    return [file for each in named for file in files_of(each)]


@dataclass(frozen=True)
class VolumeSet:
    path: Path
    cases: tuple[Case, ...]
    label_names: Mapping[int, str] = field(default_factory=dict)
    """If the data set declares its labels, its maps may hold no others but the ignore label."""
    pairs: tuple[tuple[Case, Case], ...] = ()
    """The (moving, fixed) pairs that the data set prescribes."""
    atlas: Case | None = None
    """The atlas is not among `cases`."""
    problems: tuple[str, ...] = ()
    """Faults of the layout, which are reported together with those of the files."""
    skipped: tuple[Path, ...] = ()
    """The files in the data's folder that belong to no case."""
    channel_names: tuple[str, ...] = ()
    """What the data set calls each channel, such as "CT" or "FLAIR", if it says."""
    ignore_label: int | None = None
    """The id of voxels that nobody annotated."""
    names_subjects: bool = True
    """False for a table that does not say which of its rows are one person's."""
    notes: tuple[str, ...] = ()
    """What a user should know about how the data were read."""
