"""Normalising a whole slide, block by block."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hpkern.data.slides.formats.reader import Box, overlap, view
from hpkern.data.slides.pyramids import Compression, PyramidWriter
from hpkern.data.slides.slide import Slide
from hpkern.data.slides.threads import in_threads
from hpkern.stain import table
from hpkern.stain.matching import MatchingNormalizer
from hpkern.stain.normalizer import Normalizer
from hpkern.stain.separation import SeparatingNormalizer

_PREVIEW_SIDE = 1024
_MIN_PIXELS_FOR_TABLE = 2 * table.COLOURS  # Filling it costs as much as mapping each colour once.


def normalize_slide(
    slide: Slide,
    normalizer: Normalizer | None,
    path: str | Path,
    compression: Compression | None = None,
    device: str | torch.device = "cpu",
    on_progress: Callable[[float], object] = lambda share: None,
) -> tuple[Image.Image, Image.Image]:
    """Write a slide in the normaliser's colours, as a tiled, pyramidal OME-TIFF without seams.

    Args:
        normalizer: Fitted on a template, and by `fit_source` on this slide. None only converts.
        path: The file, which must be new, and is removed if writing fails.
        compression: By default "deflate" for a slide that was stored without loss, else "jpeg".
        device: Where a `Network` runs. The other methods are done sooner than a GPU is reached.
        on_progress: Is called with the share of the slide that is done.

    Returns:
        Small pictures of the slide before and after.
    """
    if normalizer and not normalizer.is_fitted:
        raise RuntimeError("the normaliser is not fitted; call fit(template)")
    if isinstance(normalizer, MatchingNormalizer) and normalizer.source is None:
        raise RuntimeError("the slide is not measured; call fit_source(sample_tissue(slide))")
    if compression not in (None, "jpeg", "deflate"):
        raise ValueError(f"compression must be 'jpeg' or 'deflate', got {compression!r}")
    compression = compression or ("deflate" if slide.reader.is_lossless else "jpeg")
    path = Path(path)
    path.touch(exist_ok=False)
    try:
        size, tile = (slide.width, slide.height), slide.tile_side
        with PyramidWriter(path, size, tile, slide.pixel_size, compression) as writer:
            return _write_blocks(slide, normalizer, torch.device(device), writer, on_progress)
    except BaseException:
        path.unlink()
        raise


def _write_blocks(
    slide: Slide,
    normalizer: Normalizer | None,
    device: torch.device,
    writer: PyramidWriter,
    on_progress: Callable[[float], object],
) -> tuple[Image.Image, Image.Image]:
    reach = normalizer.reach if normalizer else 0
    recolour = _recolouring(slide, normalizer, device if reach else torch.device("cpu"))
    whole, step = (
        Box(0, 0, slide.width, slide.height),
        math.ceil(max(slide.width, slide.height) / _PREVIEW_SIDE),
    )
    previews = np.empty(
        (2, math.ceil(slide.height / step), math.ceil(slide.width / step), 3), np.uint8
    )

    def work(box: Box) -> None:
        x, y, width, height = box
        seen = overlap(Box(x - reach, y - reach, width + 2 * reach, height + 2 * reach), whole)
        stored = slide.read_stored(0, seen)
        result = recolour(stored)
        if normalizer:
            result = _sparing_marker(slide, normalizer, stored, result)
        pair = [view(each, seen, box) for each in (stored, result)]
        writer.add(x, y, pair[1])
        for preview, pixels in zip(previews, pair, strict=True):
            few = pixels[-y % step :: step, -x % step :: step]
            preview[math.ceil(y / step) :, math.ceil(x / step) :][: len(few), : few.shape[1]] = few

    # A network's result depends on where a block starts, unless that is a multiple of its stride.
    blocks = slide.blocks(0, math.lcm(slide.tile_side, reach or 1))
    for done, _ in enumerate(in_threads(work, blocks, blocks[0].width * blocks[0].height), 1):
        on_progress(done / len(blocks))
    return Image.fromarray(slide.to_srgb(previews[0])), Image.fromarray(previews[1])


def _recolouring(
    slide: Slide, normalizer: Normalizer | None, device: torch.device
) -> Callable[[np.ndarray], np.ndarray]:
    """From stored pixels to those that are written."""
    if normalizer is None:
        return slide.to_srgb

    @torch.no_grad()
    def compute(stored: np.ndarray) -> np.ndarray:
        return _as_array(normalizer.normalize_part(_as_batch(slide.to_srgb(stored)).to(device)))

    is_one_pass = isinstance(normalizer, SeparatingNormalizer) and normalizer.source_glass is None
    if is_one_pass and not slide.reader.profile:  # Its kernel is quicker than a look-up.
        return compute
    if normalizer.reach or slide.width * slide.height < _MIN_PIXELS_FOR_TABLE:
        return compute
    # One look-up then does the work of the ICC profile and of the normaliser.
    colours = table.make_table(lambda x: _as_batch(compute(_as_array(x))), device)
    return lambda stored: _as_array(table.look_up(_as_batch(stored), colours))


def _sparing_marker(
    slide: Slide, normalizer: Normalizer, stored: np.ndarray, result: np.ndarray
) -> np.ndarray:
    def marker_in(pixels: np.ndarray) -> Tensor | None:
        return normalizer.find_marker(_as_batch(pixels)[0])

    # Applying an ICC profile to every pixel is slow, and most blocks have no ink.
    if slide.reader.profile and marker_in(slide.to_srgb(stored[::4, ::4])) is None:
        return result
    if (marker := marker_in(original := slide.to_srgb(stored))) is None:
        return result
    return np.where(_as_array(marker[None]), original, result)


def _as_batch(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).movedim(-1, 0)[None]


def _as_array(batch: Tensor) -> np.ndarray:
    return batch[0].movedim(0, -1).cpu().numpy()
