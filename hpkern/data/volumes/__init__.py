"""3D images and label maps: one file, a whole data set, and moving values between grids.

A new file format is an entry of `formats.FORMATS`, and a new way to arrange a data set is an entry
of `layouts.LAYOUTS`.
"""

from hpkern.data.volumes.files import read_channels, read_labels, read_volume, write_volume
from hpkern.data.volumes.grid import Grid
from hpkern.data.volumes.intensities import normalize
from hpkern.data.volumes.layouts import find_volumes
from hpkern.data.volumes.resampling import resample
from hpkern.data.volumes.split import split_volumes
from hpkern.data.volumes.survey import check_volumes
from hpkern.data.volumes.volume import Volume, label_ids_in

__all__ = [
    "Grid",
    "Volume",
    "check_volumes",
    "find_volumes",
    "label_ids_in",
    "normalize",
    "read_channels",
    "read_labels",
    "read_volume",
    "resample",
    "split_volumes",
    "write_volume",
]
