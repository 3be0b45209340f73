"""Stain jitter, an augmentation group and the normalisers, each beside its fastest peer.

python -m benchmarks.stains
"""

import dataclasses

import stainx
import torch
from torchstain.base.normalizers import MacenkoNormalizer, ReinhardNormalizer

from benchmarks import stored
from benchmarks.test_normalizers import torch_staintools, torchstain
from benchmarks.test_stain import albumentations, image_by_image, opencv_hed
from hpkern.bench import normalizers, stain
from hpkern.bench.harness import Contender, measure
from hpkern.stain import Macenko, Reinhard, Vahadane

SHAPE = (32, 224, 224)
METHOD = """\
32 tiles (Vahadane: 2) of 224×224 uint8: random pixels for jitter, synthetic tissue for the \
normalisers. Medians, with the contenders taking turns. "Per slide" includes `fit_source` on all \
the tiles; its peer measures each one. Also tried: albumentations for jitter, and both torchstain \
and stainx for Macenko and Reinhard. torch-staintools runs uncompiled, because compiling had not \
ended after 80 CPU seconds."""


def by_stainx(kind):
    normalizer = kind(device="cpu").fit(normalizers.template()[None])
    return Contender("stainx", normalizer.transform)


def jitter():
    def opencv(image):
        alpha, beta = torch.empty(2, 3).uniform_(-0.05, 0.05).numpy()
        return opencv_hed(image, 1 + alpha, beta)

    peers = [image_by_image("OpenCV, by hand", opencv), albumentations("hed")]
    return {"`HEDJitter`": "hpkern"}, stain.module(SHAPE, "cpu", peers)


def group():
    comparison = stain.group("hed-light", SHAPE, "cpu", [albumentations("hed-light")])
    return {"the group `hed-light`": "hpkern"}, comparison


def normalizer(kind, *peers, shape=SHAPE):
    by_image, by_slide = (kind().fit(normalizers.template()) for _ in range(2))
    ours = [
        Contender("hpkern, image", by_image),
        Contender("hpkern, slide", lambda images: by_slide.fit_source(images)(images)),
    ]
    comparison = normalizers.comparison(kind, shape, "planar", "cpu")
    jobs = {f"{kind.__name__}, per {each}": f"hpkern, {each}" for each in ("image", "slide")}
    return jobs, dataclasses.replace(comparison, contenders=[*ours, *peers])


def rows(jobs, comparison):
    times = {x.name: 1e3 * x.seconds for x in measure(comparison, torch.device("cpu"), 1)}
    print(comparison.name, times)
    peer = min((name for name in times if not name.startswith("hpkern")), key=times.get)
    for job, name in jobs.items():
        both = {"hpkern, ms": times[name], "fastest peer": peer, "peer, ms": times[peer]}
        yield {"job": job, **both, "gain": times[peer] / times[name]}


if __name__ == "__main__":
    tables = [
        jitter(),
        group(),
        normalizer(Macenko, torchstain(MacenkoNormalizer, stains=False), by_stainx(stainx.Macenko)),
        normalizer(Reinhard, torchstain(ReinhardNormalizer), by_stainx(stainx.Reinhard)),
        normalizer(Vahadane, torch_staintools(), shape=(2, *SHAPE[1:])),  # The peer takes seconds.
    ]
    measured = [row for each in tables for row in rows(*each)]
    stored.store("stain", "python -m benchmarks.stains", METHOD, measured)
