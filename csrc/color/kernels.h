// Per-pixel colour maps; hpkern/ops/color/reference.py defines them.
//
// `images` is (N, 3, H, W) with any strides: uint8, float32, float16 or bfloat16. `out` is dense,
// planar or interleaved, and has the images' dtype unless that is uint8. Parameters are contiguous
// float32. No tensor is empty.
//
// The maps return false if they saw a float that is no colour in [0, 1], not even roughly. Only
// the CPU looks: a GPU would have to stall to tell.
#pragma once

#include <variant>

#include "color/math.h"

namespace hpkern::color {

// Which map each image gets.
using AnyBatch = std::variant<LogAffineBatch, BoundedBatch, HsvBatch>;

bool map_images(const Launch& launch, const Tensor& images, const Tensor& out,
                const AnyBatch& batch, const Scaling& scaling);

// For float images and a batch without a `matrix`. `tile` is a multiple of 1024 pixels.
void log_affine_backward(const Launch& launch, const Tensor& images,
                         const Tensor& grad_out,     // like images, with any strides
                         const Tensor& grad_images,  // like `out`, or none
                         const Tensor& partials,     // (N, tiles, 6): alpha's, then beta's gradient
                         const LogAffineBatch& batch, const Scaling& scaling, int tile);

// Only the CPU has these: they are weak symbols, null in the CUDA extension. `amounts` are floats,
// laid out like `images` where they are read and like `out` where they are written.
[[gnu::weak]] bool separate(const Launch& launch, const Tensor& images, const Tensor& amounts,
                            const StainSpace& space);
[[gnu::weak]] void combine(const Launch& launch, const Tensor& amounts, const Tensor& out,
                           const StainSpace& space);

// The next two fade their change out as a pixel's green rises between these.
struct Fade {
  float from, to;
};

// Affine mixes with a curve between each two: a power, which goes on straight below its knee.
[[gnu::weak]] bool chain(const Launch& launch, const Tensor& images, const Tensor& out,
                         const Tensor& mixes,   // (N, K + 1, 4, 3): a matrix, then a bias
                         const Tensor& curves,  // (K, 3): exponent, positive knee, slope
                         const Fade& fade);

// The colours (tanh(logits) + 1) / 2, from floats with the images' shape and any strides.
[[gnu::weak]] bool paint(const Launch& launch, const Tensor& images, const Tensor& out,
                         const Tensor& logits, const Fade& fade);

}  // namespace hpkern::color
