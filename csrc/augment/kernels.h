// The steps of the augmentation groups. hpkern/ops/augment/reference.py defines what they compute.
// Only the CPU has these kernels. They are weak symbols, which are null in the CUDA extension.
//
// Parameters are contiguous, with a value for each image, and float32 unless said otherwise. No
// tensor is empty.
#pragma once

#include "common/tensor.h"

namespace hpkern::augment {

// A row of the (N, 3) bool tensor `orientations`. Only square images are transposed.
struct Orientation {
  bool flip_rows, flip_columns, transpose;
};

// Copies each image with its flips and its transposition.
[[gnu::weak]] void reorient(const Launch& launch,
                            const Tensor& source,  // (N, C, H, W), of any dtype and strides
                            const Tensor& out,     // the same shape and dtype, with any strides
                            const Tensor& orientations);

// The same, a zoom and an elastic warp, as one bilinear resampling with a reflected border.
[[gnu::weak]] void warp(const Launch& launch,
                        const Tensor& images,   // (N, 3, H, W), as in color/kernels.h
                        const Tensor& colours,  // (N, 3, H, W) float32: the result, in [0, 1]
                        const Tensor& nearest,  // (N, 1, H W) int64 indices of pixels, or none
                        const Tensor& orientations, const Tensor& zoom,
                        const Tensor& knots,  // (N, 2, ⌈H / 8⌉ + 10, ⌈W / 8⌉ + 10) normal noise
                        const Tensor& strength, const Tensor& sigma);

// Brightness, contrast, noise and blur. The noise is a function of the seed and the position.
[[gnu::weak]] void degrade(const Launch& launch,
                           const Tensor& colours,  // (N, 3, H, W) float32, contiguous
                           const Tensor& out,      // dense, of any dtype of images
                           const Tensor& brightness, const Tensor& contrast,  // or both none
                           const Tensor& noise, const Tensor& blur,           // their σ
                           const Tensor& seeds);                              // int64

}  // namespace hpkern::augment
