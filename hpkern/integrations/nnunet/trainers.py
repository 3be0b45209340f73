"""The trainers. Each method extends nnU-Net's own, so they can be mixed with its variants."""

from typing import Any

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from hpkern.integrations.nnunet.export import use_fast_export
from hpkern.nn.acceleration.accelerate import accelerate
from hpkern.nn.loss import DiceCELoss
from hpkern.nn.swap import swap_pooling


class nnUNetTrainerHpkern(nnUNetTrainer):
    """nnU-Net's training, with `hpkern.accelerate`, `hpkern.DiceCELoss` and `resize_argmax`.

    It computes what `nnUNetTrainer` does, to rounding, and its checkpoints open without hpkern.
    """

    def initialize(self) -> None:
        super().initialize()
        accelerate(self.network)  # in place, so also inside torch.compile's and DDP's wrappers
        use_fast_export(self)  # for the final validation

    def _build_loss(self) -> nn.Module:
        loss = super()._build_loss()
        is_standard = super()._build_loss.__func__ is nnUNetTrainer._build_loss
        if self.label_manager.has_regions or not is_standard:
            self.print_to_log_file("hpkern: this loss is not Dice + cross-entropy, so it is kept")
            return loss
        fused = DiceCELoss(
            include_background=False,
            batch=self.configuration_manager.batch_dice,
            ignore_index=self.label_manager.ignore_label,
            negative_dice=True,
            sync=self.is_ddp,
        )
        if not self.enable_deep_supervision:
            return fused
        loss.loss = fused  # inside nnU-Net's wrapper, which weighs the scales
        return loss

    def save_checkpoint(self, filename: str) -> None:
        """A checkpoint names its trainer's class, which a predictor imports to build the network.

        So if nnU-Net's own trainer builds the same network, it is saved under that one's name.
        """
        trainer: Any = self
        if type(self).build_network_architecture is nnUNetTrainer.build_network_architecture:
            trainer = object.__new__(type(nnUNetTrainer.__name__, (type(self),), {}))
            trainer.__dict__ = self.__dict__
        super(nnUNetTrainerHpkern, trainer).save_checkpoint(filename)


class nnUNetTrainerBPCA(nnUNetTrainerHpkern):
    """`nnUNetTrainerHpkern`, with BPCA pooling in place of the convolutions' strides."""

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        network = super().build_network_architecture(
            plans_manager,
            configuration_manager,
            num_input_channels,
            num_output_channels,
            enable_deep_supervision,
        )
        swap_pooling(network, strided=True)
        return network
