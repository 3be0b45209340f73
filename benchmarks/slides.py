"""Normalising a whole slide, beside decoding and encoding it alone and a loop over torchstain.

    python -m benchmarks.slides time SMALL.svs
    python -m benchmarks.slides memory SMALL.svs

Each stores its own rows of the table. SMALL.svs is OpenSlide's CMU-1-Small-Region.svs, from which
the large slides are made in the temporary folder. That needs 2 GB.
"""

import itertools
import json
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
                image = torch.from_numpy(tile).movedim(-1, 0)
                tile[:] = normalizer.normalize(image, stains=False)[0]
        return pixels

    by_openslide(path, out, normalize)


PEERS = {"tifffile": by_tifffile, "openslide": by_openslide, "torchstain": by_torchstain}
TIMED = {
    "tifffile": "decoding and encoding only, tifffile",
    "macenko": "`stain normalize`, Macenko",
    "vahadane": "`stain normalize`, Vahadane",
    "openslide": "decoding and encoding only, OpenSlide",
    "torchstain": "the same with torchstain's Macenko on each tissue tile",
}
TIMED_SIDE, MEMORY_SIDES = 40_000, (15_811, 50_000)
METHOD = """\
A real Aperio slide's JPEG tiles, repeated. Every contender uses all cores and writes JPEG at the \
same quality with the same levels. Each ran once, as a whole process with its imports and its fit, \
and `stain normalize`'s ratio has varied from 1.2 to 1.4. The last two rows measure only peak \
resident memory, on slides whose areas differ tenfold."""


def run(name, slide):
    """The seconds and the peak MiB of a process."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["hpkern", "stain", "normalize", slide, "--out", folder, "--method", name]
        if name in PEERS:
            command = ["benchmarks.slides", name, slide, Path(folder, "out")]
        begin = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", *command], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, f"{name} failed"
        return time.perf_counter() - begin, usage.ru_maxrss // 1024


def rows_for(small, side, names):
    with tempfile.TemporaryDirectory() as folder:
        make(small, slide := Path(folder, "slide.svs"), side)
        results = {name: run(name, slide) for name in names}
    for name, (seconds, memory) in results.items():
        row = {"job": TIMED[name], "side in pixels": f"{side:,}", "MiB": memory}
        if len(results) > 1:
            row |= {"seconds": seconds, "÷ first row": seconds / results["tifffile"][0]}
        yield row


def store(rows):
    from benchmarks import stored  # It imports PyTorch, which a peer must not pay for.

    path, sides = stored.RESULTS / "slides.json", {row["side in pixels"] for row in rows}
    earlier = json.loads(path.read_text())["rows"] if path.exists() else []
    rows = [*(row for row in earlier if row["side in pixels"] not in sides), *rows]
    rows.sort(key=lambda row: "seconds" not in row)
    stored.store("slides", "python -m benchmarks.slides time|memory SMALL.svs", METHOD, rows)


if __name__ == "__main__":
    action, path, *others = sys.argv[1:]
    if action == "time":
        store([*rows_for(path, TIMED_SIDE, TIMED)])
    elif action == "memory":
        store([row for side in MEMORY_SIDES for row in rows_for(path, side, ["macenko"])])
    else:
        PEERS[action](path, Path(others[0]))
