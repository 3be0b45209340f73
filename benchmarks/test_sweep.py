"""Every public function, module and transform beside its fastest peer, on untuned inputs.

`python -m benchmarks.test_sweep [PATTERN]` prints a line for each job whose name matches.
OMP_NUM_THREADS sets the threads. A line gives the gain, hpkern's time, and the best peer's.
"""

import dataclasses
import functools
import re
import sys

import torch

import hpkern
from benchmarks import test_stain as peers
from hpkern import functional
from hpkern.bench import cam, pool, stain
from hpkern.bench.harness import Comparison, Contender, measure, require_close

TINY, USUAL, LARGE = (1, 8, 6, 8, 10), (2, 24, 30, 36, 42), (2, 24, 66, 78, 90)
LAST = "channels-last"

POOLING = [
    *map(pool.Problem, (TINY, (2, 64, 12, 12, 12), USUAL, LARGE, (2, 24, 31, 37, 43))),
    pool.Problem((2, 1, 64, 70, 90)),
    pool.Problem((256, 4, 8, 8, 8)),
    pool.Problem((2, 320, 6, 6, 6)),
    *(pool.Problem(USUAL, dtype) for dtype in ("bfloat16", "float16", "float64")),
    *(pool.Problem(shape, layout=LAST) for shape in (TINY, USUAL, (2, 3, 64, 70, 90))),
    pool.Problem(USUAL, "bfloat16", LAST),
    *(pool.Problem(USUAL, window=window) for window in ((3, 3, 3), (2, 2, 1), (4, 4, 4))),
    pool.Problem(USUAL, layout=LAST, window=(3, 3, 3)),
    pool.Problem(USUAL, window=(3, 3, 3), options={"stride": 2, "padding": 1}),
    pool.Problem((2, 24, 31, 37, 43), options={"ceil_mode": True}),
    *(pool.Problem(USUAL, options={"scope": scope}) for scope in ("channel", "batch")),
    pool.Problem((2, 64, 12, 12, 12), options={"scope": "channel"}),
    pool.Problem(USUAL, options={"basis_grad": False}),
    *(pool.Problem(shape, window=(2, 2)) for shape in ((8, 48, 90, 102), (32, 256, 14, 14))),
    pool.Problem((8, 48, 90, 102), layout=LAST, window=(2, 2)),
    pool.Problem((8, 48, 90, 102), window=(3, 3)),
    *(
        pool.Problem(
            (4, 64, 112, 112), "float32", layout, "cpu", (3, 3), {"stride": 2, "padding": 1}
        )
        for layout in pool.LAYOUTS
    ),
]
MAPS = [
    ((1, 16, 3, 3), (24, 24), 1),
    ((8, 1280, 9, 11), (283, 347), 1),
    ((80, 1280, 9, 11), (283, 347), 1),
    ((8, 1, 30, 30), (240, 240), 1),
    ((4, 512, 7, 7), (7, 7), 1000),
    ((4, 64, 56, 56), (56, 56), 2),
    ((4, 32, 120, 120), (50, 50), 1),
    ((1, 96, 7, 9, 11), (55, 71, 87), 2),
]
IMAGES = [(1, 32, 32), (12, 251, 333), (120, 251, 333), (2048, 16, 16)]


def converted(comparison, label, convert):
    return dataclasses.replace(
        comparison,
        name=f"{comparison.name}, {label}",
        make_inputs=lambda: convert(*comparison.make_inputs()),
    )


def compiled(comparison):
    def lazily(function):
        compile_once = functools.cache(lambda: torch.compile(function, dynamic=False))
        return lambda *inputs: compile_once()(*inputs)

    contenders = [
        dataclasses.replace(each, function=lazily(each.function)) for each in comparison.contenders
    ]
    return dataclasses.replace(
        comparison, name=f"compiled: {comparison.name}", contenders=contenders
    )


def without(comparison, pattern):
    kept = [each for each in comparison.contenders if not re.search(pattern, each.name)]
    return dataclasses.replace(comparison, contenders=kept)


