"""nnU-Net's export, with `resize_argmax`.

Wherever nnU-Net exports a prediction, its configuration manager resamples the logits, and its label
manager turns them into labels or probabilities. The subclasses here put the first step off until
the second, where labels need no resampled logits. Cropping, transposing and writing stay nnU-Net's.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from nnunetv2.preprocessing.resampling.default_resampling import (
    determine_do_sep_z_and_axis,
    resample_data_or_seg_to_shape,
)
from nnunetv2.preprocessing.resampling.resample_torch import resample_torch_fornnunet
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from scipy.ndimage import map_coordinates
from torch import Tensor

from hpkern import functional as HF


def use_fast_export(owner: Any) -> None:
    """Replace the managers of a trainer or a predictor, unless its label manager is custom."""
    if type(owner.label_manager) is LabelManager:
        owner.plans_manager = _Plans(owner.plans_manager.plans)
        owner.configuration_manager = _Configuration(owner.configuration_manager.configuration)
        owner.label_manager = owner.plans_manager.get_label_manager(owner.dataset_json)


class _Resampling(NamedTuple):
    """Logits, (classes, d, h, w), that are still to be resampled.

    Attributes:
        size: What they are resized to, linearly.
        nearest: For anisotropic voxels, the axis that `size` leaves alone, and which of its slices
            is nearest to each new one.
    """

    logits: Tensor
    size: tuple[int, ...]
    nearest: tuple[int, Tensor] | None

    def resampled(self) -> Tensor:
        resized = F.interpolate(self.logits.unsqueeze(0).float(), self.size, mode="trilinear")
        return self._take_nearest(resized[0])

    def argmax(self) -> Tensor:
        dtype = torch.uint8 if len(self.logits) <= 256 else torch.int32
        return self._take_nearest(HF.resize_argmax(self.logits.unsqueeze(0), self.size, dtype))[0]

    def are_positive(self) -> Tensor:
        """Whether each resampled logit beats a logit of 0, as 0 or 1."""
        pairs = torch.stack([torch.zeros_like(self.logits), self.logits], 1)
        return self._take_nearest(HF.resize_argmax(pairs, self.size, torch.uint8))

    def _take_nearest(self, volumes: Tensor) -> Tensor:
        if self.nearest is None:
            return volumes
        axis, slices = self.nearest
        return volumes.index_select(1 + axis, slices)


class _Labels(LabelManager):
    def convert_logits_to_segmentation(self, predicted_logits: Any) -> Any:
        if not isinstance(predicted_logits, _Resampling):
            return super().convert_logits_to_segmentation(predicted_logits)
        if self.has_regions:  # A region's probability is above ½ where its logit is positive.
            return self.convert_probabilities_to_segmentation(
                predicted_logits.are_positive().numpy()
            )
        return predicted_logits.argmax().numpy()

    def apply_inference_nonlin(self, logits: Any) -> Any:
        if isinstance(logits, _Resampling):
            logits = logits.resampled()
        return super().apply_inference_nonlin(logits)


class _Plans(PlansManager):
    label_manager_class = _Labels


class _Configuration(ConfigurationManager):
    @property
    def resampling_fn_probabilities(self) -> Callable[..., Any]:
        """nnU-Net's own function, if the plans ask for anything but its two linear defaults."""
        stock = super().resampling_fn_probabilities
        options = {name: each.default for name, each in inspect.signature(stock).parameters.items()}
        if stock.func is resample_data_or_seg_to_shape:
            is_default = (options["order"], options["order_z"]) == (1, 0)
            find_nearest = _nearest_by_scipy
        elif stock.func is resample_torch_fornnunet:
            is_default = (options["mode"], options["aniso_axis_mode"]) == (
                "linear",
                "nearest-exact",
            )
            find_nearest = _nearest_by_torch
        else:
            return stock

        def put_off(
            logits: np.ndarray | Tensor,
            new_shape: Sequence[int],
            spacing: Sequence[float],
            new_spacing: Sequence[float],
        ) -> _Resampling:
            logits, size, nearest = torch.as_tensor(logits), [*map(int, new_shape)], None
            is_anisotropic, axis = determine_do_sep_z_and_axis(
                options["force_separate_z"],
                spacing,
                new_spacing,
                options["separate_z_anisotropy_threshold"],
            )
            if is_anisotropic:
                nearest = int(axis), find_nearest(logits.shape[1 + axis], size[axis])
                size[axis] = logits.shape[1 + axis]
            return _Resampling(logits, tuple(size), nearest)

        return put_off if is_default else stock


# A new slice often lies half-way between two old ones. Rounding then decides, so each of these asks
# the library that nnU-Net would use.


def _nearest_by_scipy(slices: int, new_slices: int) -> Tensor:
    centres = slices / new_slices * (np.arange(new_slices) + 0.5) - 0.5
    return torch.from_numpy(map_coordinates(np.arange(slices), [centres], order=0, mode="nearest"))


def _nearest_by_torch(slices: int, new_slices: int) -> Tensor:
    numbers = torch.arange(slices, dtype=torch.float32).view(1, 1, slices)
    return F.interpolate(numbers, new_slices, mode="nearest-exact").flatten().long()
