// Threads take images, a tile of positions at a time. The maps are read from memory once, and the
// tiles' sums are added in double.
#include <numeric>
#include <vector>

#include "cam/math.h"
#include "common/parallel.h"
#include "common/simd.h"

namespace hpkern::cam {
namespace {

constexpr int kLanes = simd::kLanes<float>, kTile = 512;

// Maps are taken relative to the first: equal ones then give zeros, as their rounded mean may not.
void add_excess(const float* maps, int64_t positions, int count, std::vector<double>& totals) {
  const int64_t classes = totals.size();
  const auto relative = [&]<int N>(int64_t k, int64_t p) HPKERN_INLINE_LAMBDA {
    return simd::load<N>(maps + k * positions + p) - simd::load<N>(maps + p);
  };
  alignas(simd::kBytes) float means[kTile];
  simd::for_each_vector<kLanes>(0, count, [&]<int N>(int64_t p) HPKERN_INLINE_LAMBDA {
    simd::Vec<float, N> sum = {};
    for (int64_t k = 1; k < classes; ++k) sum += relative.template operator()<N>(k, p);
    simd::store(means + p, sum * (1.0f / classes));
  });
  for (int64_t k = 0; k < classes; ++k) {
    simd::Vec<float> sum = {};
    simd::for_each_vector<kLanes>(0, count, [&]<int N>(int64_t p) HPKERN_INLINE_LAMBDA {
      const auto excess =
          rectify(relative.template operator()<N>(k, p) - simd::load<N>(means + p), true);
      if constexpr (N == kLanes) {
        sum += excess;
      } else {
        totals[k] += simd::sum(excess);
      }
    });
    totals[k] += simd::sum(sum);
  }
}

}  // namespace

void evidence(const Launch& launch, const Tensor& raw, const Tensor& shares) {
  const int64_t images = raw.size[0], classes = raw.size[1], positions = raw.size[2];
  parallel_for(launch, images, images * classes * positions / 2, [&](int64_t image) {
    std::vector<double> totals(classes);
    for (int64_t first = 0; first < positions; first += kTile) {
      add_excess(raw.as<float>() + image * classes * positions + first, positions,
                 std::min<int64_t>(kTile, positions - first), totals);
    }
    const double total = std::accumulate(totals.begin(), totals.end(), 0.0);
    for (int64_t k = 0; k < classes; ++k) {
      shares.as<float>()[image * classes + k] = total == 0 ? 1.0 / classes : totals[k] / total;
    }
  });
}

}  // namespace hpkern::cam
