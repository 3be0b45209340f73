import pytest
import torch
import torch.nn.functional as F

from hpkern.functional import warp
from hpkern.models.registration_losses import diffusion, label_loss


def test_diffusion_of_a_ramp():
    field = torch.zeros(2, 3, 4, 5, 1)
    field[:, 0] = 3 * torch.arange(5.0).view(5, 1)
    assert diffusion(field).item() == pytest.approx(3**2 / 3 / 3)


def test_label_loss_is_the_dice_of_warped_indicators():
    moving, fixed = torch.randint(4, (2, 2, 1, 4, 5, 6), dtype=torch.uint8)
    moving[0][moving[0] == 2] = 0
    field = torch.randn(2, 3, 4, 5, 6, dtype=torch.float64, requires_grad=True)
    a, b = (F.one_hot(each[:, 0].long()).movedim(-1, 1).double() for each in (moving, fixed))
    a = warp(a, field)
    dice = 2 * (a * b).sum((2, 3, 4)) / (a + b).sum((2, 3, 4))
    expected = 1 - torch.cat([dice[0, [1, 3]], dice[1, 1:]]).mean()
    found = label_loss(moving, fixed, field)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, field) for loss in (found, expected)))
    assert label_loss(0 * moving, 0 * fixed, field) == 0
