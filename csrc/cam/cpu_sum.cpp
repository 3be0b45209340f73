// A task sums all channels and classes for a tile of one image's positions, with vectors along
// whichever axis of the features is contiguous. The features are read from memory once, and sums
// are in Real<T>.
#include <vector>

#include "cam/math.h"
#include "common/parallel.h"
#include "common/simd.h"

namespace hpkern::cam {
namespace {

// More rows of weights than this would evict one another from a set of the L1 cache.
constexpr int64_t kClassesAtOnce = 8;

template <class T, class W>
struct Tile {
  const T* features;
  const W* weights;
  Real<T>* raw;
  int64_t positions;
};

// Loads eight channels of a vector of positions once, and uses them for every class. With a single
// lane it handles any strides.
template <int Lanes, bool PerElement, class T, class W>
void sum_along_positions(const Sum sum, const Tile<T, W> tile) {
  using R = Real<T>;
  for (int64_t k = 0; k < sum.classes; ++k) {
    std::fill_n(tile.raw + k * sum.positions, tile.positions, R{});
  }
  const int64_t feature_step = Lanes == 1 ? sum.features.position : 1;
  const int64_t weight_step = Lanes == 1 ? sum.weights.position : (PerElement ? 1 : 0);
  const int64_t channel_step = PerElement ? sum.weights.channel : 1;

  const auto add = [&]<int Channels>(int64_t first) HPKERN_INLINE_LAMBDA {
    simd::for_each_vector<Lanes>(0, tile.positions, [&]<int N>(int64_t p) HPKERN_INLINE_LAMBDA {
      const T* feature = tile.features + first * sum.features.channel + p * feature_step;
      simd::Vec<R, N> a[Channels];
#pragma GCC unroll 8
      for (int c = 0; c < Channels; ++c) a[c] = simd::load<N>(feature + c * sum.features.channel);
      const W* weight = tile.weights + first * channel_step + p * weight_step;
      R* raw = tile.raw + p;
      for (int64_t k = 0; k < sum.classes;
           ++k, weight += sum.weights.class_index, raw += sum.positions) {
        const auto term = [&](int c) HPKERN_INLINE_LAMBDA {
          if constexpr (PerElement)
            return a[c] * simd::load<N>(weight + c * channel_step);
          else
            return a[c] * weight[c];
        };
        auto total = term(0);
#pragma GCC unroll 8
        for (int c = 1; c < Channels; ++c) total += term(c);
        simd::store(raw, simd::load<N>(raw) + total);
      }
    });
  };
  int64_t channel = 0;
  for (; channel + 8 <= sum.channels; channel += 8) add.template operator()<8>(channel);
  for (; channel < sum.channels; ++channel) add.template operator()<1>(channel);
}

// Dot products of four positions at a time, whose features stay in cache for the later classes.
template <bool PerElement, class T, class W>
void sum_along_channels(const Sum sum, const Tile<T, W> tile) {
  using R = Real<T>;
  constexpr int kLanes = simd::kLanes<R>;
  const int64_t whole = sum.channels / kLanes * kLanes;

  const auto dot = [&]<int Positions>(int64_t first) HPKERN_INLINE_LAMBDA {
    const T* features = tile.features + first * sum.features.position;
    for (int64_t k = 0; k < sum.classes; ++k) {
      const W* weights = tile.weights + k * sum.weights.class_index + first * sum.weights.position;
      const auto term = [&]<int N>(int p, int64_t c) HPKERN_INLINE_LAMBDA {
        return simd::load<N>(features + p * sum.features.position + c) *
               simd::load<N>(weights + (PerElement ? p * sum.weights.position : 0) + c);
      };
      simd::Vec<R> totals[Positions] = {};
      for (int64_t c = 0; c < whole; c += kLanes) {
#pragma GCC unroll 4
        for (int p = 0; p < Positions; ++p) totals[p] += term.template operator()<kLanes>(p, c);
      }
#pragma GCC unroll 4
      for (int p = 0; p < Positions; ++p) {
        R total = simd::sum(totals[p]);
        for (int64_t c = whole; c < sum.channels; ++c)
          total += term.template operator()<1>(p, c)[0];
        tile.raw[k * sum.positions + first + p] = total;
      }
    }
  };
  int64_t position = 0;
  for (; position + 4 <= tile.positions; position += 4) dot.template operator()<4>(position);
  for (; position < tile.positions; ++position) dot.template operator()<1>(position);
}

template <bool PerElement, class T, class W>
void sum_tiles(const Launch& launch, const Sum& sum, const T* features, const W* weights,
               Real<T>* raw) {
  auto kernel = sum_along_positions<1, PerElement, T, W>;
  if (sum.channels_last() && sum.weights.channel == 1) {
    kernel = sum_along_channels<PerElement, T, W>;
  } else if (sum.features.position == 1 && sum.weights.position == (PerElement ? 1 : 0)) {
    kernel = sum_along_positions<simd::kLanes<Real<T>>, PerElement, T, W>;
  }
  // A tile is short enough to stay in cache for all its classes, and for every thread to get one.
  const int64_t longest = std::clamp<int64_t>(4096 / sum.classes, 64, 2048);
  const int64_t wanted =
      std::max(ceil_div(sum.positions, longest), ceil_div(launch.workers, sum.images));
  const int64_t length = ceil_div(ceil_div(sum.positions, wanted), 16) * 16;
  const int64_t tiles = ceil_div(sum.positions, length);
  const int64_t work = sum.images * sum.classes * sum.channels * sum.positions;
  parallel_for(launch, sum.images * tiles, work / 4, [&](int64_t task) {
    const int64_t image = task / tiles, first = task % tiles * length;
    Sum group = sum;
    for (int64_t k = 0; k < sum.classes; k += kClassesAtOnce) {
      group.classes = std::min(kClassesAtOnce, sum.classes - k);
      kernel(group, {features + image * sum.features.image + first * sum.features.position,
                     weights + image * sum.weights.image + k * sum.weights.class_index +
                         first * sum.weights.position,
                     raw + (image * sum.classes + k) * sum.positions + first,
                     std::min(length, sum.positions - first)});
    }
  });
}

// Per-channel weights as rows of Real<W>; updates their strides.
template <class W>
std::vector<Real<W>> dense_weights(Sum& sum, const W* weights) {
  const Strides from = sum.weights;
  const int64_t rows = (from.image ? sum.images : 1) * sum.classes;
  std::vector<Real<W>> dense(rows * sum.channels);
  for (int64_t row = 0; row < rows; ++row) {
    const W* source =
        weights + row / sum.classes * from.image + row % sum.classes * from.class_index;
    const auto copy = [&]<int N>(int64_t c) HPKERN_INLINE_LAMBDA {
      simd::store(&dense[row * sum.channels + c], simd::load<N>(source + c * from.channel));
    };
    if (from.channel == 1) {
      simd::for_each_vector<simd::kLanes<Real<W>>>(0, sum.channels, copy);
    } else {
      simd::for_each_vector<1>(0, sum.channels, copy);
    }
  }
  sum.weights = {from.image ? sum.classes * sum.channels : 0, sum.channels, 1, 0};
  return dense;
}

}  // namespace

void weighted_sum(const Launch& launch, const Tensor& features, const Tensor& weights,
                  const Tensor& raw) {
  Sum sum(features, weights, raw);
  dispatch_pair(features, weights, [&]<class T, class W>() {
    using R = Real<T>;
    if (sum.weights.position != 0) {
      sum_tiles<true>(launch, sum, features.as<T>(), weights.as<W>(), raw.as<R>());
    } else if (std::is_same_v<W, R> && sum.weights.channel == 1) {
      sum_tiles<false>(launch, sum, features.as<T>(), weights.as<R>(), raw.as<R>());
    } else {
      const std::vector<R> dense = dense_weights(sum, weights.as<W>());
      sum_tiles<false>(launch, sum, features.as<T>(), dense.data(), raw.as<R>());
    }
  });
}

}  // namespace hpkern::cam
