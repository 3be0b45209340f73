import importlib
import operator

import pytest

# What the manual of 0.3.0 showed below `hpkern`, outside the names of its API reference.
DOCUMENTED = {
    "data.splits": "folds",
    "data.volume_files": "read_volume write_volume",
    "data.volume_sets": "check_volumes find_volumes split_volumes",
    "data.volumes": "Volume Volume.to normalize resample",
    "metrics.classification": "score",
    "metrics.intervals": "bootstrap holm paired_test t_interval",
    "models.multi_view": "MultiViewTransformer View",
    "models.mutual_learning": "mutual_losses",
    "models.mvt_ofml": "MvtOfml",
    "models.registration_losses": "diffusion local_ncc",
    "models.voxelmorph": "VoxelMorph",
    "models.warping": "warp",
    "recipes.segmentation.settings": "Settings.combine",
    "recipes.segmentation.train": "train",
}


@pytest.mark.parametrize("module", DOCUMENTED)
def test_a_documented_import_still_works(module):
    names = operator.attrgetter(*DOCUMENTED[module].split())
    assert names(importlib.import_module(f"hpkern.{module}"))
