"""The class activation map of a whole volume, for `hpkern explain`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hpkern.data.volumes import Volume, resample
from hpkern.explain.explainer import Explainer
from hpkern.recipes.segmentation import windows
from hpkern.recipes.segmentation.predict import TrainedUNet

# The decoder at half resolution. After it, a map would only repeat the label map.
_LAYER = "upcat_2"
# Its weights are local. Those of Grad-CAM are means over a window, and so would leave seams.
_METHOD = "layercam"


def class_named(trained: TrainedUNet, label: str) -> int:
    """The index of the class that has this name or label id."""
    known = list(zip(trained.label_names, trained.segmenter.label_ids[1:], strict=True))
    for index, (name, label_id) in enumerate(known, start=1):
        if label.casefold() in (name.casefold(), str(label_id)):
            return index
    choices = ", ".join(f"{name} ({label_id})" for name, label_id in known)
    raise ValueError(f"--label must be the name or the id of one of {choices}; got {label!r}")


def evidence_map(trained: TrainedUNet, image: Volume, wanted: int | None = None) -> Volume:
    """Where the network finds its reasons for the `wanted` class, or for all but the background.

    The map is in the image's grid, and runs from 0 to 1 over the whole volume.
    """
    explainer = Explainer(trained.network, _LAYER, _METHOD, reshape=lambda features: features)
    device = trained.network.final_conv.weight.device

    def margin(logits: Tensor) -> Tensor:
        """By how much the voxels that get such a label prefer it to the background, in sum."""
        best, classes = logits.max(1)
        is_explained = classes > 0 if wanted is None else classes == wanted
        return ((best - logits[:, 0]) * is_explained).sum((1, 2, 3))

    def evidence(batch: Tensor) -> Tensor:
        raw = explainer(batch.to(device), target=margin).raw
        return F.interpolate(raw, batch.shape[2:], mode="trilinear")

    with torch.no_grad():
        prepared = trained.segmenter.prepare(image)
        (whole,) = windows.blended(evidence, prepared.values, trained.segmenter.patch)
        found = resample(prepared.with_values(whole.relu_()), image.grid)
    return found.with_values(found.values / found.values.max().clamp(min=1e-30))
