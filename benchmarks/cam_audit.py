"""Time a whole cam-audit run against one forward pass: python -m benchmarks.cam_audit DATA."""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch

from hpkern.models.backbones import Classifier, Normalize
from hpkern.recipes.cam_audit.settings import Settings
from hpkern.recipes.cam_audit.train import train
from hpkern.recipes.classification import data


@torch.no_grad()
def forward_seconds(settings):
    """The bare network, on images that are already decoded, normalised and in memory."""
    images = data.load(settings)
    network = Classifier(settings.backbone, len(images.classes), pretrained=True).eval()
    pixels = torch.stack([images.image(index) for index in range(len(images))])
    batches = Normalize.of(settings.backbone)(pixels).split(settings.batch_size)
    network(batches[0])
    begin = time.perf_counter()
    for batch in batches:
        network(batch)
    return time.perf_counter() - begin


def main(folder):
    settings = Settings(data=folder, accelerator="cpu")
    with tempfile.TemporaryDirectory() as out:
        begin = time.perf_counter()
        train(settings, Path(out))
        whole = time.perf_counter() - begin
        heads = json.loads(Path(out, "heads", "metrics.json").read_text())
    print(f"whole run {whole:.2f} s on {torch.get_num_threads()} threads")
    print(f"a step {1000 * heads['seconds_per_step']:.2f} ms, {heads['loading_share']:.1%} loading")
    seconds = forward_seconds(settings)
    print(f"one forward pass {seconds:.2f} s; ratio {whole / seconds:.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
