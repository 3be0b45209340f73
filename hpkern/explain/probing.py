"""Measuring which of a layer's positions respond to which part of the input.

The model runs on the input, and then twice for each axis: with noise in place of the first sixth
of that axis, and in place of the last sixth. In a feature map, the positions at one end of the
matching axis respond more to the first, and those at the other end more to the second. Only forward
passes are used, so this works for integer inputs and for a backbone under `no_grad` too.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from hpkern.explain import running
from hpkern.explain.running import LayerCall, ModelCall

BANDS = 6  # The noise fills the first or the last of this many equal bands.

# Only a sample of each output is compared, so that all layers can be measured at once.
_SAMPLED_VALUES = 2**14
_MIN_SAMPLED_CHANNELS = 32
_MAX_SAMPLED_LENGTH = {1: 2**16, 2: 32, 3: 12}  # by the number of position axes

_MAX_COLOR_CHANNELS = 4

View = Callable[[Tensor], Tensor]


@dataclasses.dataclass
class Response:
    """How a layer's output changed, on the assumption that its channels are on one of its axes.

    Attributes:
        shape: The output's shape, with that axis moved to second place.
        changes: For each axis of the input, the mean absolute change at each sampled position:
            first with noise at the start of that axis, then with noise at its end.
    """

    shape: tuple[int, ...]
    sampled_channels: int
    has_all_positions: bool
    changes: dict[int, list[np.ndarray]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def contrasts(self) -> dict[int, np.ndarray]:
        """For each axis of the input, which of its ends each sampled position responds to.

        They run from -1, where only the start matters, to 1, where only the end does. An axis is
        left out if an end changed nothing: the model has cropped it away.
        """
        return {
            axis: _contrast(*pair)
            for axis, pair in self.changes.items()
            if len(pair) == 2 and all(change.any() for change in pair)
        }

    def has_changed(self) -> bool:
        return any(change.any() for pair in self.changes.values() for change in pair)


Responses = dict[int, Response]  # by the assumed channel axis of the output, 1 or -1


def possible_channel_axes(input_shape: tuple[int, ...]) -> range:
    """Where the input's channels may be. A short first axis needs no further evidence."""
    if input_shape[1] <= min(_MAX_COLOR_CHANNELS, *input_shape[2:]):
        return range(1, 2)
    return range(1, len(input_shape))


def probe(
    call: ModelCall, layers: Iterable[nn.Module], reshape: View | None = None
) -> dict[LayerCall, Responses]:
    """Each layer's responses for the first input of the batch, in the order of calling.

    An output whose shape rules out a feature map has no responses.
    """
    layers = list(layers)
    responses: dict[LayerCall, Responses] = {}
    samples: dict[tuple[LayerCall, int], Tensor] = {}

    def may_be_features(x: Tensor) -> bool:
        return x.dim() in (3, call.inputs.dim()) and len(x) == len(call.inputs) and x.numel() > 0

    def record(layer_call: LayerCall, output: Tensor) -> None:
        responses[layer_call] = {}
        features = reshape(output) if reshape else output
        if not may_be_features(features):
            return
        for channel_axis in (1,) if reshape else (1, -1):
            samples[layer_call, channel_axis] = sample = _sample(features, channel_axis).clone()
            shape = tuple(features.movedim(channel_axis, 1).shape)
            response = Response(shape, len(sample), sample.shape[1:] == shape[2:])
            responses[layer_call][channel_axis] = response

    def compare(input_axis: int, layer_call: LayerCall, output: Tensor) -> None:
        features = reshape(output) if reshape else output
        if not may_be_features(features):
            return
        for channel_axis, response in responses.get(layer_call, {}).items():
            before, after = samples[layer_call, channel_axis], _sample(features, channel_axis)
            if after.shape == before.shape:  # a model may branch on its input's values
                change = (
                    (after - before).abs_().nan_to_num_(0, 0).mean(0).cpu().numpy().astype(float)
                )
                response.changes.setdefault(input_axis, []).append(change)

    with torch.no_grad():
        with running.watching(layers, record):
            call.run(call.inputs.clone())
        for input_axis, noisy in _noisy_inputs(call.inputs):
            with running.watching(layers, functools.partial(compare, input_axis)):
                call.run(noisy)
    return responses


def _contrast(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    # Strides and the image's content make one end count for more than the other, everywhere.
    start, end = start / start.mean(), end / end.mean()
    # The constant keeps positions that hardly respond to either end near 0.
    return (end - start) / (end + start + 0.1)


def _noisy_inputs(inputs: Tensor) -> Iterator[tuple[int, Tensor]]:
    noise = noise_like(inputs[0])
    first_axis = 2 if len(possible_channel_axes(inputs.shape)) == 1 else 1
    for axis, length in enumerate(inputs.shape[first_axis:], start=first_axis):
        if length == 1:
            continue
        width = math.ceil(length / BANDS)
        for start in (0, length - width):
            noisy = inputs.clone()
            noisy[0].narrow(axis - 1, start, width).copy_(noise.narrow(axis - 1, start, width))
            yield axis, noisy


def value_range(image: Tensor) -> tuple[float, float]:
    """Two different values that the model can take: the image's own lowest and highest."""
    low, high = image.min().item(), image.max().item()
    if low != high:
        return low, high
    return (0, 1) if low == 0 else (min(0, low), max(0, low))


def noise_like(image: Tensor) -> Tensor:
    """Uniform over the image's own range. Always the same draw."""
    low, high = value_range(image)
    noise = torch.rand(image.shape, generator=torch.Generator().manual_seed(0)) * (high - low) + low
    return (noise if image.is_floating_point() else noise.round()).to(image)


def _sample(features: Tensor, channel_axis: int) -> Tensor:
    """Evenly spaced channels and positions of the first image, as (C, *positions)."""
    first = features.as_subclass(Tensor)[:1].movedim(channel_axis, 1)[0]
    return first[_sampling_slices(first.shape)].float()


@functools.lru_cache(maxsize=256)
def _sampling_slices(shape: tuple[int, ...]) -> tuple[slice, ...]:
    lengths = [min(length, _MAX_SAMPLED_LENGTH[len(shape) - 1]) for length in shape[1:]]
    channels = max(_SAMPLED_VALUES // math.prod(lengths), _MIN_SAMPLED_CHANNELS)
    steps = [math.ceil(old / new) for old, new in zip(shape, (channels, *lengths), strict=True)]
    return tuple(
        slice((length - 1) % step // 2, None, step)
        for length, step in zip(shape, steps, strict=True)
    )
