// Joint histograms with cubic B-spline windows (Mattes et al. 2003). A task is a run of voxels, and
// a vector holds the four neighbouring bins that one value reaches. Runs are summed in float64.
#include <vector>

#include "common/parallel.h"
#include "common/simd.h"
#include "spatial/kernels.h"

namespace hpkern::spatial {
namespace {

constexpr int64_t kWorkPerVoxel = 16;  // its bins

template <class R>
struct Spread {
  using Four = simd::Vec<R, 4>;
  int first_bin;
  R t;  // how far the value is from the second bin to the third

  // A NaN goes into the first bins, with weights of NaN.
  HPKERN_INLINE Spread(R value, int bins) {
    const R place = (value < 0 ? 0 : value > 1 ? 1 : value) * (bins - 3);
    first_bin = std::min(place > 0 ? int(place) : 0, bins - 4);
    t = place - first_bin;
  }

  HPKERN_INLINE Four weights() const {
    const Four cubic = Four{-1, 3, -3, 1} * t + Four{3, -6, 3, 0};
    const Four sixths = (cubic * t + Four{-3, 0, 3, 0}) * t + Four{1, 4, 1, 0};
    return simd::max(Four{}, sixths) * R(1.0 / 6);  // rounding must not make a count negative
  }

  HPKERN_INLINE Four slopes() const {
    return ((Four{-1, 3, -3, 1} * t + Four{2, -4, 2, 0}) * t + Four{-1, 0, 1, 0}) * R(0.5);
  }
};

}  // namespace

void histogram(const Launch& launch, const Tensor& first, const Tensor& second,
               const Tensor& weight, const Tensor& out) {
  const int64_t rows = first.size[0], voxels = first.size[1], runs = out.size[1];
  const int64_t length = ceil_div(voxels, runs);
  const int bins = out.size[2];
  dispatch_real(first.dtype, [&]<class R>() {
    parallel_for(launch, rows * runs, rows * voxels * kWorkPerVoxel, [&](int64_t task) {
      std::vector<double> counts(bins * bins);
      const int64_t row = task / runs * voxels, begin = task % runs * length;
      for (int64_t i = row + begin; i < row + std::min(begin + length, voxels); ++i) {
        const R share = weight ? weight.as<R>()[i] : 1;
        const Spread<R> a(first.as<R>()[i], bins), b(second.as<R>()[i], bins);
        const auto down = simd::convert<double>(a.weights() * share);
        const auto across = simd::convert<double>(b.weights());
        for (int k = 0; k < 4; ++k) {
          double* four = counts.data() + (a.first_bin + k) * bins + b.first_bin;
          simd::store(four, simd::load<4>(four) + down[k] * across);
        }
      }
      std::ranges::copy(counts, out.as<R>() + task * bins * bins);
    });
  });
}

void histogram_gradient(const Launch& launch, const Tensor& grad, const Tensor& first,
                        const Tensor& second, const Tensor& weight, const Tensor& out) {
  const int64_t voxels = first.size[1], count = first.size[0] * voxels;
  const int bins = grad.size[1];
  dispatch_real(first.dtype, [&]<class R>() {
    parallel_ranges(launch, count, count * kWorkPerVoxel, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin / voxels; row * voxels < end; ++row) {
        const R* table = grad.as<R>() + row * bins * bins;
        for (int64_t i = std::max(begin, row * voxels); i < std::min(end, (row + 1) * voxels);
             ++i) {
          const R value = first.as<R>()[i], share = weight ? weight.as<R>()[i] : 1;
          const Spread<R> a(value, bins), b(second.as<R>()[i], bins);
          const auto down = a.slopes();
          simd::Vec<R, 4> total = {};
          for (int k = 0; k < 4; ++k) {
            total += down[k] * simd::load<4>(table + (a.first_bin + k) * bins + b.first_bin);
          }
          const R slope = simd::sum(total * b.weights()) * (bins - 3) * share;
          out.as<R>()[i] = value < 0 || value > 1 ? 0 : slope;
        }
      }
    });
  });
}

}  // namespace hpkern::spatial
