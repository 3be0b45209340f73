"""Quasi-Newton minimisation from several starts at once, so that they share each kernel call."""

from collections.abc import Callable

import numpy as np

Objective = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From K points, and which of the starts they belong to, to K values and K gradients."""


def minimize(
    objective: Objective, starts: np.ndarray, first_step: float, last_step: float, max_steps: int
) -> np.ndarray:
    """BFGS in a trust region. A start is done once its step is shorter than `last_step`."""
    points, (count, size) = starts.copy(), starts.shape
    going, radii = np.arange(count), np.full(count, first_step)
    values, gradients = objective(points, going)
    scales = first_step / (np.linalg.norm(gradients, axis=1) + 1e-9)
    inverse_hessians = scales[:, None, None] * np.eye(size)
    for _ in range(max_steps):
        steps = -np.einsum("kij,kj->ki", inverse_hessians[going], gradients[going])
        lengths = np.linalg.norm(steps, axis=1)
        steps *= (radii[going] / np.maximum(lengths, radii[going]))[:, None]
        lengths = np.minimum(lengths, radii[going])
        going, steps, lengths = (each[lengths > last_step] for each in (going, steps, lengths))
        if not len(going):
            break
        tried, slopes = objective(points[going] + steps, going)
        inverse_hessians[going] = _updated(
            inverse_hessians[going], steps, slopes - gradients[going]
        )
        is_better = tried < values[going]
        radii[going] = np.where(
            is_better, np.minimum(2 * radii[going], 2 * first_step), lengths / 2
        )
        moved = going[is_better]
        points[moved] += steps[is_better]
        values[moved], gradients[moved] = tried[is_better], slopes[is_better]
    return points


def _updated(inverses: np.ndarray, steps: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """The BFGS update. Where the objective does not curve upwards, it only lengthens the steps."""
    curvature = (steps * changes).sum(1)[:, None, None]
    is_convex = curvature > 1e-14
    scaled = steps[:, :, None] / np.where(is_convex, curvature, 1)
    shear = np.eye(steps.shape[1]) - scaled * changes[:, None]
    updated = shear @ inverses @ shear.swapaxes(1, 2) + scaled * steps[:, None]
    return np.where(is_convex, updated, 2 * inverses)
