import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from hpkern.recipes.mvt_ofml.mixup import Mixup


def flat_images(count):
    """Image k is of class k, and has the level 50 k."""
    return [(torch.full((3, 2, 2), 50 * k, dtype=torch.uint8), k) for k in range(count)]


def targets(mixup):
    return torch.stack([target for _, target in mixup])


@hypothesis.given(st.integers(2, 6), st.floats(0.05, 5), st.none() | st.integers(0, 2**31))
def test_pixels_and_labels_mix_alike(count, alpha, seed):
    images = flat_images(count)
    items = list(Mixup(images, count, alpha, seed))
    assert len(items) == 4 * count
    for index, (image, target) in enumerate(items):
        assert target[index % count] >= (1 if index < count else 0.5)
        assert target.min() >= 0 and target.sum().item() == pytest.approx(1)
        level = target @ (50.0 * torch.arange(count))
        assert image.dtype == torch.uint8 and (image - level).abs().max() <= 0.501
    assert all((image == 50 * k).all() for image, k in images)


def test_a_seed_fixes_the_mixtures():
    fixed, other, fresh = (Mixup(flat_images(5), 5, seed=seed) for seed in (0, 1, None))
    assert torch.equal(targets(fixed), targets(fixed))
    assert not torch.equal(targets(fixed), targets(other))
    torch.manual_seed(3)
    first, second = targets(fresh), targets(fresh)
    torch.manual_seed(3)
    assert torch.equal(targets(fresh), first) and not torch.equal(first, second)


def test_shares_follow_the_folded_beta_distribution():
    mixup = Mixup(flat_images(2), 2)
    shares = torch.stack([mixup[2][1][0] for _ in range(1000)])
    beta = torch.distributions.Beta(0.2, 0.2).sample((100_000,))
    assert shares.mean().item() == pytest.approx(beta.maximum(1 - beta).mean().item(), abs=0.015)


def test_bad_arguments():
    with pytest.raises(ValueError, match="two images or more, got 1"):
        Mixup(flat_images(1), 2)
    with pytest.raises(ValueError, match="positive, got 0"):
        Mixup(flat_images(2), 2, alpha=0)
