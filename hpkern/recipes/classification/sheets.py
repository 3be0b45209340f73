"""A new image's prediction, and the sheet of its maps."""

from pathlib import Path

import torch
from PIL import Image

from hpkern.data.images import read_image, resize_image
from hpkern.ops.cam.functional import cam
from hpkern.recipes.classification.maps import map_sheet
from hpkern.recipes.classification.predictor import Predictor


def explain_file(
    predictor: Predictor, path: Path, top: int, device: str
) -> tuple[str, float, Image.Image]:
    """The predicted class, its probability, and the image beside its `top` classes' maps."""
    image = read_image(path, predictor.bits)
    batch = torch.from_numpy(resize_image(image, predictor.size)).movedim(2, 0)[None]
    (logits,), (maps,) = predictor(batch.to(device))
    if not logits.isfinite().all():
        raise ValueError(f"the model's logits for {path} are not finite: {logits.tolist()}")
    likeliest = logits.argsort(descending=True, stable=True)[:top].tolist()
    probabilities, maps = logits.softmax(0).tolist(), maps[likeliest]
    _, blank = cam(maps[:, None], maps.new_ones(1, 1), return_blank=True)
    titles = [
        f"{probabilities[k]:.1%} {predictor.classes[k]}{' (blank map)' if is_blank else ''}"
        for k, (is_blank,) in zip(likeliest, blank.tolist(), strict=True)
    ]
    footer = f"Red is the most evidence for each class. Model: {predictor}"
    sheet = map_sheet(image, maps, [path.name, *titles], footer)
    return predictor.classes[likeliest[0]], probabilities[likeliest[0]], sheet
