"""How a volume becomes the network's input, and its output a label map in the volume's grid."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from hpkern.data.volumes import Grid, Volume, normalize, resample
from hpkern.data.volumes.grid import MAX_VOXELS
from hpkern.data.volumes.intensities import apply_window, smooth_for
from hpkern.metrics import overlap
from hpkern.ops.resize.functional import resize_argmax_slabs
from hpkern.recipes.segmentation import windows
from hpkern.recipes.segmentation.network import UNet

_SCORES_AT_ONCE = 2**25


@dataclass(frozen=True)
class Channel:
    name: str = "image"
    window: tuple[float, float] | None = None
    """The values that become 0 and 1 in every image. Without them, each image is scaled alone."""


@dataclass(frozen=True)
class Segmenter:
    """What training fixed about the data. It is saved with the results.

    The defaults are what runs of format 1 did.
    """

    spacing: tuple[float, ...]
    patch: tuple[int, ...]
    label_ids: tuple[int, ...]
    """The label id of each class, starting with the background's 0."""
    channels: tuple[Channel, ...] = (Channel(),)
    ignore_label: int | None = None
    format: int = 1
    """Format 1 takes a CT's padding for tissue, does not smooth, and keeps the spacing exactly."""

    def working_grid(self, grid: Grid) -> Grid:
        """Canonical axes at the training spacing, padded to hold a patch."""
        spaced = self._spaced(grid)
        padded = spaced.with_shape(tuple(map(max, spaced.shape, self.patch)))
        if math.prod(padded.shape) > (most := MAX_VOXELS // len(self.channels)):
            raise ValueError(
                f"{padded} is past the limit of {most:,} voxels; "
                "check the voxel size in the header, or train with a larger --spacing"
            )
        return padded

    def scale(self, image: Volume, channel: int) -> Volume:
        """One channel, (D, H, W), from 0 to 1."""
        single = image.with_values(image.channels[channel])
        if window := self.channels[channel].window:
            return apply_window(single, *window)
        return normalize(single, keep_padding=self.format == 1)

    def prepare(self, image: Volume) -> Volume:
        """The network's input, (C, D, H, W) on the working grid."""
        grid = self.working_grid(image.grid)
        values = torch.empty(len(self.channels), *grid.shape)
        for channel in range(len(self.channels)):
            scaled = self.scale(image, channel)
            smooth = scaled if self.format == 1 else smooth_for(scaled, grid)
            values[channel] = resample(smooth, grid).values
        return Volume(values, grid.affine)

    @torch.no_grad()
    def segment(self, network: UNet, image: Volume) -> Volume:
        """Scores rather than labels are resampled, which keeps boundaries smooth."""
        prepared, canonical = self.prepare(image), image.grid.canonical()
        spaced = self._spaced(image.grid)
        if self.format > 1 or spaced.matches(canonical):
            classes = self._by_slabs(network, prepared.values, spaced.shape, canonical.shape)
        else:
            classes = self._by_classes(network, prepared, canonical)
        ids = np.array(self.label_ids, np.uint8 if self.label_ids[-1] < 256 else np.int32)
        labels = Volume(torch.from_numpy(ids[classes.numpy(force=True)]), canonical.affine)
        return resample(labels, image.grid)

    def annotated(self, found: Volume, truth: Volume) -> tuple[Tensor, Tensor]:
        """Both maps, with background wherever the truth has the ignore label."""
        if self.ignore_label is None:
            return found.values, truth.values
        ignored = truth.values.int() == self.ignore_label
        return found.values.masked_fill(ignored, 0), truth.values.masked_fill(ignored, 0)

    def score(self, found: Volume, truth: Volume) -> dict[str, list[float]]:
        """The Dice and the HD95 in millimetres of each label."""
        maps = *self.annotated(found, truth), self.label_ids[1:]
        return {"dice": overlap.dice(*maps), "hd95": overlap.hd95(*maps, truth.grid.spacing)}

    def _spaced(self, grid: Grid) -> Grid:
        """A whole number of voxels fills the image's extent, so that resizing leads back to it."""
        canonical = grid.canonical()
        if self.format == 1:
            return canonical.with_spacing(self.spacing)
        shape = np.round(canonical.extent / self.spacing).clip(min=1)
        return canonical.with_spacing(canonical.extent / shape)

    def _by_slabs(
        self, network: UNet, image: Tensor, unpadded: tuple[int, ...], size: tuple[int, ...]
    ) -> Tensor:
        """Each voxel's class at this `size`, holding the scores of only a few slices at a time."""
        predict, head = _split_off_head(network)
        axis = windows.thinnest_axis(image.shape[1:], self.patch)
        order = [axis, *(each for each in range(3) if each != axis)]
        corner = [(image.shape[1 + each] - unpadded[each]) // 2 for each in range(3)]
        kept, *box = (slice(corner[each], corner[each] + unpadded[each]) for each in order)
        plane = math.prod(unpadded) // unpadded[axis]
        slices_at_once = max(1, _SCORES_AT_ONCE // (len(self.label_ids) * plane))

        def scores() -> Iterator[Tensor]:
            start = 0
            for slab in windows.blended_slabs(predict, image, self.patch, axis):
                # An axis that was padded is one patch long, so it comes as one slab.
                inside = slab[None, :, max(0, kept.start - start) : kept.stop - start, *box]
                yield from map(head, inside.split(slices_at_once, dim=2))
                start += slab.shape[1]

        # Pieces that were kept until the end would lie between the freed scores, and keep the C
        # allocator from using those again: 2 GiB with 118 classes.
        classes, done = torch.empty([size[each] for each in order], dtype=torch.uint8), 0
        for (piece,) in resize_argmax_slabs(scores(), unpadded[axis], classes.shape, torch.uint8):
            classes[done : done + len(piece)] = piece
            done += len(piece)
        return classes.movedim(0, axis)

    def _by_classes(self, network: UNet, prepared: Volume, grid: Grid) -> Tensor:
        """For format 1, whose working grid may reach past the image's: one class at a time."""
        predict, head = _split_off_head(network)
        blend = windows.blended(predict, prepared.values, self.patch)
        all_scores: Iterable[Tensor] = blend
        if isinstance(head, nn.Conv3d) and head.bias is not None:
            rows = zip(head.weight.flatten(1).cpu(), head.bias.cpu(), strict=True)
            all_scores = (torch.tensordot(weight, blend, 1) + bias for weight, bias in rows)
        best = torch.full(grid.shape, -math.inf)
        classes = torch.zeros(grid.shape, dtype=torch.uint8)
        for index, scores in enumerate(all_scores):
            own = resample(prepared.with_values(scores), grid).values
            classes.masked_fill_(own > best, index)
            torch.maximum(best, own, out=best)
        return classes


def _split_off_head(network: UNet) -> tuple[windows.Predict, nn.Module]:
    """What the windows blend, and what makes scores of the blend.

    The last layer is linear and works voxel by voxel, so it may as well come after the blending.
    With many classes, its 16 or so input channels take a fraction of the scores' memory.
    """
    head, device = network.final_conv, network.final_conv.weight.device
    if head.out_channels > head.in_channels:
        return lambda x: network.features(x.to(device)), head
    return lambda x: network(x.to(device)), nn.Identity()
