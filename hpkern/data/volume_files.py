"""The first released import path of these functions. They live in `hpkern.data.volumes`."""

from hpkern.data.volumes import read_volume, write_volume

__all__ = ["read_volume", "write_volume"]
