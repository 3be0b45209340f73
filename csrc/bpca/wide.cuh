// The untuned CUDA kernels, for windows of any size and for float64. A thread takes one block at a
// time and reads it value by value. Sums are float64 throughout, so they need no runs.
#pragma once

#include "bpca/strip.cuh"

namespace hpkern::bpca {

inline constexpr int kSlab = 4;

template <class Body>
__device__ __forceinline__ void for_each_tap(const Tensor& x, Body body) {
  const int depth = x.size[5], height = x.size[6], width = x.size[7];
  for (int d = 0, tap = 0; d < depth; ++d) {
    for (int h = 0; h < height; ++h) {
      for (int w = 0; w < width; ++w) body(tap++, d, h, w);
    }
  }
}

template <class T>
__device__ __forceinline__ T& value_at(T* block, const Tensor& x, int d, int h, int w) {
  return block[d * x.stride[5] + h * x.stride[6] + w * x.stride[7]];
}

// kSlab taps of each block, less a centre. Taps past the window repeat the last one.
template <class T>
struct Slab {
  int first;
  int64_t offset[kSlab];
  double centre[kSlab];

  template <class Centre>
  __device__ __forceinline__ Slab(const Tensor& x, int index, Centre centre_of)
      : first(index * kSlab) {
#pragma unroll
    for (int a = 0; a < kSlab; ++a) {
      const int tap = min(first + a, taps_of(x) - 1);
      offset[a] = tap_offset(x, tap);
      centre[a] = centre_of(tap, offset[a]);
    }
  }

  __device__ __forceinline__ double at(const T* block, int a) const {
    return device::widen(block[offset[a]]) - centre[a];
  }
};

// Grid y and z pick the slabs of a 4 x 4 piece of the products.
template <class T>
__global__ void __launch_bounds__(kThreads)
    wide_moments(Strips strips, Chunks chunks, Tensor shape, Volume<T> x, bool shared) {
  if (blockIdx.z > blockIdx.y) return;
  const T* const anchor = x.at(shared ? 0 : chunks.sample());
  const auto anchor_of = [&](int, int64_t offset) { return device::widen(anchor[offset]); };
  const Slab<T> left(shape, blockIdx.y, anchor_of), right(shape, blockIdx.z, anchor_of);

  constexpr int kSums = kSlab * kSlab, kCount = kSums + kSlab;
  double terms[kCount + 1] = {};
  for (unsigned strip = chunks.first_strip(); strip < strips.count; strip += chunks.step()) {
    const T* const block = x.at(chunks.sample(), strips.locate(strip));
#pragma unroll
    for (int a = 0; a < kSlab; ++a) {
#pragma unroll
      for (int b = 0; b < kSlab; ++b)
        terms[a * kSlab + b] += left.at(block, a) * right.at(block, b);
      terms[kSums + a] += left.at(block, a);
    }
    ++terms[kCount];
  }

  const MomentRow at{taps_of(shape)};
  double* const row = chunks.row();
  block_sums<kCount + 1>(
      [&](int entry) { return terms[entry]; },
      [&](int entry, double sum) {
        const int i = left.first + (entry < kSums ? entry / kSlab : entry - kSums);
        const int j = right.first + entry % kSlab;
        if (entry == kCount) {
          if (left.first == 0) row[0] = sum;
        } else if (i < at.taps && entry < kSums) {
          if (j <= i) row[at.product(i, j)] = sum;
        } else if (i < at.taps && right.first == 0) {
          row[at.sum(i)] = sum;
          row[at.anchor(i)] = chunks.holds_anchor(shared) ? anchor_of(i, tap_offset(shape, i)) : 0;
        }
      });
}

// Grid y picks the slab.
template <class T>
__global__ void __launch_bounds__(kThreads)
    wide_correlate(Strips strips, Chunks chunks, Tensor shape, Volume<T> x, Volume<T> g,
                   Coefficients mean) {
  const unsigned sample = chunks.sample();
  const Slab<T> slab(shape, blockIdx.y,
                     [&](int tap, int64_t) { return mean.at<Real<T>>(sample, tap); });
  double terms[2 * kSlab + 1] = {};
  for (unsigned strip = chunks.first_strip(); strip < strips.count; strip += chunks.step()) {
    const Position position = strips.locate(strip);
    const double weight = device::widen(*g.at(sample, position));
#pragma unroll
    for (int a = 0; a < kSlab; ++a) {
      const double centred = slab.at(x.at(sample, position), a);
      terms[a] += weight * centred;
      terms[kSlab + a] += centred;
    }
    terms[2 * kSlab] += weight;
  }

  const int taps = taps_of(shape);
  block_sums<2 * kSlab + 1>([&](int entry) { return terms[entry]; },
                            [&](int entry, double sum) {
                              const int part = entry / kSlab, tap = slab.first + entry % kSlab;
                              if (tap < (part == 2 ? 1 : taps))
                                chunks.row()[part * taps + tap] = sum;
                            });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    wide_project(Strips strips, Sweep sweep, Tensor shape, Volume<T> x, Volume<T> y,
                 Coefficients mean, Coefficients vector) {
  using R = Real<T>;
  if (sweep.strip() >= strips.count) return;
  const unsigned sample = sweep.sample();
  const Position position = strips.locate(sweep.strip());
  const T* const block = x.at(sample, position);
  R score = 0;
  for_each_tap(shape, [&](int tap, int d, int h, int w) {
    const R centred = device::widen(value_at(block, shape, d, h, w)) - mean.at<R>(sample, tap);
    score += centred * vector.at<R>(sample, tap);
  });
  *y.at(sample, position) = device::narrow<T>(score);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    wide_expand(Strips strips, Sweep sweep, Tensor out_shape, Volume<T> out, Volume<T> g,
                Coefficients vector, Coefficients offset, Tensor x_shape, Volume<T> x,
                Coefficients mean, Coefficients eigvec_grad) {
  using R = Real<T>;
  if (sweep.strip() >= strips.count) return;
  const unsigned sample = sweep.sample();
  const Position position = strips.locate(sweep.strip());
  R along = device::widen(*g.at(sample, position)), score = 0;
  if (x.data) {
    const T* const block = x.at(sample, position);
    for_each_tap(x_shape, [&](int tap, int d, int h, int w) {
      const R centred = device::widen(value_at(block, x_shape, d, h, w)) - mean.at<R>(sample, tap);
      along += centred * eigvec_grad.at<R>(sample, tap);
      score += centred * vector.at<R>(sample, tap);
    });
  }
  T* const block = out.at(sample, position);
  for_each_tap(out_shape, [&](int tap, int d, int h, int w) {
    const R rest = score * eigvec_grad.at<R>(sample, tap) + offset.at<R>(sample, tap);
    value_at(block, out_shape, d, h, w) =
        device::narrow<T>(along * vector.at<R>(sample, tap) + rest);
  });
}

}  // namespace hpkern::bpca
