"""Tiny plans, model folders and scans, as nnU-Net would write them."""

import json
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from scipy.ndimage import gaussian_filter

CPU = torch.device("cpu")
CLASSES = {"labels": {"background": 0, "liver": 1, "tumour": 2}}
WITH_IGNORE = {"labels": CLASSES["labels"] | {"ignore": 3}}
REGIONS = {"labels": {"background": 0, "all": [1, 2], "tumour": 2}, "regions_class_order": [1, 2]}


def dataset(labels=CLASSES, channels=1, ending=".nii.gz"):
    return {"channel_names": dict.fromkeys(range(channels), "MRI"), "file_ending": ending, **labels}


def plans(dims=3, residual=False, transpose=(0, 1, 2), reader="SimpleITKIO", **changes):
    """Plans with one configuration, "tiny". `changes` replace its entries."""
    network = "ResidualEncoderUNet" if residual else "PlainConvUNet"
    architecture = {
        "network_class_name": f"dynamic_network_architectures.architectures.unet.{network}",
        "arch_kwargs": {
            "n_stages": 3,
            "features_per_stage": [4, 8, 8],
            "conv_op": f"torch.nn.modules.conv.Conv{dims}d",
            "kernel_sizes": [[1, 3, 3][-dims:], [3] * dims, [3] * dims],
            "strides": [[1] * dims, [1, 2, 2][-dims:], [2] * dims],
            "n_blocks_per_stage" if residual else "n_conv_per_stage": [1, 1, 1],
            "n_conv_per_stage_decoder": [1, 1],
            "conv_bias": True,
            "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{dims}d",
            "norm_op_kwargs": {"eps": 1e-5, "affine": True},
            "nonlin": "torch.nn.LeakyReLU",
            "nonlin_kwargs": {"inplace": True},
        },
        "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
    }
    configuration = {
        "data_identifier": "tiny",
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": 2,
        "batch_dice": False,
        "patch_size": [8, 12, 16][-dims:],
        "spacing": [1.0] * dims,
        "normalization_schemes": ["ZScoreNormalization"] * 3,
        "use_mask_for_norm": [False] * 3,
        "architecture": architecture,
    }
    for kind, order in ("data", 3), ("seg", 1), ("probabilities", 1):
        options = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        configuration[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{kind}_kwargs"] = options
    return {
        "dataset_name": "Dataset001_Tiny",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": reader,
        "transpose_forward": list(transpose),
        "transpose_backward": np.argsort(transpose).tolist(),
        "foreground_intensity_properties_per_channel": {str(each): {} for each in range(3)},
        "configurations": {"tiny": configuration | changes},
    }


def model_folder(folder, plans, dataset, folds=(0,), trainer=nnUNetTrainer, mirrored=(1,)):
    """With random weights."""
    manager = PlansManager(plans)
    configuration = manager.get_configuration("tiny")
    channels = determine_num_input_channels(manager, configuration, dataset)
    heads = manager.get_label_manager(dataset).num_segmentation_heads
    for fold in folds:
        network = trainer.build_network_architecture(manager, configuration, channels, heads)
        checkpoint = {
            "network_weights": network.state_dict(),
            "trainer_name": trainer.__name__,
            "init_args": {"configuration": "tiny"},
            "inference_allowed_mirroring_axes": mirrored,
        }
        (folder / f"fold_{fold}").mkdir(parents=True)
        torch.save(checkpoint, folder / f"fold_{fold}" / "checkpoint_final.pth")
    (folder / "plans.json").write_text(json.dumps(plans))
    (folder / "dataset.json").write_text(json.dumps(dataset))
    return folder


def predictor(folder, kind=nnUNetPredictor, device=CPU, **options):
    made = kind(device=device, allow_tqdm=False, **options)
    made.initialize_from_trained_model_folder(str(folder), None)
    return made


def trainer(kind, plans, dataset, device=CPU, deep_supervision=True):
    """Ready for its first step. nnUNet_results and nnUNet_preprocessed must be set."""
    made = kind(plans | {"continue_training": False}, "tiny", 0, dataset, device)
    Path(made.preprocessed_dataset_folder).mkdir(parents=True, exist_ok=True)
    Path(made.preprocessed_dataset_folder, "case.b2nd").touch()
    made.enable_deep_supervision = deep_supervision
    made.initialize()
    return made


def batch_for(trainer):
    torch.manual_seed(1)
    size, labels = trainer.configuration_manager.patch_size, trainer.label_manager
    targets = []
    for scale in trainer._get_deep_supervision_scales() or [[1] * len(size)]:
        shape = [round(each * factor) for each, factor in zip(size, scale, strict=True)]
        if labels.has_regions:
            targets.append(torch.rand(2, 2, *shape) < 0.5)
        else:
            targets.append(torch.randint(len(labels.label_dict), (2, 1, *shape), dtype=torch.int16))
    target = targets if trainer.enable_deep_supervision else targets[0]
    return {"data": torch.randn(2, 1, *size), "target": target}


def scan(shape=(13, 20, 22), seed=0):
    """Smooth noise, with a margin of zeros for nnU-Net to crop."""
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    noise[:, :2] = noise[..., -1] = 0
    return noise.astype(np.float32)


def write(path, voxels, spacing=(0.7, 0.8, 0.9)):
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing(spacing)
    image.SetOrigin((3, -4, 5))
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)
    return path


def read(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def assert_agree(labels, expected, fraction=0.999):
    """nnU-Net rounds the resampled logits to float16, which decides a few near ties otherwise."""
    assert labels.shape == expected.shape and labels.dtype == expected.dtype
    assert len(np.unique(expected)) > 1
    assert (labels == expected).mean() >= fraction
