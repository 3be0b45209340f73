"""Stain jitter and the augmentation groups beside OpenCV, scikit-image and albumentations.

`python -m benchmarks.test_stain [THREADS]` prints a table for each job and shape.
"""

import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from hpkern.bench import report, stain
from hpkern.bench.harness import Contender
from hpkern.ops.color.functional import HED_STAINS
from hpkern.stain import GROUPS

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

BATCH, SINGLE, ODD, LARGE = (64, 224, 224), (1, 224, 224), (16, 299, 299), (1, 4096, 4096)
MIX = np.reshape(HED_STAINS, (3, 3))
UNMIX = np.linalg.inv(MIX)
LOGS = np.log(np.arange(256) / 255 + 2).astype(np.float32)


def opencv_hed(image, alpha, beta):
    """Tellez's formula as a table look-up, one affine transform, and exp."""
    import cv2

    affine = np.c_[(UNMIX * alpha @ MIX).T, np.log(255) - beta @ MIX]
    values = cv2.transform(cv2.LUT(image, LOGS), affine)
    return cv2.subtract(cv2.exp(values, values), (510, 510, 510, 0), dtype=cv2.CV_8U)


def skimage_hed(image, alpha, beta):
    from skimage import color, util

    return util.img_as_ubyte(color.hed2rgb(color.rgb2hed(image) * alpha + beta))


def albumentations_steps(name):
    """The same steps and ranges as each group, or a group's colour step alone."""
    import albumentations as A
    import cv2

    def hsv(strength):
        return A.HueSaturationValue(min(180 * strength, 90), 100 * strength, 0, p=1)

    def hed(sigma):
        scale, shift = (1 - sigma, 1 + sigma), (-sigma, sigma)
        return A.HEStain(
            method="preset",
            preset="standard",
            intensity_scale_range=scale,
            intensity_shift_range=shift,
            p=1,
        )

    if name in ("hed", "hsv"):
        return hed(0.05) if name == "hed" else hsv(0.1)
    if name == "basic":
        return A.D4(p=1)
    colour = {
        "hsv-light": [hsv(0.1)],
        "hsv-strong": [hsv(1)],
        "hed-light": [hed(0.05)],
        "hed-strong": [hed(0.2)],
    }
    border = {"border_mode": cv2.BORDER_REFLECT, "p": 1}
    return A.Compose(
        [
            A.D4(p=1),
            A.Affine(scale=(0.8, 1.2), keep_ratio=True, **border),
            A.ElasticTransform(100, 10, noise_distribution="uniform", **border),
            *colour.get(name, []),
            *[A.RandomBrightnessContrast(0.35, 0.5, p=1)] * (name != "morphology"),
            A.GaussNoise((0, 0.1), p=1),
            A.GaussianBlur(sigma_limit=(0.1, 1), p=1),
        ]
    )


@functools.cache
def thread_pool(threads):
    return ThreadPoolExecutor(threads)


def image_by_image(name, function):
    """A peer with as many threads as torch: they share a batch's images, or else one image."""

    def run(images, *parameters):
        import cv2

        threads = torch.get_num_threads()
        if threads == 1 or len(images) == 1:
            cv2.setNumThreads(threads)
            return list(map(function, images, *parameters))
        cv2.setNumThreads(1)

        def share(start):
            return list(map(function, *(each[start::threads] for each in (images, *parameters))))

        return list(thread_pool(threads).map(share, range(threads)))

    return Contender(name, run, prepare=stain.as_arrays)


def albumentations(name):
    steps = albumentations_steps(name)
    return image_by_image("albumentations", lambda image, *_: steps(image=image)["image"])


def comparisons(device):
    if device != "cpu":
        for shape in (BATCH, (1024, 224, 224)):
            yield from (
                each
                for each in stain.comparisons(shape, device)
                if not (shape != BATCH and each.name.startswith("HEDJitter"))
            )
        return
    opencv = image_by_image("OpenCV, by hand", opencv_hed)
    libraries = [image_by_image("scikit-image", skimage_hed), albumentations("hed")]
    yield stain.hed(BATCH, "planar", device, [opencv, libraries[0]])
    yield stain.hed(BATCH, "interleaved", device, [opencv, *libraries])
    for shape in (SINGLE, ODD, LARGE):
        yield stain.hed(shape, "interleaved", device, [opencv])
    for layout in stain.LAYOUTS:
        yield stain.hsv(BATCH, layout, device, [albumentations("hsv")])
    yield stain.standardised(BATCH, "interleaved", device)
    yield stain.backward(BATCH, "planar", device)
    yield stain.module(SINGLE, device, [albumentations("hed")])
    for name in GROUPS:
        yield stain.group(name, BATCH, device, [albumentations(name)])


def test_the_opencv_peer_computes_the_same_formula():
    images, alpha, beta = stain.hed((1, 64, 64), "interleaved", "cpu").checked_inputs()
    [ours] = stain.as_arrays(stain.hed_jitter(images, alpha, beta))
    theirs = opencv_hed(*(each[0] for each in stain.as_arrays(images, alpha, beta)))
    assert np.abs(theirs.astype(int) - ours[0]).max() <= 1


def test_stain(comparison, contender, time_contender):
    time_contender(comparison, contender)


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[1]) if sys.argv[1:] else torch.get_num_threads())
    report.run(comparisons("cpu"), "cpu")
