"""Registering two 3D images without training: affine alignment, then a smooth, invertible field.

pipeline.py     `register`: the checks, and the order of the stages
images.py       values on a grid, and smaller copies of them
intensities.py  an image's background, and scaling it to [0, 1]
similarity.py   comparing a pair at one resolution
starts.py       the alignments that the affine search starts from
affine.py       that search, over minimize.py
contrast.py     choosing between local correlation and mutual information
deformable.py   the coarse-to-fine optimisation of a field
fields.py       resampling, inverting and unfolding fields
transform.py    the result of each stage
    overlay.py      a picture of it
"""

from hpkern.registration.images import Image
from hpkern.registration.intensities import background
from hpkern.registration.pipeline import Registration, RegistrationWarning, Stage, register
from hpkern.registration.transform import Transform

__all__ = [
    "Image",
    "Registration",
    "RegistrationWarning",
    "Stage",
    "Transform",
    "background",
    "register",
]
