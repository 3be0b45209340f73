"""What the network normaliser is trained on: restoring a template's patches after HSV jitter."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR

from hpkern.ops.color.functional import hsv_jitter
from hpkern.stain import artefacts, tissue
from hpkern.stain.groups import Basic
from hpkern.stain.samples import batches_in
from hpkern.stain.staining import H_AND_E, Staining
from hpkern.stain.survey import Survey

BATCH_SIZE = 16
PATCH_SIZE = 64
_REGION_SIZE = 3 * PATCH_SIZE
_MAX_REGIONS = 1024  # 113 MB


class TemplatePatches:
    """Each item is a new random (3, 64, 64) uint8 patch of one region of the template's tissue.

    Of a large template, a random sample of regions is kept. They stay on the CPU.
    """

    def __init__(self, template: Any, staining: Staining = H_AND_E) -> None:
        self.regions: list[Tensor] = []
        survey = Survey([staining], "template")
        for seen, (_, region) in enumerate(survey.usable_images(_regions(template, staining))):
            self.device = region.device
            if (slot := seen if seen < _MAX_REGIONS else _draw(seen + 1)) < _MAX_REGIONS:
                levels = tissue.artefacts_as_glass(region, staining, tissue.has_dim_glass(region))
                self.regions[slot : slot + 1] = [levels[0].round_().to("cpu", torch.uint8)]
        survey.staining()  # This raises if too few regions were usable.
        if all(torch.equal(each.amin((1, 2)), each.amax((1, 2))) for each in self.regions):
            raise ValueError("the template is one flat colour, with no tissue structure to learn")

    def __len__(self) -> int:
        return len(self.regions)

    def __getitem__(self, index: int) -> Tensor:
        patch = self.regions[index]
        if min(patch.shape[1:]) < PATCH_SIZE:
            patch = patch.tile([math.ceil(PATCH_SIZE / length) for length in patch.shape[1:]])
        for axis in (1, 2):
            patch = patch.narrow(axis, _draw(patch.shape[axis] - PATCH_SIZE + 1), PATCH_SIZE)
        return patch


def jitter_hsv(colours: Tensor) -> Tensor:
    """HSV jitter of ±1 on float images. The value follows the rule for the saturation."""
    hue, saturation, value = (colours.new_empty(len(colours)).uniform_(-1, 1) for _ in range(3))
    jittered, value = hsv_jitter(colours, hue, saturation), value.view(-1, 1, 1, 1)
    room = torch.where(value < 0, 1, 1 - colours.amax(1, keepdim=True))
    return jittered.mul_(room.mul_(value).add_(1))


def loss(unet: nn.Module, patches: Tensor) -> Tensor:
    """The mean squared error, in [−1, 1], of restoring a batch of uint8 patches."""
    colours = Basic()(patches).to(torch.float32, memory_format=torch.channels_last).div_(255)
    return F.mse_loss(unet(2 * jitter_hsv(colours) - 1).float(), 2 * colours - 1)


def optimizer(unet: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(unet.parameters(), lr=1e-2, fused=True)


def rate_factor(step: int, steps: int) -> float:
    """Constant for the first half, then straight down to zero."""
    return min(1.0, 2 * (1 - step / steps))


def train(unet: nn.Module, patches: TemplatePatches, steps: int) -> None:
    adam = optimizer(unet)
    schedule = LambdaLR(adam, lambda step: rate_factor(step, steps))
    with torch.autocast(patches.device.type, enabled=False):
        for _ in range(steps):
            batch = torch.stack([patches[_draw(len(patches))] for _ in range(BATCH_SIZE)])
            adam.zero_grad()
            loss(unet, batch.to(patches.device)).backward()
            adam.step()
            schedule.step()


def _regions(template: Any, staining: Staining) -> Iterator[Tensor]:
    """(1, 3, h, w) parts, without translucent ink."""
    for images in batches_in(template):
        for image in artefacts.hide(images, staining).images[:, None] if images.numel() else ():
            down, across = (math.ceil(length / _REGION_SIZE) for length in image.shape[2:])
            for band in image.tensor_split(down, 2):
                yield from band.tensor_split(across, 3)


def _draw(count: int) -> int:
    return int(torch.randint(count, (), device="cpu"))
