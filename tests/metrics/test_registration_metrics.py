import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.metrics import compute_hausdorff_distance

from hpkern.metrics import jacobian, overlap


@pytest.mark.parametrize(("dtype", "last"), [(torch.uint8, 255), (torch.int32, 2**31 - 1)])
def test_dice_by_hand(dtype, last):
    found, true = torch.tensor([[1, 1, 0, 2, last], [1, 0, 0, 0, last]], dtype=dtype)
    np.testing.assert_equal(overlap.dice(found, true, [1, 2, 3, last]), [2 / 3, 0, math.nan, 1])


def test_hd95_is_in_millimetres_and_marks_missing_labels():
    true = torch.zeros(9, 9, 9, dtype=torch.uint8)
    true[1, 2:6, 2:6] = 1
    found = true.roll(3, 0)
    true[8, 8, 8] = 2
    distances = overlap.hd95(found, true, [1, 2, 3], (2.5, 1, 1))
    np.testing.assert_equal(distances, [7.5, math.inf, math.nan])


def test_cropping_leaves_monais_distance_alone():
    maps = torch.zeros(2, 12, 12, 12, dtype=torch.bool)
    maps[:, :7, 3:10, 2:] = torch.rand(2, 7, 7, 10) < torch.tensor([0.9, 0.1]).view(2, 1, 1, 1)
    expected = compute_hausdorff_distance(*maps[:, None, None], True, percentile=95)
    assert overlap.hd95(*maps.byte(), [1]) == [expected.item()]


def test_maps_of_two_shapes_are_refused():
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(3, 2\)"):
        overlap.dice(torch.zeros(2, 3), torch.zeros(3, 2), [1])


@given(st.tuples(*[st.integers(2, 8)] * 3))
def test_the_determinant_of_an_affine_map(size):
    matrix = torch.randn(3, 3).double()
    field = torch.einsum(
        "ij,jdhw->idhw", matrix - torch.eye(3), torch.tensor(1.0 * np.indices(size))
    )
    found = jacobian.determinant(field)
    assert found.shape == tuple(n - 4 if n > 4 else n for n in size)
    torch.testing.assert_close(found, matrix.det().expand_as(found))


def test_a_mirror_image_is_all_folded():
    field = torch.zeros(3, 8, 8, 1)
    assert jacobian.folding(jacobian.determinant(field)) == 0
    field[0] = -2 * torch.arange(8.0).view(8, 1, 1)
    assert jacobian.folding(jacobian.determinant(field)) == 100


def test_sdlogj_has_learn2regs_offset():
    assert jacobian.sd_log_jacobian(torch.tensor([-2.0, 1.0])) == pytest.approx(math.log(4) / 2)
