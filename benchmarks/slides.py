"""Normalising a whole slide, beside decoding and encoding it alone and a loop over torchstain.

    python -m benchmarks.slides make SMALL.svs LARGE.svs SIDE    tile a real slide into a large one
    python -m benchmarks.slides time LARGE.svs [CONTENDER ...]   each contender in its own process

Times are those of whole processes, with their imports and the fit.
"""

import itertools
import math
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

TILE, BLOCK = 240, 960
CORES = len(os.sched_getaffinity(0))


def make(small, large, side):
    """An Aperio pyramid. Its finest level repeats the small slide's own JPEG tiles."""
    with tifffile.TiffFile(small) as tiff, tifffile.TiffWriter(large, bigtiff=True) as writer:
        page = tiff.pages.first
        assert page.tile == (TILE, TILE)
        stored = [
            data
            for data, _ in tiff.filehandle.read_segments(
                page.dataoffsets, page.databytecounts, sort=False
            )
        ]
        rows, columns = page.imagelength // TILE, page.imagewidth // TILE
        count, across = math.ceil(side / TILE), page.chunked[1]
        places = itertools.product(range(count), repeat=2)
        options = {
            "tile": page.tile,
            "compression": "jpeg",
            "description": page.description,
            "metadata": None,
        }
        writer.write(
            (stored[row % rows * across + column % columns] for row, column in places),
            shape=(side, side, 3), dtype=np.uint8, photometric="rgb", jpegtables=page.jpegtables,
            compressionargs={"outcolorspace": "rgb"}, **options,
        )  # fmt: skip
        period = Image.fromarray(page.asarray()[: rows * TILE, : columns * TILE])
        writer.write(np.asarray(period.reduce(8)), description=page.description, metadata=None)
        for factor in 16, 48:
            level = np.tile(period.reduce(factor), (count // rows + 1, count // columns + 1, 1))
            writer.write(level[: side // factor, : side // factor], **options)


def pass_through(read, size, out, change=lambda pixels: pixels):
    """Decode and encode on all cores, with the same tiles, levels and quality as hpkern's."""
    width, height = size

    def encode(corner):
        pixels = change(read(*corner))
        image, encoded = Image.fromarray(pixels), []
        for level in pixels, np.asarray(image.reduce(2)):
            for y, x in itertools.product(range(0, len(level), BLOCK // 2), repeat=2):
                tile = np.ascontiguousarray(level[y : y + BLOCK // 2, x : x + BLOCK // 2])
                encoded.append(imagecodecs.jpeg8_encode(tile, 90, subsampling="444"))
        # The coarser levels together have a third as many pixels as the last one.
        rest = np.asarray(Image.fromarray(level).reduce(2))
        return [*encoded, imagecodecs.jpeg8_encode(rest, 90, subsampling="444")]

    with ThreadPoolExecutor(CORES) as threads, out.open("wb") as file:
        for y in range(0, height, BLOCK):
            for encoded in threads.map(encode, [(x, y) for x in range(0, width, BLOCK)]):
                file.writelines(encoded)


def by_tifffile(path, out):
    with tifffile.TiffFile(path) as tiff:
        page, descriptor = tiff.pages.first, tiff.filehandle.fileno()
        decode, (rows, columns, _) = page.decode, page.chunked

        def read(x, y):
            pixels = np.full((BLOCK, BLOCK, 3), 255, np.uint8)
            for top, left in itertools.product(range(0, BLOCK, TILE), repeat=2):
                row, column = (y + top) // TILE, (x + left) // TILE
                if row < rows and column < columns:
                    index = row * columns + column
                    data = os.pread(descriptor, page.databytecounts[index], page.dataoffsets[index])
                    tile = decode(data, index, jpegtables=page.jpegtables)[0][0]
                    pixels[top : top + TILE, left : left + TILE] = tile
            return pixels

        pass_through(read, (page.imagewidth, page.imagelength), out)


def by_openslide(path, out, change=lambda pixels: pixels):
    import openslide

    slide = openslide.OpenSlide(path)

    def read(x, y):
        return np.array(slide.read_region((x, y), 0, (BLOCK, BLOCK)).convert("RGB"))

    pass_through(read, slide.dimensions, out, change)


def by_torchstain(path, out):
    """It measures each tile on its own, and cannot take glass, so the loop passes over that."""
    import torch
    from torchstain.base.normalizers import MacenkoNormalizer

    torch.set_num_threads(1)
    normalizer = MacenkoNormalizer(backend="torch")

    def normalize(pixels):
        for y, x in itertools.product(range(0, BLOCK, BLOCK // 2), repeat=2):
            tile = pixels[y : y + BLOCK // 2, x : x + BLOCK // 2]
            green = tile[::8, ::8, 1]
            if ((green > 0) & (green < 200)).mean() > 0.05:
                tile[:] = normalizer.normalize(torch.from_numpy(tile).movedim(-1, 0), stains=False)[
                    0
                ]
        return pixels

    by_openslide(path, out, normalize)


PEERS = {"tifffile": by_tifffile, "openslide": by_openslide, "torchstain": by_torchstain}
METHODS = ("macenko", "vahadane", "reinhard", "lut")


def time_contenders(path, names):
    """`tifffile` and `openslide` only decode and encode."""
    for name in names or [*PEERS, *METHODS]:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            command = ["benchmarks.slides", name, path, Path(folder, "out")]
            if name in METHODS:
                template = [] if name in METHODS[:2] else ["--template", path]
                command = [
                    "hpkern",
                    "stain",
                    "normalize",
                    path,
                    "--out",
                    folder,
                    "--method",
                    name,
                    *template,
                ]
            begin = time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, "-m", *command],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0, f"{name} failed"
            seconds, cpu = time.perf_counter() - begin, usage.ru_utime + usage.ru_stime
            print(
                f"{name:12}{seconds:7.1f} s{cpu:7.1f} CPU s{usage.ru_maxrss / 1024:7.0f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    action, path, *others = sys.argv[1:]
    if action == "make":
        make(path, others[0], int(others[1]))
    elif action == "time":
        time_contenders(Path(path), others)
    else:
        PEERS[action](path, Path(others[0]))
