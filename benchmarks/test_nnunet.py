"""The trainers' step and the predictor beside nnU-Net's own, with the network that it plans for the
hippocampus set. The weights are random, so the labels are noise: `resize_argmax`'s worst case."""

import functools
import os
import tempfile
from pathlib import Path

import torch

from hpkern.bench.harness import Comparison, Contender
from hpkern.integrations import nnunet
from tests.integrations.nnunet import tiny


def hippocampus_plans():
    plans = tiny.plans(patch_size=[40, 56, 40])
    plans["configurations"]["tiny"]["architecture"]["arch_kwargs"] |= {
        "n_stages": 4,
        "features_per_stage": [32, 64, 128, 256],
        "kernel_sizes": [[3, 3, 3]] * 4,
        "strides": [[1, 1, 1]] + [[2, 2, 2]] * 3,
        "n_conv_per_stage": [2] * 4,
        "n_conv_per_stage_decoder": [2] * 3,
    }
    return plans


def dataset(classes):
    return tiny.dataset({"labels": {"background": 0} | {str(k): k for k in range(1, classes)}})


def training(device):
    def make_trainer(kind, folder):
        os.environ.update(nnUNet_results=folder.name, nnUNet_preprocessed=folder.name)
        torch.manual_seed(0)
        trainer = tiny.trainer(kind, hippocampus_plans(), dataset(3), torch.device(device))
        return [trainer, tiny.batch_for(trainer)]

    def step(trainer, batch):
        return trainer.train_step(batch)["loss"]

    def check(folder):
        losses = [step(*make_trainer(kind, folder)) for kind in kinds[::2]]
        torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-3)

    kinds = nnunet.nnUNetTrainerHpkern, nnunet.nnUNetTrainerBPCA, tiny.nnUNetTrainer
    return Comparison(
        "nnU-Net's training step: 2×1×40×56×40",
        lambda: [tempfile.TemporaryDirectory()],
        check,
        [
            Contender(each.__name__, step, prepare=functools.partial(make_trainer, each))
            for each in kinds
        ],
    )


def prediction(device, classes, mirroring):
    def make_inputs():
        folder = tempfile.TemporaryDirectory()
        tiny.model_folder(
            Path(folder.name), hippocampus_plans(), dataset(classes), mirrored=(0, 1, 2)
        )
        return [folder, tiny.scan((90, 130, 90))[None]]

    def load(kind, folder, image):
        return [
            tiny.predictor(folder.name, kind, torch.device(device), use_mirroring=mirroring),
            image,
        ]

    def predict(predictor, image):
        return predictor.predict_single_npy_array(image, {"spacing": (0.4, 0.4, 0.4)})

    kinds = nnunet.Predictor, tiny.nnUNetPredictor
    return Comparison(
        f"nnU-Net's prediction: 90×130×90 at 0.4 mm, {classes} classes, {mirroring=}",
        make_inputs,
        lambda *inputs: tiny.assert_agree(
            *(predict(*load(kind, *inputs)) for kind in kinds), 0.995
        ),
        [
            Contender(each.__name__, predict, prepare=functools.partial(load, each))
            for each in kinds
        ],
    )


def comparisons(device):
    yield training(device)
    yield prediction(device, 3, mirroring=True)
    yield prediction(device, 25, mirroring=False)


def test_nnunet(time_contender, comparison, contender):
    time_contender(comparison, contender)
