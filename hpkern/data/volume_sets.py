"""The first released import path of these functions. They live in `hpkern.data.volumes`."""

from hpkern.data.volumes import check_volumes, find_volumes, split_volumes

__all__ = ["check_volumes", "find_volumes", "split_volumes"]
