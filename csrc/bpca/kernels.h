// The primitives of block PCA, defined once for the CPU and once for CUDA.
//
//   x, out      (N, A0, A1, A2, A3, kd, kh, kw)  blocks of K = kd kh kw values; any strides
//   y, g        (N, A0, A1, A2, A3)              one score per block, of x's type; any strides
//   mean, offset, eigvec_grad  (G, K)                  float32, or float64 if x is; G is N or 1
//   components  (G, r, K)                        likewise; v is its component `j`
//   sums        (N, chunks, entries)             float64 partial sums, one row per chunk of blocks
//   spectrum    (G, 1 + K, K)                    float64: falling eigenvalues, then their vectors
//
// `solve` and `solve_backward` get `sums` as (G, rows, entries) and add the rows in a fixed order.
// An absent mean or offset is zero; xc is a block less the mean.
#pragma once

#include "common/tensor.h"

namespace hpkern::bpca {

// x or out. A GPU takes a view of blocks. The CPU takes any windows of a volume, which have a
// view's sizes and its first stride: a position outside the volume stands for the nearest voxel.
struct Windows : Tensor {
  struct Axis {
    int64_t size, stride;                     // the volume's
    int64_t kernel, step, padding, dilation;  // the windows'
  };

  bool tiles = true;      // if not, `out` is added to
  bool averages = false;  // a tap counts as its share of the windows on its voxel, and 0 outside
  // Reading adds each voxel beyond the last whole block to the nearest one inside. That is the
  // gradient of repeating the edges.
  bool adds_remainder = false;
  Axis axes[4] = {};
};

// Sums moments as hpkern/ops/bpca/algebra.py lays them out, about each sample's first block, or
// the batch's if `shared`. Given y, it also projects in the same pass.
void moments(Launch, Windows x, Tensor sums, bool shared, Tensor y, Tensor mean, Tensor components,
             int j);

// y = xc . v
void project(Launch, Windows x, Tensor y, Tensor mean, Tensor components, int j);

// Sums g xc (K entries), xc (K) and g (1). Given y, it also projects in the same pass.
void correlate(Launch, Windows x, Tensor g, Tensor sums, Tensor y, Tensor mean, Tensor components,
               int j);

// out = g v + offset. Given x, it adds (xc . eigvec_grad) v + (xc . v) eigvec_grad.
void expand(Launch, Windows out, Tensor g, Tensor components, int j, Tensor offset, Windows x,
            Tensor mean, Tensor eigvec_grad);

// From moments to each group's basis.
void solve(Launch, Tensor sums, Tensor mean, Tensor components, Tensor spectrum);

// Moves one float64 running basis towards a step's moments, unless they are not finite.
void update(Launch, Tensor moments, Tensor mean, Tensor components, Tensor covariance, Tensor steps,
            double momentum);

// From `correlate`'s sums over `count` blocks, and any (G, K) gradients of the basis itself, to the
// eigvec_grad and offset with which `expand` gives the input's gradient.
void solve_backward(Launch, Tensor sums, Tensor spectrum, int j, int64_t count, Tensor grad_mean,
                    Tensor grad_vector, Tensor eigvec_grad, Tensor offset);

}  // namespace hpkern::bpca
