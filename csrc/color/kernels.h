// Per-pixel colour maps. hpkern/ops/color/reference.py defines what they compute.
//
// `images` is (N, 3, H, W) with any strides: uint8, float32, float16 or bfloat16. Floats are
// clamped to [0, 1] as they are read. `out` is dense, planar or interleaved, and has the images'
// dtype unless that is uint8. Parameters are contiguous float32. No tensor is empty.
//
// `in_range` is one int32, or none for uint8 images. A kernel sets it to 0 if it reads NaN or a
// float outside
// [-0.5, 1.5], and otherwise leaves it alone.
#pragma once

#include <variant>

#include "color/math.h"

namespace hpkern::color {

// Which map each image gets.
using AnyBatch = std::variant<LogAffineBatch, BoundedBatch, HsvBatch>;

void map_images(const Launch& launch, const Tensor& images, const Tensor& out,
                const Tensor& in_range, const AnyBatch& batch, const Scaling& scaling);

// For float images and a batch without a `matrix`. `tile` is a multiple of 1024 pixels.
void log_affine_backward(const Launch& launch, const Tensor& images,
                         const Tensor& grad_out,     // like images, with any strides
                         const Tensor& grad_images,  // like `out`, or none
                         const Tensor& partials,     // (N, tiles, 6): alpha's, then beta's gradient
                         const LogAffineBatch& batch, const Scaling& scaling, int tile);

// Only the CPU has the kernels below. They are weak symbols, which are null in the CUDA extension.

// In cpu_spaces.cpp. Amounts and L*a*b* are floats with the images' shape.
[[gnu::weak]] void separate_stains(const Launch& launch, const Tensor& images, const Tensor& out,
                                   const Tensor& in_range, const StainSpace& space);
[[gnu::weak]] void combine_stains(const Launch& launch, const Tensor& amounts, const Tensor& out,
                                  const StainSpace& space);
[[gnu::weak]] void rgb_to_lab(const Launch& launch, const Tensor& images, const Tensor& out);
[[gnu::weak]] void lab_affine(const Launch& launch, const Tensor& images, const Tensor& out,
                              const Tensor& gain,     // (N, 3)
                              const Tensor& shift,    // (N, 3)
                              const Tensor& gamuts);  // (N, 5, 4)

// In cpu_gamut.cpp.
[[gnu::weak]] void gamut_weights(const Launch& launch, const Tensor& images,
                                 const Tensor& out,      // (N, 1, H, W) float32, contiguous
                                 const Tensor& gamuts);  // (N, 5, 4)
[[gnu::weak]] void gamut_counts(const Launch& launch, const Tensor& images,
                                const Tensor& out,      // (N, G) int64, contiguous, holding zeros
                                const Tensor& gamuts);  // (G, 5, 4), the same for all images
[[gnu::weak]] void gamut_blend(const Launch& launch, const Tensor& images, const Tensor& out,
                               const Tensor& colours,  // floats like images, with any strides
                               const Tensor& gamuts);  // (N, 5, 4)

// In cpu_bytes.cpp. The images are uint8, with any strides.
[[gnu::weak]] void look_up(const Launch& launch, const Tensor& images, const Tensor& out,
                           const Tensor& table);  // (256, 256, 256) int32, contiguous
[[gnu::weak]] void replace_colours(const Launch& launch,
                                   const Tensor& images,    // (N, 4, H, W)
                                   const Tensor& out,       // (N, 4, H, W)
                                   const Tensor& colours);  // (N, 3, H, W)

}  // namespace hpkern::color
