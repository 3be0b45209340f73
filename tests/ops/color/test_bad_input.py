"""Each error names the cause and the value, on the kernels' path and the reference's."""

import math

import numpy as np
import pytest
import torch

import hpkern
from hpkern import functional as HF
from tests.conftest import CPU_BACKENDS

IMAGES = torch.full((2, 3, 5, 7), 0.5)
NEUTRAL = {"images": IMAGES, "alpha": (1, 1, 1), "beta": (0, 0, 0)}
DEPENDENT = [[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.72, 1.69, 0.40]]


@pytest.mark.parametrize("functions", [HF, hpkern.reference], ids=["kernels", "reference"])
@pytest.mark.parametrize(
    ("changed", "kind", "message"),
    [
        ({"images": torch.rand(2, 4, 5, 7)}, ValueError, r"three channels.*\(2, 4, 5, 7\).*RGBA"),
        ({"images": torch.rand(5, 7)}, ValueError, "three channels"),
        ({"images": torch.rand(5, 7, 3)}, ValueError, r"movedim\(-1, -3\)"),
        ({"images": np.zeros((5, 7, 3))}, TypeError, "got ndarray; hpkern.HEDJitter"),
        ({"images": IMAGES.int()}, TypeError, "got torch.int32; convert"),
        ({"images": IMAGES * 510}, ValueError, "from 255 to 255; divide"),
        ({"images": IMAGES - 2}, ValueError, "standardise after"),
        ({"alpha": torch.ones(3, 3)}, ValueError, r"alpha must have the shape \(2, 3\).*\(3, 3\)"),
        ({"beta": 0.0}, ValueError, "beta must have the shape"),
        ({"alpha": (1, math.nan, 1)}, ValueError, "alpha must be finite, got nan"),
        ({"beta": (0, -math.inf, 0)}, ValueError, "beta must be finite, got -inf"),
        ({"density": "od"}, ValueError, "beer-lambert.*got 'od'"),
        ({"stains": DEPENDENT}, ValueError, "independent rows"),
        ({"stains": DEPENDENT[:2]}, ValueError, "3×3.*cross product"),
        ({"stains": np.full((3, 3), np.nan)}, ValueError, "finite"),
        ({"stains": torch.eye(3, requires_grad=True)}, ValueError, "constants"),
        ({"mean": (124, 116, 104)}, ValueError, "divide levels"),
        ({"std": 0}, ValueError, "std must be positive"),
        ({"mean": (0.5, 0.5)}, ValueError, "one number or three"),
        ({"dtype": torch.uint8}, TypeError, "only uint8 to floats"),
        ({"images": IMAGES.byte(), "std": 0.5, "dtype": torch.uint8}, TypeError, "floating-point"),
    ],
)
def test_hed_jitter_refuses(functions, changed, kind, message):
    with pytest.raises(kind, match=message):
        functions.hed_jitter(**NEUTRAL | changed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IMAGES[:, :1], 0, 0), "three channels"),
        ((IMAGES * 255, 0, 0), "divide"),
        ((IMAGES, torch.zeros(3), 0), r"hue must have the shape \(2,\)"),
        ((IMAGES, 0, math.nan), "saturation must be finite"),
    ],
)
def test_hsv_jitter_refuses(arguments, message):
    with pytest.raises(ValueError, match=message):
        HF.hsv_jitter(*arguments)


@pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_one_stray_float_is_found_anywhere(dtype, backend):
    for value in (1.51, -0.51, math.nan, math.inf):
        for index in (0, 40_000, -1):
            images = torch.rand(2, 3, 131, 133).to(dtype)
            images.view(-1)[index] = value
            with pytest.raises(ValueError, match=r"must lie in \[0, 1\]"):
                HF.hed_jitter(images, (1, 1, 1), (0, 0, 0))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_every_back_end_reports_a_stray_float(layout, device):
    if device != "cpu":
        pytest.skip("on a GPU this ends the process; see tests/stain/test_modules.py")
    for value, index in (255, 0), (-0.51, 700), (math.nan, -1):
        images = torch.rand(2, 3, 20, 20).contiguous(memory_format=layout)
        images.as_strided([images.numel()], [1])[index] = value
        with pytest.raises(ValueError, match=r"must lie in \[0, 1\]"):
            HF.hed_jitter(images, (1, 1, 1), (0, 0, 0))
        with pytest.raises(ValueError, match=r"must lie in \[0, 1\]"):
            HF.hsv_jitter(images, 0, 0)


def test_float64_runs_the_reference_unless_a_back_end_is_named():
    assert HF.hed_jitter(**NEUTRAL | {"images": IMAGES.double()}).dtype == torch.float64
    with hpkern.use_backend("cpu"), pytest.raises(RuntimeError, match="got float64"):
        HF.hed_jitter(**NEUTRAL | {"images": IMAGES.double()})


def test_too_many_pixels():
    images = torch.zeros((), dtype=torch.uint8).expand(3, 2**18, 2**17)
    with pytest.raises(ValueError, match=r"at most .* pixels, got \(1, 3, 262144, 131072\)"):
        HF.hsv_jitter(images, 0.1, 0.1)
