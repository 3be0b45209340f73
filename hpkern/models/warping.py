"""`hpkern.functional.warp`, under the name that earlier manuals show."""

from hpkern.ops.spatial.functional import warp

__all__ = ["warp"]
