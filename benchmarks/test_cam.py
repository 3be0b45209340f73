"""`pytest benchmarks/test_cam.py`; `-k "not Grad"` leaves out the slow whole explanations.

`python -m benchmarks.test_cam` stores the topic "cam".
"""

import dataclasses

import timm
import torch
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.image import scale_cam_image
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch.nn import functional as F
from torchcam import methods

from benchmarks import stored
from hpkern import Explainer
from hpkern.bench import cam
from hpkern.bench.harness import Contender, measure

CLASSES = range(4)


def with_peers(comparison, *peers):
    return dataclasses.replace(comparison, contenders=[*comparison.contenders, *peers])


def pytorch_grad_cam_maps(size):
    def run(features, weights):
        features, weights = features.cpu().numpy(), weights.cpu().numpy()
        return [
            scale_cam_image((each[..., None, None] * features).sum(1).clip(0), size[::-1])
            for each in weights.swapaxes(0, 1)
        ]

    return Contender("pytorch-grad-cam", run)


def pytorch_grad_cam(model):
    def run(images):
        with GradCAM(model, [model.layer4]) as explain:
            return [explain(images, [ClassifierOutputTarget(k)] * len(images)) for k in CLASSES]

    return Contender("pytorch-grad-cam", run)


def torchcam(model):
    def run(images):
        with methods.GradCAM(model, model.layer4) as explain:
            logits = model(images)
            maps = [explain(k, logits, retain_graph=True)[0] for k in CLASSES]
        return F.interpolate(torch.stack(maps, 1), images.shape[2:], mode="bilinear")

    return Contender("torchcam", run)


def comparisons(device):
    for shape, size, classes in cam.JOBS:
        maps = cam.map_comparison(shape, size, classes, device)
        yield with_peers(maps, pytorch_grad_cam_maps(size)) if len(size) == 2 else maps
        yield cam.overlay_comparison(shape, size, classes, device)
    model = timm.create_model("resnet50")
    whole = cam.explainer_comparison(model, "resnet50", device)
    yield with_peers(whole, torchcam(model), pytorch_grad_cam(model))


def test_cam(time_contender, comparison, contender):
    time_contender(comparison, contender)


METHOD = (
    "Medians in float32. The peer for maps is the fastest of plain PyTorch, PyTorch that resizes "
    "by matrix products, and pytorch-grad-cam. Grad-CAM explains four classes of resnet50 at 224², "
    "and is nearly all the model's own time. An explainer's first call also measures how the layer "
    "lies over one input, which torchcam takes on trust."
)


def row(job, comparison, seconds=0.5):
    """hpkern is the first contender, and the fastest of the others is its peer."""
    ours, *others = measure(comparison, torch.device("cpu"), seconds)
    peers = [each for each in others if not each.name.startswith(("hpkern", "read + write"))]
    peer = min(peers, key=lambda each: each.seconds)
    times = {"hpkern, ms": 1e3 * ours.seconds, "peer": peer.name, "peer, ms": 1e3 * peer.seconds}
    return {"job": job, **times, "gain": peer.seconds / ours.seconds}


def main():
    table = []
    for shape, size, classes in cam.JOBS[::2] + cam.JOBS[3:]:
        maps = cam.map_comparison(shape, size, classes, "cpu")
        maps = with_peers(maps, pytorch_grad_cam_maps(size)) if len(size) == 2 else maps
        table.append(row(maps.name, maps))
    overlays = cam.overlay_comparison(*cam.JOBS[1], "cpu")
    table.append(row(overlays.name, overlays))

    model = timm.create_model("resnet50")
    whole = cam.explainer_comparison(model, "resnet50", "cpu")
    forward, kept = whole.contenders[:2]
    first = Contender("hpkern", lambda images: Explainer(model)(images, [*CLASSES]))
    named = Contender("hpkern", lambda images: Explainer(model, "layer4")(images, [*CLASSES]))
    for job, count, contenders in (
        ("Grad-CAM of 8 images", 8, [kept, torchcam(model)]),
        ("Grad-CAM of 1 image", 1, [kept, forward]),
        ("the same", 1, [kept, pytorch_grad_cam(model)]),
        ("the same, first call", 1, [first, torchcam(model)]),
        ("the same, first call with `layer=`", 1, [named, torchcam(model)]),
    ):
        images = torch.randn(count, 3, 224, 224)
        one = dataclasses.replace(whole, make_inputs=lambda x=images: [x], contenders=contenders)
        table.append(row(job, one, seconds=1.5))
    stored.store("cam", "python -m benchmarks.test_cam", METHOD, table)


if __name__ == "__main__":
    main()
