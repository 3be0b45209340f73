"""Trainers and a predictor for nnU-Net 2.8, which keeps its planning and preprocessing."""

from pathlib import Path

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "predictor": ["Predictor"],
        "trainers": ["nnUNetTrainerBPCA", "nnUNetTrainerHpkern"],
    },
)

TRAINER_FOLDER = Path(__file__).with_name("ext_trainer")
"""The value of nnUNet_extTrainer with which nnU-Net finds the trainers."""
