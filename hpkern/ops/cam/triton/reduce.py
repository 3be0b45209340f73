"""The Triton kernel that sums features over their channels.

A program takes a tile of positions and a group of classes, and loops over the channels.
"""

import triton
import triton.language as tl


@triton.jit
def weighted_sum_kernel(
    features,  # (N, C, P)
    weights,  # (N, K, C, P), with stride 0 where they are shared
    raw,  # (N, K, P)
    classes,
    channels,
    positions,
    feature_strides,
    weight_strides,
    PER_ELEMENT: tl.constexpr,
    CLASSES: tl.constexpr,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
):
    groups, tiles = tl.cdiv(classes, CLASSES), tl.cdiv(positions, POSITIONS)
    program = tl.program_id(0)
    image = (program // groups // tiles).to(tl.int64)
    first_class = (program % groups).to(tl.int64) * CLASSES
    p = (program // groups % tiles).to(tl.int64) * POSITIONS + tl.arange(0, POSITIONS)[None, :]
    c = tl.arange(0, CHANNELS)[:, None]
    features += (
        image * feature_strides[0] + c.to(tl.int64) * feature_strides[1] + p * feature_strides[2]
    )
    weights += image * weight_strides[0] + c.to(tl.int64) * weight_strides[2]
    if PER_ELEMENT:
        weights += p * weight_strides[3]

    real: tl.constexpr = raw.dtype.element_ty
    totals = ()
    for _ in tl.static_range(CLASSES):
        totals = totals + (tl.zeros((CHANNELS, POSITIONS), real),)
    for first in range(0, channels, CHANNELS):
        inside = (c < channels - first) & (p < positions)
        a = tl.load(features + tl.cast(first, tl.int64) * feature_strides[1], inside, 0).to(real)
        updated = ()
        for k in tl.static_range(CLASSES):
            offset = tl.minimum(first_class + k, classes - 1) * weight_strides[1]
            offset += tl.cast(first, tl.int64) * weight_strides[2]
            w = tl.load(weights + offset, inside if PER_ELEMENT else c < channels - first, 0)
            updated = updated + (totals[k] + w.to(real) * a,)
        totals = updated
    for k in tl.static_range(CLASSES):
        target = raw + (image * classes + first_class + k) * positions + p
        total = tl.sum(totals[k], 0, keep_dims=True)
        tl.store(target, total, (first_class + k < classes) & (p < positions))
