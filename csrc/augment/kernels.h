// The steps of the augmentation groups, which hpkern/stain/{geometry,degradation}.py define in
// PyTorch. Only the CPU has these kernels: they are weak symbols, null in the CUDA extension.
//
// Parameters are contiguous, with a value for each image, and float32 unless said otherwise. No
// tensor is empty.
#pragma once

#include "common/tensor.h"

namespace hpkern::augment {

// Copies each image of any dtype and strides, with its flips and transposition.
[[gnu::weak]] void turn(const Launch& launch,
                        const Tensor& source,    // (N, C, H, W)
                        const Tensor& out,       // (N, C, H, W), or (N, C, W, H) if all transpose
                        const Tensor& choices);  // (N, 3) bool: flip rows, flip columns, transpose

// The same turn, a zoom and an elastic warp, as one bilinear resampling with a reflected border.
[[gnu::weak]] void warp(const Launch& launch,
                        const Tensor& images,   // as in color/kernels.h
                        const Tensor& colours,  // (N, 3, h, w) float32, in [0, 1]
                        const Tensor& nearest,  // (N, 1, h w) int64 numbers of pixels, or none
                        const Tensor& choices, const Tensor& zoom,
                        const Tensor& knots,  // (N, 2, ⌈h / 8⌉ + 10, ⌈w / 8⌉ + 10) normal noise
                        const Tensor& strength, const Tensor& sigma);

// Brightness, contrast, the noise of `normal` and blur.
[[gnu::weak]] void degrade(const Launch& launch,
                           const Tensor& colours,  // (N, 3, H, W) float32, contiguous
                           const Tensor& out,      // of any dtype of images, and any strides
                           const Tensor& brightness, const Tensor& contrast,  // or both none
                           const Tensor& noise, const Tensor& blur,           // their σ
                           const Tensor& seeds);                              // int64

// Standard normal noise, which is a function of the image's seed and the position.
[[gnu::weak]] void normal(const Launch& launch,
                          const Tensor& out,  // (N, 3, H, W) float32, contiguous
                          const Tensor& seeds);

}  // namespace hpkern::augment
