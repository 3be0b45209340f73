"""A picture of a registration, for checking it by eye."""

import itertools

import numpy as np
import PIL.Image
import PIL.ImageDraw

from hpkern.ops.spatial.functional import warp
from hpkern.registration.fields import with_vectors
from hpkern.registration.images import Image, homogeneous
from hpkern.registration.intensities import prepare
from hpkern.registration.pipeline import Registration
from hpkern.registration.transform import Transform

_SIDE, _TITLE_HEIGHT, _SQUARE = 256, 20, 32  # pixels
_VIEWS = ((0, 1), (0, 2), (1, 2))  # the axes that run to the right and upwards


def overlay(result: Registration) -> PIL.Image.Image:
    """Three slices through the fixed image as rows, and the pair after each stage as columns.

    The fixed image is magenta and the moving one green, so where they agree the picture is grey.
    For images of two contrasts, the last column has the result as a chequerboard.
    """
    moving, fixed = (prepare(each, None) for each in (result.moving, result.fixed))
    shown = fixed.around_foreground().image
    titles = ["fixed", *(stage.name for stage in result.stages), "chequerboard"]
    rows = []
    for view in _VIEWS:
        plane = _plane(shown, view)
        target = _slice(fixed.image, Transform(np.eye(4)), plane)
        seen = [_slice(moving.image, stage.transform, plane) for stage in result.stages]
        squares = (np.indices(target.shape) // _SQUARE).sum(0) % 2 == 0
        chequered = np.where(squares, target, seen[-1])
        panels = [[target] * 3, *([target, each, target] for each in seen), [chequered] * 3]
        rows.append(np.hstack([np.dstack(panel) for panel in panels]))
    pixels = np.pad(np.vstack(rows), [(_TITLE_HEIGHT, 0), (0, 0), (0, 0)])
    picture = PIL.Image.fromarray((255 * pixels).round().astype(np.uint8))
    for column, title in enumerate(titles):
        place = (column + 0.5) * _SIDE, _TITLE_HEIGHT / 2
        PIL.ImageDraw.Draw(picture).text(place, title, "white", anchor="mm", font_size=14)
    return picture


def _plane(image: Image, view: tuple[int, int]) -> np.ndarray:
    """The affine of a (1, side, side) grid through the centre, along two of the image's axes."""
    directions = image.affine[:3, :3] / image.spacing
    # Each axis of the world takes the image's axis that runs most nearly along it.
    order = max(itertools.permutations(range(3)), key=lambda each: abs(directions[:, each]).trace())
    axes = directions[:, order] * np.copysign(1, directions[:, order].diagonal())
    right, up = axes[:, view[0]], axes[:, view[1]]
    linear = np.stack([np.cross(right, up), -up, right], 1) * image.extent.max() / _SIDE
    return homogeneous(linear, image.centre - linear @ [0, _SIDE / 2, _SIDE / 2])


def _slice(image: Image, transform: Transform, plane: np.ndarray) -> np.ndarray:
    size = (1, _SIDE, _SIDE)
    vectors = transform.displacements(size, plane).to(image.values.device)
    field = with_vectors(Image(vectors), np.linalg.inv(plane)).batch
    return warp(image.batch, field, 0, affine=image.indices_of(plane))[0, 0, 0].numpy(force=True)
