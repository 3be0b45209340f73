"""What `hpkern segment` does, in MONAI's fastest form and with no checks.

    python -m benchmarks.segment_monai RUN SCAN OUT.nii.gz

RUN has the default U-Net and `--pool max`, so that its weights are those of a `BasicUNet`.
"""

import json
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
import torch.nn.functional as F
from monai.inferers import sliding_window_inference
from monai.networks.nets import BasicUNet


@torch.inference_mode()
def segment(run, scan, out):
    facts = json.loads(Path(run, "results.json").read_text())["segmenter"]
    classes, norm = len(facts["label_ids"]), ("group", {"num_groups": 4})
    network = BasicUNet(3, 1, classes, (16, 16, 32, 64, 128, 16), norm=norm).eval()
    network.load_state_dict(torch.load(Path(run, "max/seed0/model.pt")))
    network.to(memory_format=torch.channels_last_3d)

    stored = nib.squeeze_image(nib.load(scan))
    image = nib.as_closest_canonical(stored)
    x = torch.from_numpy(image.get_fdata(dtype=np.float32).copy())[None, None]
    size = np.round(np.multiply(image.shape, image.header.get_zooms()) / facts["spacing"])
    x = (x / np.percentile(x[x > 0], 99.5)).clamp(0, 1)
    x = F.interpolate(x, size.astype(int).tolist(), mode="trilinear")
    scores = sliding_window_inference(x, facts["patch"], 1, network, mode="gaussian")
    scores = scores.contiguous(memory_format=torch.channels_last_3d)
    labels = F.interpolate(scores, image.shape, mode="trilinear").max(1).indices[0].byte()
    back = nib.orientations.ornt_transform(*map(nib.io_orientation, (image.affine, stored.affine)))
    nib.save(nib.Nifti1Image(labels.numpy(), image.affine).as_reoriented(back), out)


if __name__ == "__main__":
    segment(*sys.argv[1:])
