// The primitives of resize_argmax. The CUDA extension has none of them: there they are weak
// symbols, and null.
//
//   scores    (N, K, d, h, w)   of one float type T, with any strides
//   winners   (N, d, h, w)      Real<T>, contiguous
//   labels    (N, D, H, W)      uint8, int16, int32 or int64; contiguous
//
// Of equal scores the first wins, and NaN is larger than any number, as in torch.argmax.
#pragma once

#include "common/tensor.h"

namespace hpkern::resize {

// Writes each voxel's best class, or NaN if its best score is +inf or NaN.
[[gnu::weak]] void find_winners(const Launch& launch, const Tensor& scores, const Tensor& winners);

// Writes the best class of the resized scores. `winners` may be null.
//
// Both tensors may be slabs: the scores are those from slice `start` of `depth`, and the labels
// those from slice `out_start` of `out_depth`.
[[gnu::weak]] void find_labels(const Launch& launch, const Tensor& scores, const Tensor& winners,
                               const Tensor& labels, int64_t start, int64_t depth,
                               int64_t out_start, int64_t out_depth);

}  // namespace hpkern::resize
