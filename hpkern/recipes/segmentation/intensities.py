"""What training learns about each channel's values: whether they are CT, and their window."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from hpkern._hounsfield import is_hounsfield, sample_of
from hpkern.data.volumes import Volume, normalize
from hpkern.recipes.segmentation.segmenter import Channel

_AIR = -1000
_LABELLED_SAMPLES = 2000  # from each case
_ENDS = (0.005, 0.995)
_MARGIN = 0.2  # of the images' whole range, so about 350 HU
_CT_SHARE = 0.8
# noNorm and the like are nnU-Net's words for how a channel is scaled.
_KEEPS_UNITS = re.compile(r"(?<![a-z])(cb)?cta?(?![a-z])|nonorm")
_SCALED_ALONE = re.compile(r"(?<![a-z])(mri?|non?.?ct|zscore|rescale|rgb)(?![a-z])")


@dataclass(frozen=True)
class Histogram:
    """A summary of one channel of one image."""

    is_ct: bool
    darkest: float
    tissue: float
    """The median of the values above the mean, which leaves out air and empty margins."""
    brightest: float
    deciles: tuple[float, ...]
    """Of those same values, once the image is scaled from 0 to 1."""

    @classmethod
    def of(cls, channel: torch.Tensor) -> "Histogram":
        sample = sample_of(channel)
        if is_ct := is_hounsfield(sample):
            sample = sample.clip(min=_AIR)
        darkest, brightest = np.quantile(sample, _ENDS).tolist()
        scaled = normalize(Volume(torch.from_numpy(sample)[None, None], np.eye(4))).values.numpy()
        bright = scaled.ravel() >= min(scaled.mean(), scaled.max())
        deciles = np.quantile(scaled.ravel()[bright], np.arange(1, 10) / 10).tolist()
        return cls(is_ct, darkest, float(np.median(sample[bright])), brightest, tuple(deciles))


@dataclass(frozen=True)
class CaseValues:
    histograms: list[Histogram]
    labelled: np.ndarray
    """(C, n): the values of some of the labelled voxels."""
    labelled_share: float

    @classmethod
    def of(cls, image: Volume, labels: Volume, ignore_label: int | None) -> "CaseValues":
        ids = labels.values.numpy().ravel()
        places = np.flatnonzero((ids > 0) & (ids != (ignore_label or 0)))
        labelled_share = len(places) / max(1, len(places) + int(np.count_nonzero(ids == 0)))
        if len(places) > _LABELLED_SAMPLES:
            places = np.random.default_rng(0).choice(places, _LABELLED_SAMPLES)
        labelled = image.channels.flatten(1).numpy()[:, places]
        return cls([Histogram.of(channel) for channel in image.channels], labelled, labelled_share)


def fit_channels(
    cases: Sequence[CaseValues], names: Sequence[str], modalities: Sequence[str]
) -> tuple[Channel, ...]:
    """From the training cases, the data set's `names` if it has them, and the user's choices."""
    count = len(cases[0].histograms)
    if len(modalities) not in (1, count):
        raise ValueError(
            f"--modality takes one value, or one for each of the {count} channels; "
            f"got {','.join(modalities)}"
        )
    if len(names) != count:
        names = ["image"] if count == 1 else [f"channel {index}" for index in range(count)]
    channels = []
    for index, name in enumerate(names):
        histograms = [case.histograms[index] for case in cases]
        modality = modalities[index if len(modalities) > 1 else 0]
        if modality == "ct" or (modality == "auto" and _is_ct(name, histograms)):
            labelled = np.concatenate([case.labelled[index] for case in cases])
            channels.append(Channel(name, _window(labelled, histograms)))
        else:
            channels.append(Channel(name))
    return tuple(channels)


def describe(channels: Sequence[Channel]) -> str:
    phrases = []
    for channel in channels:
        if channel.window:
            low, high = channel.window
            phrases.append(f"{channel.name!r} keeps its units, from {low:.4g} to {high:.4g}")
        else:
            phrases.append(f"{channel.name!r} is scaled anew for each scan")
    return f"Channels: {'; '.join(phrases)}."


def _is_ct(name: str, histograms: Sequence[Histogram]) -> bool:
    """By what the data set calls the channel, or else by its values."""
    if _SCALED_ALONE.search(name.casefold()):
        return False
    share = np.mean([each.is_ct for each in histograms])
    return bool(_KEEPS_UNITS.search(name.casefold()) or share >= _CT_SHARE)


def _window(labelled: np.ndarray, histograms: Sequence[Histogram]) -> tuple[float, float]:
    """The range of the labelled voxels, as in nnU-Net, and a margin for what surrounds them.

    Without the margin, bone would look like an enhancing organ. The window starts at air or above,
    so air and a scanner's padding become one value.
    """
    darkest, brightest = np.median([(each.darkest, each.brightest) for each in histograms], axis=0)
    low, high = np.quantile(labelled, _ENDS) if len(labelled) else (darkest, brightest)
    margin = _MARGIN * (max(high, brightest) - max(darkest, _AIR)) or 1
    return float(max(low - margin, _AIR)), float(max(high, _AIR) + margin)
