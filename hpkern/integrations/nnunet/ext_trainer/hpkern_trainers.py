"""What nnU-Net finds through nnUNet_extTrainer.

It imports every module of that folder by its bare name, so this one is alone there.
"""

from hpkern.integrations.nnunet.trainers import nnUNetTrainerBPCA, nnUNetTrainerHpkern

__all__ = ["nnUNetTrainerBPCA", "nnUNetTrainerHpkern"]
