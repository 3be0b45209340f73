// The primitives of the Dice + cross-entropy loss. The CUDA extension has none of them: there they
// are weak symbols, and null.
//
//   logits, grad_logits   (N, C, ...)  of one float type, laid out as common/volume.h says
//   labels                (N, ...)     uint8, int16, int32, int64, float32 or float64; contiguous
//   sums, grad_sums       (N, 4, C)    float64, contiguous
//
// With p the softmax of a voxel's logits and y its label, the four sums of a class c are those of
// `Sum`, over the voxels whose label is not `ignore_index`. A label that is neither that nor a
// class makes its sample's counts NaN.
#pragma once

#include <optional>

#include "common/tensor.h"

namespace hpkern::loss {

enum Sum {
  kOverlap,    // Σ p[c] where y = c
  kPredicted,  // Σ p[c], or if `squared`, Σ p[c]²
  kCount,      // Σ 1 where y = c
  kEntropy,    // Σ -log p[c] where y = c
  kSums
};

[[gnu::weak]] void class_sums(const Launch& launch, const Tensor& logits, const Tensor& labels,
                              const Tensor& sums, std::optional<int64_t> ignore_index, bool squared,
                              bool channels_last);

[[gnu::weak]] void backward(const Launch& launch, const Tensor& logits, const Tensor& labels,
                            const Tensor& grad_sums, const Tensor& grad_logits,
                            std::optional<int64_t> ignore_index, bool squared, bool channels_last);

}  // namespace hpkern::loss
