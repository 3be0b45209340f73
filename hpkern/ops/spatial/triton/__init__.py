"""Triton launchers, with the names and arguments of csrc/spatial/kernels.h.

A program takes a run of neighbouring voxels, and computes in the type of its tensors. The lengths
of the runs have not been tuned on a GPU.
"""

from hpkern.ops.spatial.triton.filters import ncc, ncc_gradient, smooth
from hpkern.ops.spatial.triton.histograms import histogram, histogram_gradient
from hpkern.ops.spatial.triton.warp import position_gradient, sample, sample_nearest, scatter

__all__ = [
    "histogram",
    "histogram_gradient",
    "ncc",
    "ncc_gradient",
    "position_gradient",
    "sample",
    "sample_nearest",
    "scatter",
    "smooth",
]
