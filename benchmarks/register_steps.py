"""The steps around the network of `hpkern register`, beside SimpleITK's, on one labelled pair.

python -m benchmarks.register_steps MOVING FIXED MOVING_LABELS FIXED_LABELS
"""

import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
import torch.nn.functional as F

from benchmarks import plain_commands
from hpkern.data.volumes import Grid, normalize, read_labels, read_volume, resample, write_volume
from hpkern.data.volumes.itk_fields import apply_field, write_field
from hpkern.recipes.registration.alignment import find_alignment
from hpkern.recipes.registration.predict import mean_dice

paths = sys.argv[1:]
sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(torch.get_num_threads())
moving, fixed = map(read_volume, paths[:2])
labels, truth = map(read_labels, paths[2:])
itk_moving, itk_fixed = (sitk.ReadImage(path, sitk.sitkFloat32) for path in paths[:2])
itk_labels = sitk.ReadImage(paths[2], sitk.sitkUInt8)


def compare(step, ours, theirs):
    turns = [[timeit.timeit(each, number=1) for each in (ours, theirs)] for _ in range(3)]
    print("{}: hpkern {:.0f} ms, SimpleITK {:.0f} ms".format(step, *1e3 * np.min(turns, axis=0)))


def align():
    return find_alignment(normalize(moving), normalize(fixed), np.eye(4)).matrix


def itk_align():
    return plain_commands.align(itk_moving, itk_fixed)


def by_itk(image, transform, interpolator=sitk.sitkLinear):
    return sitk.Resample(image, itk_fixed, transform, interpolator)


compare(
    "Read an image",
    lambda: read_volume(paths[0]),
    lambda: sitk.ReadImage(paths[0], sitk.sitkFloat32),
)
compare("Affine alignment", align, itk_align)
aligned, affine = Grid(fixed.grid.shape, align() @ fixed.affine), itk_align()
found = sitk.GetArrayFromImage(by_itk(itk_labels, affine, sitk.sitkNearestNeighbor)).T
placed = resample(labels, aligned), truth.with_values(torch.from_numpy(found))
print("  Dice: {:.3f} and {:.3f}".format(*(mean_dice(each, truth, labels) for each in placed)))
compare("Apply that map", lambda: resample(moving, aligned), lambda: by_itk(itk_moving, affine))

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "volume.nii.gz")
    compare(
        "Write an image",
        lambda: write_volume(path, moving),
        lambda: sitk.WriteImage(itk_moving, path),
    )
    torch.manual_seed(0)
    field = fixed.with_values(
        F.interpolate(3 * torch.randn(1, 3, 8, 8, 8), fixed.grid.shape, mode="trilinear")[0]
    )
    write_field(path, field)
    bending = sitk.DisplacementFieldTransform(sitk.ReadImage(path, sitk.sitkVectorFloat64))
compare("Apply a field", lambda: apply_field(field, moving), lambda: by_itk(itk_moving, bending))
compare(
    "The same to labels",
    lambda: apply_field(field, labels),
    lambda: by_itk(itk_labels, bending, sitk.sitkNearestNeighbor),
)
