"""Whether a training's curves show that it ran its course."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

Problem = Literal["blew up", "near chance", "not converged"]

# These are rules of thumb, checked against the curves of the trainings in docs/results.md.
_NEAR_CHANCE = 0.9  # of the loss of guessing
_LATE_SHARE_OF_FALL = 0.05
_LATE_SHARE_OF_VALUE = 0.02
_MIN_POINTS = 3


def diagnose(
    losses: Sequence[float | None],
    errors: Sequence[float | None] = (),
    chance_loss: float | None = None,
    stopped_early: bool = False,
) -> Problem | None:
    """What is wrong with a finished training, if anything.

    Args:
        losses: The training loss at even intervals. None stands for "not finite".
        errors: The validation error at even intervals.
        chance_loss: The loss of a network that ignores its input, if it is known.
        stopped_early: Whether the training ended because validation had stopped improving.
    """
    curve, validation = (np.array(each, dtype=float) for each in (losses, errors))
    if not len(curve) or not math.isfinite(curve[-1]):
        return "blew up"
    # With fp16, a step that overflows is skipped and does no harm.
    curve, validation = (each[np.isfinite(each)] for each in (curve, validation))
    if len(curve) < _MIN_POINTS:
        return "not converged"
    tenths = [part.mean() for part in np.array_split(curve, min(10, len(curve)))]
    lowest, last = min(tenths), tenths[-1]
    noise = np.median(np.abs(np.diff(curve)))
    if last - lowest > max((curve[0] - lowest) / 2, 3 * noise):
        return "blew up"
    if chance_loss is not None and last > _NEAR_CHANCE * chance_loss:
        return "near chance"
    if stopped_early:
        return None

    if len(validation) >= _MIN_POINTS:
        late = len(validation) // 4 + 1  # from three quarters of the way on
        first, before, end = validation[0], validation[:-late].min(), validation.min()
    else:
        *_, third, fourth = np.array_split(curve, min(4, len(curve)))
        first, before, end = curve[0], third.mean(), fourth.mean()
    fall = (first if chance_loss is None else chance_loss) - end
    negligible = max(_LATE_SHARE_OF_FALL * fall, _LATE_SHARE_OF_VALUE * abs(end))
    return "not converged" if before - end > negligible else None


def guessing_loss(labels: Sequence[int]) -> float:
    """The cross-entropy of always answering with the classes' shares."""
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    return float(-shares @ np.log(shares))
