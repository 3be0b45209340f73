"""nnU-Net's predictor, with a faster network and a faster export."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.inference.sliding_window_prediction import compute_gaussian
from torch import Tensor
from tqdm import tqdm

from hpkern.integrations.nnunet import TRAINER_FOLDER
from hpkern.integrations.nnunet.export import use_fast_export
from hpkern.integrations.nnunet.scans import reading
from hpkern.nn.acceleration.accelerate import accelerate

Window = tuple[slice | int, ...]

_TRAINER_PATH = "nnUNet_extTrainer"

# Each call of a convolution transforms its weights, which small patches should share. Larger
# batches gained nothing with patches of 40×56×40, on AVX2.
_VOXELS_PER_BATCH = 400_000


class Predictor(nnUNetPredictor):
    """`nnUNetPredictor`, with `hpkern.accelerate` and `resize_argmax`.

    It has the same arguments and methods, and takes model folders as they are.
    """

    def initialize_from_trained_model_folder(self, *arguments: Any, **options: Any) -> None:
        with _finding_our_trainers():
            super().initialize_from_trained_model_folder(*arguments, **options)
        # Other networks may call `view`, which needs contiguous tensors.
        if self.device.type == "cpu" and type(self.network) in (PlainConvUNet, ResidualEncoderUNet):
            is_2d = len(self.configuration_manager.patch_size) == 2
            self.network.to(memory_format=torch.channels_last if is_2d else torch.channels_last_3d)
        self._speed_up()

    def manual_initialization(self, *arguments: Any, **options: Any) -> None:
        super().manual_initialization(*arguments, **options)
        self._speed_up()

    def _speed_up(self) -> None:
        accelerate(self.network)
        use_fast_export(self)

    def _manage_input_and_output_lists(self, *arguments: Any, **options: Any) -> Any:
        """Refuse a file that is cut short before any is labelled. nnU-Net would label it."""
        scans, results, earlier_stage = super()._manage_input_and_output_lists(
            *arguments, **options
        )
        for path in filter(None, itertools.chain(*scans, earlier_stage)):
            with reading([Path(path)]):
                pass
        return scans, results, earlier_stage

    def _internal_predict_sliding_window_return_logits(
        self, data: Tensor, slicers: Sequence[Window], do_on_device: bool = True
    ) -> Tensor:
        """On a CPU, windows go in batches. The sums are in float16, and round as nnU-Net's do."""
        if self.device.type != "cpu":
            return super()._internal_predict_sliding_window_return_logits(
                data, slicers, do_on_device
            )
        patch_size = tuple(self.configuration_manager.patch_size)
        if self.use_gaussian:
            weight = compute_gaussian(patch_size, 1 / 8, 10, device=self.device)
        else:
            weight = torch.ones(patch_size, dtype=torch.float16)
        classes, size = self.label_manager.num_segmentation_heads, data.shape[1:]
        sums = torch.zeros(*size, classes, dtype=torch.float16).movedim(-1, 0)
        total_weight = torch.zeros(size, dtype=torch.float16)

        flips = self._flips()
        predictions = self._predict(data, list(itertools.product(slicers, flips)))
        for window in tqdm(slicers, disable=not self.allow_tqdm):
            logits = next(predictions)
            for mirrored in itertools.islice(predictions, len(flips) - 1):
                logits += mirrored
            sums[window] += logits.mul_(weight.float() / len(flips))
            total_weight[window[1:]] += weight
        if not sums.div_(total_weight).isfinite().all():
            raise FloatingPointError("the network's logits hold NaN, or are too large for float16")
        return sums

    def _flips(self) -> list[tuple[int, ...]]:
        """Each set of a patch's axes that is mirrored, the empty one first."""
        allowed = self.allowed_mirroring_axes if self.use_mirroring else None
        axes = [1 + axis for axis in allowed or ()]
        return [each for n in range(len(axes) + 1) for each in itertools.combinations(axes, n)]

    def _predict(
        self, data: Tensor, patches: Sequence[tuple[Window, tuple[int, ...]]]
    ) -> Iterator[Tensor]:
        """The logits of each mirrored window, mirrored back."""
        count = max(_VOXELS_PER_BATCH // math.prod(self.configuration_manager.patch_size), 1)
        for start in range(0, len(patches), count):
            batch = patches[start : start + count]
            outputs = self.network(torch.stack([data[window].flip(axes) for window, axes in batch]))
            for logits, (_, axes) in zip(outputs, batch, strict=True):
                yield logits.flip(axes) if axes else logits


@contextlib.contextmanager
def _finding_our_trainers() -> Iterator[None]:
    """Let nnU-Net build the network of `nnUNetTrainerBPCA` without the user's nnUNet_extTrainer."""
    own = os.environ.get(_TRAINER_PATH)
    os.environ[_TRAINER_PATH] = os.pathsep.join([own or "", str(TRAINER_FOLDER)])
    try:
        yield
    finally:
        if own is None:
            del os.environ[_TRAINER_PATH]
        else:
            os.environ[_TRAINER_PATH] = own