def pooling():
    for problem in POOLING:
        for mode in ("exact", "running", "unpool"):
            if mode != "exact" and problem.options.keys() & {"scope", "basis_grad"}:
                continue
            for each in pool.comparisons(problem, mode, reference=False):
                if "(train), forward:" not in each.name:
                    yield without(each, "AvgPool|exact|one read|, channels-last")


def maps():
    for job in MAPS:
        yield without(cam.map_comparison(*job, "cpu"), "read")
        if job[2] < 10:
            yield without(cam.overlay_comparison(*job, "cpu"), "hpkern, ")
    usual = without(cam.map_comparison(*MAPS[1], "cpu"), "read|matmul")
    yield converted(usual, LAST, lambda a, w: (a.to(memory_format=torch.channels_last), w))
    yield converted(usual, "bfloat16", lambda a, w: (a.bfloat16(), w.bfloat16()))


def stain_amounts(shape):
    from skimage import color

    def check(images, *_):
        require_close(functional.combine_stains(functional.separate_stains(images)), images, 1e-4)

    def inputs():
        return [torch.rand(shape[0], 3, *shape[1:])]

    for ours, theirs in (
        (functional.separate_stains, color.rgb2hed),
        (functional.combine_stains, color.hed2rgb),
    ):
        contenders = [Contender("hpkern", ours), peers.image_by_image("scikit-image", theirs)]
        yield Comparison(f"{ours.__name__}, {shape}", inputs, check, contenders)


def colours():
    opencv = peers.image_by_image("OpenCV, by hand", peers.opencv_hed)
    for shape in IMAGES:
        for layout in stain.LAYOUTS:
            yield without(stain.hed(shape, layout, "cpu", [opencv]), "copy|plain")
            yield without(
                stain.hsv(shape, layout, "cpu", [peers.albumentations("hsv")]), "copy|plain"
            )
    for shape in IMAGES[:2]:
        yield from stain_amounts(shape)
        yield without(stain.backward(shape, "interleaved", "cpu"), "copy")
        yield stain.module(shape, "cpu", [peers.albumentations("hed")])
    for shape in (*IMAGES[:2], (1, 96, 96), (1, 1000, 1000)):
        for name in ("basic", "morphology", "hsv-strong", "hed-light"):
            yield stain.group(name, shape, "cpu", [peers.albumentations(name)])


def judges():
    def inputs():
        return [torch.randn(16, 8, 23, 29)]

    def plain(raw):
        evidence = (raw - raw.mean(1, keepdim=True)).relu().sum((2, 3))
        return evidence / evidence.sum(1, keepdim=True)

    def check(raw):
        require_close(hpkern.relevance_index(raw), plain(raw.double()), 1e-5)

    contenders = [Contender("hpkern", hpkern.relevance_index), Contender("plain PyTorch", plain)]
    yield Comparison("relevance_index, 16×8×23×29", inputs, check, contenders)


def under_compile():
    for mode in ("exact", "unpool"):
        forward, _ = pool.comparisons(pool.Problem(USUAL), mode, reference=False)
        yield compiled(without(forward, "AvgPool"))
    yield compiled(without(cam.map_comparison(*MAPS[1], "cpu"), "read|matmul"))
    yield compiled(without(stain.hed(IMAGES[1], "planar", "cpu"), "copy"))


def comparisons(device):
    if device == "cpu":
        for jobs in (pooling, maps, colours, judges, under_compile):
            yield from jobs()


def test_sweep(time_contender, comparison, contender):
    time_contender(comparison, contender)


def main(pattern="", seconds=0.03):
    for comparison in comparisons("cpu"):
        if re.search(pattern, comparison.name):
            ours, *others = measure(comparison, torch.device("cpu"), seconds)
            rivals = (each for each in others if not each.name.startswith("hpkern"))
            best = min(rivals, key=lambda each: each.seconds)
            print(
                f"{best.seconds / ours.seconds:6.2f}× {ours.seconds * 1e3:8.3f} ms "
                f"{best.seconds * 1e3:8.3f} ms {best.name[:12]:<12} {comparison.name}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:2])
