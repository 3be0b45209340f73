"""The output is all that is allocated."""

import subprocess
import sys

import pytest
import torch

from hpkern import functional as HF
from hpkern.bench.meters import peak_bytes
from tests.native_build import ROOT

WHOLE_SLIDE = """
import resource, numpy as np, hpkern
jitter = hpkern.HEDJitter(cutoff=(0.15, 0.85))
jitter(np.zeros((512, 512, 3), np.uint8))
image = np.full((12000, 12000, 3), 150, np.uint8)
image.flags.writeable = False
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
result = jitter(image)
assert (result[0, 0] == result[-1, -1]).all() and (result[0, 0] != 150).any()
print(1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / image.nbytes)
"""


@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x[..., 3:-5, 7:], lambda x: x.mT],
    ids=["whole", "cropped", "transposed"],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_no_layout_is_copied(layout, view):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    batch = torch.zeros(2, 3, 256, 256, dtype=torch.uint8, device=device)
    images = view(batch.contiguous(memory_format=layout))
    calls = {
        1: lambda: HF.hsv_jitter(images, 0.1, 0.1),
        4: lambda: HF.hed_jitter(images, (1, 1, 1), (0, 0, 0), mean=0.5, std=0.2),
    }
    for itemsize, call in calls.items():
        call()
        assert 0 <= peak_bytes(call, device) - itemsize * images.numel() < 20_000


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units")
def test_a_12000_pixel_square_needs_only_its_output():
    growth = subprocess.check_output([sys.executable, "-c", WHOLE_SLIDE], cwd=ROOT)
    assert float(growth) < 1.03
