"""Whether a training's curves show that it ran its course."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

Problem = Literal["blew up", "near chance", "not converged"]

# These are rules of thumb, checked against the curves of trainings in docs/results.md.
_NEAR_CHANCE = 0.9  # of the loss of guessing
_EXPLOSION = 3  # the rise, in multiples of the loss of an untrained network
_LATE_SHARE_OF_FALL = 0.05
_LATE_SHARE_OF_VALUE = 0.02
_MIN_POINTS = 3


def diagnose(
    losses: Sequence[float | None],
    errors: Sequence[float | None] = (),
    chance_loss: float | None = None,
    chance_error: float | None = None,
    stopped_early: bool = False,
) -> Problem | None:
    """What is wrong with a finished training, if anything.

    Args:
        losses: The training loss at even intervals. None stands for "not finite".
        errors: The validation error at even intervals.
        chance_loss: The loss of a network that ignores its input, if it is known.
        chance_error: That network's validation error, if it is not `chance_loss`.
        stopped_early: Whether the training ended because validation had stopped improving.
    """
    curve, validation = (np.array(each, dtype=float) for each in (losses, errors))
    if not len(curve) or not math.isfinite(curve[-1]):
        return "blew up"
    # With fp16, a step that overflows is skipped and does no harm.
    curve, validation = (each[np.isfinite(each)] for each in (curve, validation))
    if len(curve) < _MIN_POINTS:
        return "not converged"
    if _blew_up(curve, chance_loss):
        return "blew up"
    chance_error = chance_loss if chance_error is None else chance_error
    if _learnt_nothing(curve, chance_loss) or (
        len(validation) and _is_near(validation.min(), chance_error)
    ):
        return "near chance"
    if not stopped_early and _still_improves(curve, validation, chance_loss):
        return "not converged"
    return None


def _blew_up(curve: np.ndarray, chance_loss: float | None) -> bool:
    tenths = _tenths(curve)
    lowest, last = min(tenths), tenths[-1]
    start = curve[0] if chance_loss is None else chance_loss
    if last - start > _EXPLOSION * abs(start):
        return True
    # A loss that never left chance has no fall to lose, however it wanders.
    has_fallen = not _is_near(lowest, chance_loss)
    return has_fallen and last - lowest > max((curve[0] - lowest) / 2, 3 * _noise(curve))


def _learnt_nothing(curve: np.ndarray, chance_loss: float | None) -> bool:
    """Where the loss of guessing is unknown, that of the untrained network stands in for it."""
    first, *_, last = _tenths(curve)
    if chance_loss is not None:
        return _is_near(last, chance_loss)
    return first - last <= _noise(curve) and curve[0] - last <= 3 * _noise(curve)


def _still_improves(curve: np.ndarray, validation: np.ndarray, chance_loss: float | None) -> bool:
    if len(validation) >= _MIN_POINTS:
        late = len(validation) // 4 + 1  # from three quarters of the way on
        first, before, end = validation[0], validation[:-late].min(), validation.min()
    else:
        *_, third, fourth = np.array_split(curve, min(4, len(curve)))
        first, before, end = curve[0], third.mean(), fourth.mean()
    fall = (first if chance_loss is None else chance_loss) - end
    return before - end > max(_LATE_SHARE_OF_FALL * fall, _LATE_SHARE_OF_VALUE * abs(end))


def _is_near(value: float, chance: float | None) -> bool:
    return chance is not None and value > _NEAR_CHANCE * chance


def _tenths(curve: np.ndarray) -> list[float]:
    return [part.mean() for part in np.array_split(curve, min(10, len(curve)))]


def _noise(curve: np.ndarray) -> float:
    return float(np.median(np.abs(np.diff(curve))))


def guessing_loss(labels: Sequence[int]) -> float:
    """The cross-entropy of always answering with the classes' shares."""
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    return float(-shares @ np.log(shares))
