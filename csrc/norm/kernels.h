// The primitives of group norm with an activation. The CUDA extension has none of them: there they
// are weak symbols, and null.
//
//   x, y, grad, grad_x     (N, C, ...)  of one float type, laid out as common/volume.h says
//   mean, rstd             (N, G)       float64, contiguous
//   weight, bias, slopes   (C,)         float32, or float64 if x is; contiguous; or none
#pragma once

#include "common/tensor.h"

namespace hpkern::norm {

// What defines y = act((x - mean) rstd weight + bias).
struct Parameters {
  Tensor mean, rstd, weight, bias;
  Tensor slopes;  // PReLU's weight, which may also have one element
  double slope;   // of negative values, if there are no `slopes`

  // ReLU differs from a slope of 0 in what it makes of infinity.
  bool is_relu() const { return !slopes && slope == 0; }
};

// Writes mean and rstd = 1 / sqrt(variance + eps), then y.
[[gnu::weak]] void forward(const Launch& launch, const Tensor& x, const Tensor& y,
                           const Parameters& parameters, double eps, bool channels_last);

// Writes y from the given mean and rstd. y may be x.
[[gnu::weak]] void apply(const Launch& launch, const Tensor& x, const Tensor& y,
                         const Parameters& parameters, bool channels_last);

// Writes those gradients that are not none. Each has the shape and type of what it belongs to.
[[gnu::weak]] void backward(const Launch& launch, const Tensor& x, const Tensor& grad,
                            const Parameters& parameters, const Tensor& grad_x,
                            const Tensor& grad_weight, const Tensor& grad_bias,
                            const Tensor& grad_slopes, bool channels_last);

}  // namespace hpkern::norm
