// Sampling, smoothing and comparing volumes; hpkern/ops/spatial/reference.py has the definitions.
// Only the CPU has these kernels: they are weak symbols, null in the CUDA extension.
//
// Tensors are contiguous and not empty. Those of one call are all float32 or all float64, which is
// also the type of the arithmetic, unless said otherwise. No result depends on the number of
// threads.
#pragma once

#include <array>

#include "common/tensor.h"

namespace hpkern::spatial {

using Triple = std::array<int, 3>;

// What lies outside a volume. kFill repeats the border for half a voxel, and then is a constant.
enum class Padding { kZeros, kBorder, kFill };

// Output voxel x reads the volume at the position affine · (x + field[x]). Either may be None.
// The samples of `volume` may share their memory.
// With `add_field` the volume has three channels, and the field is added to what is read.

[[gnu::weak]] void sample(const Launch& launch,
                          const Tensor& volume,  // (N, C, D, H, W)
                          const Tensor& field,   // (N, 3, d, h, w)
                          const Tensor& affine,  // (N, 3, 4)
                          const Tensor& out,     // (N, C, d, h, w)
                          int padding, double fill, bool add_field);

// The nearest voxel. `volume`, `out` and `fill`, of one element, may have any one type.
[[gnu::weak]] void sample_nearest(const Launch& launch, const Tensor& volume, const Tensor& field,
                                  const Tensor& affine, const Tensor& out, int padding,
                                  const Tensor& fill);

// The gradient of `sample` with respect to the positions.
[[gnu::weak]] void position_gradient(const Launch& launch,
                                     const Tensor& grad,  // (N, C, d, h, w)
                                     const Tensor& volume, const Tensor& field,
                                     const Tensor& affine,
                                     const Tensor& out,  // (N, 3, d, h, w)
                                     int padding, bool add_field);

// Adds the gradient of `sample` with respect to the volume to `total`, of the volume's shape.
[[gnu::weak]] void scatter(const Launch& launch, const Tensor& grad, const Tensor& field,
                           const Tensor& affine, const Tensor& total, int padding);

// A Gaussian filter along each axis, with the volume reflected at its faces.
[[gnu::weak]] void smooth(const Launch& launch,
                          const Tensor& volume,  // (N, C, D, H, W)
                          const Tensor& out, std::array<double, 3> sigma, Triple radius);

// With the means μ, variances v and covariance c of a window, let r = c / (v₁ v₂ + eps). This sums
// weight · r c along each row. It also writes the first K of these coefficients, times the weight:
//   r,   s₁ = -r² v₂,   r μ₂ + s₁ μ₁,   s₂ = -r² v₁,   r μ₁ + s₂ μ₂
[[gnu::weak]] void ncc(const Launch& launch,
                       const Tensor& first,  // (N, C, D, H, W)
                       const Tensor& second,
                       const Tensor& weight,        // of the same shape, or None
                       const Tensor& row_sums,      // (N, C, D, H)
                       const Tensor& coefficients,  // (K, N, C, D, H, W), K of 3 or 5; or None
                       Triple radius, double eps);

// With S the sum over a window, out = scale · (other · S(r) + own · S(s) - S(offset)).
[[gnu::weak]] void ncc_gradient(const Launch& launch, const Tensor& own, const Tensor& other,
                                const Tensor& r, const Tensor& s, const Tensor& offset,
                                const Tensor& scale,  // (N, C)
                                const Tensor& out, Triple radius);

// Joint histograms of equal runs of each row. A value in [0, 1] is spread over four bins.
[[gnu::weak]] void histogram(const Launch& launch,
                             const Tensor& first,  // (rows, voxels)
                             const Tensor& second,
                             const Tensor& weight,  // of the same shape, or None
                             const Tensor& out);    // (rows, runs, bins, bins)

// The gradient of `histogram` with respect to `first`.
[[gnu::weak]] void histogram_gradient(const Launch& launch,
                                      const Tensor& grad,  // (rows, bins, bins)
                                      const Tensor& first, const Tensor& second,
                                      const Tensor& weight, const Tensor& out);

}  // namespace hpkern::spatial
