import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpkern.recipes.cam_audit.localization import pointing


def test_a_cell_is_judged_at_its_centre():
    mask = torch.zeros(8, 12, dtype=torch.bool)
    mask[2, 10] = True
    raw = torch.tensor([[-5.0, -4, -1], [-3, -2, -6]])
    assert pointing(raw, mask) == (1, 1 / 6, 0)
    assert pointing(raw.flip(0), mask).peak == 0


@given(st.integers(1, 5), st.integers(1, 5), st.integers(5, 30), st.integers(5, 30))
def test_chance_is_the_mean_over_all_peaks_and_what_a_flat_map_gets(h, w, height, width):
    mask = torch.rand(height, width) < 0.4
    flat = pointing(torch.zeros(h, w), mask)
    hits = [pointing(raw, mask).peak for raw in torch.eye(h * w).view(-1, h, w)]
    assert flat.peak == flat.chance == pytest.approx(sum(hits) / len(hits))
