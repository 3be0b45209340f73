// The one primitive of convolution, which only the CPU has. cpu_convolve.cpp explains its method.
//
//   source               (N, S, D, H, W)
//   target, partner      (N, T, D', H', W')
//   weight, grad_weight  (T, S, kd, kh, kw)   any strides
//   bias                 (T)                  contiguous
//
// All are float32. In each volume, either W or the channels must have a stride of 1.
#pragma once

#include <array>

#include "common/tensor.h"

namespace hpkern::conv {

using Triple = std::array<int64_t, 3>;  // depth, height and width

struct Geometry {
  Triple stride, padding;
  bool transposed;
};

// target = convolution(source, weight) + bias, and grad_weight = d(target · partner) / d(weight).
//
// Either result may be absent. A layer's backward pass is one call: its source is the output's
// gradient, its partner is the layer's input, and the convolution is the transpose of the layer's.
//
// Along each axis, (kernel, stride, padding) must be (1, 1, 0), (3, 1, 0 to 2), (5, 1, 0 to 4),
// (2, 2, 0) or (3, 2, 1). The height and width must have the same kernel and stride.
[[gnu::weak]] void convolve(Launch, Tensor source, Tensor weight, Tensor bias, Tensor target,
                            Tensor partner, Tensor grad_weight, Geometry);

}  // namespace hpkern::conv
