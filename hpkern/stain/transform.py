"""The base of the augmentations and the normalisers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hpkern._runtime import torch_compat
from hpkern.ops.color.functional import check_range
from hpkern.stain import pictures, samples

Transform = Callable[[Tensor, list[Tensor]], tuple[Tensor, list[Tensor]]]


class ImageTransform(nn.Module):
    """Takes an image or a batch, alone or within tuples, lists and dicts, and returns the same.

    The image is the `tv_tensors.Image`, else the entry "image", else the first tensor, array or PIL
    image that is RGB or RGBA. Masks are `tv_tensors.Mask`s and other pictures of the image's size.
    """

    moves_pixels = False

    def __init__(self) -> None:
        super().__init__()
        self._checked_on_gpu = False

    @property
    def standardizes(self) -> bool:
        """Whether the result is a network's input, and no longer a picture."""
        return False

    def transform(self, images: Tensor, masks: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Images are ([N,] 3, H, W). Masks, ([N,] C, H, W), are passed only if `moves_pixels`."""
        raise NotImplementedError

    def forward(self, *inputs: Any) -> Any:
        """The transformed sample. Several arguments come back as a tuple."""
        return self._on_sample(inputs[0] if len(inputs) == 1 else inputs, self.transform)

    def check_first_gpu_batch(self, images: Tensor) -> None:
        """Wait for the range of a GPU's first float batch, so as to raise an ordinary error.

        Later batches get a device-side assertion, which does not wait but ends the CUDA context.
        """
        is_due = images.is_cuda and images.is_floating_point() and not self._checked_on_gpu
        if is_due and not torch.compiler.is_compiling():
            check_range(images, synchronize=True)
            self._checked_on_gpu = images.numel() > 0

    def _on_sample(self, sample: Any, transform: Transform) -> Any:
        if pictures.is_picture(sample):
            images, restore = pictures.open_image(sample)
            return restore(self._on_rgb_or_rgba(images, [], transform)[0])
        leaves, structure = torch_compat.pytree.tree_flatten(sample)
        index = samples.find_image(sample, leaves)
        images, restore = pictures.open_image(leaves[index])
        masks = samples.open_masks(leaves, index, images) if self.moves_pixels else {}
        images, moved = self._on_rgb_or_rgba(images, [x for x, _ in masks.values()], transform)
        leaves[index] = restore(images)
        for (position, (_, restore)), mask in zip(masks.items(), moved, strict=True):
            leaves[position] = restore(mask)
        return torch_compat.pytree.tree_unflatten(leaves, structure)

    def _on_rgb_or_rgba(
        self, images: Tensor, masks: list[Tensor], transform: Transform
    ) -> tuple[Tensor, list[Tensor]]:
        """The transform sees transparent pixels as glass, and they keep their values."""
        if not pictures.has_alpha(images):
            return transform(images, masks)
        colours = pictures.to_rgb(images)
        if self.moves_pixels:  # Alpha and the hidden colours move as a mask does.
            colours, (*masks, images) = transform(colours, [*masks, images])
        else:
            colours, masks = transform(colours, masks)
        if self.standardizes:
            return colours, masks
        return pictures.with_colours(images, colours), masks
