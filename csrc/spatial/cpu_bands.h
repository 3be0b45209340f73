// Separable filters that read and write each volume once.
//
// A task is a band of rows in one plane. It filters across the planes first, straight from the
// volume, then across the rows and along them in buffers that stay in cache. A thread takes one
// band through successive planes, so the planes that it reads again are in cache as well.
#pragma once

#include <vector>

#include "common/parallel.h"
#include "common/simd.h"
#include "spatial/kernels.h"

namespace hpkern::spatial {

using simd::Vec;

struct Band {
  int64_t channel;  // numbered through all samples
  int64_t d, first_row, rows;
};

// The bands of an (N, C, D, H, W) tensor.
struct Bands {
  int64_t channels, depth, height, width;
  Triple radius;
  int64_t rows;  // of the largest band

  // `inputs` is the number of volumes that a task reads.
  Bands(const Tensor& volume, Triple radius, int inputs)
      : channels(volume.size[0] * volume.size[1]),
        depth(volume.size[2]),
        height(volume.size[3]),
        width(volume.size[4]),
        radius(radius) {
    constexpr int64_t kCachedValues = 96 << 10;  // most of Zen 3's second-level cache, in float32
    const int64_t fitting = kCachedValues / (inputs * (2 * radius[0] + 2) * width);
    // The rows beside a band are filtered twice, so a band is several times as high as those.
    const int64_t wanted = std::max<int64_t>(fitting - 2 * radius[1], 8 * radius[1] + 1);
    rows = ceil_div(height, ceil_div(height, wanted));
  }

  // Where a row starts in the tensor.
  int64_t start(int64_t channel, int64_t d, int64_t h) const {
    return ((channel * depth + d) * height + h) * width;
  }

  // Each thread makes one Worker(*this, arguments...), and calls it with its bands.
  template <class Worker, class... Arguments>
  void run(const Launch& launch, const Arguments&... arguments) const {
    const int64_t per_plane = ceil_div(height, rows);
    const int64_t work = start(channels, 0, 0) * (radius[0] + radius[1] + radius[2] + 1);
    parallel_ranges(launch, channels * per_plane * depth, work, [&](int64_t begin, int64_t end) {
      Worker worker(*this, arguments...);
      for (int64_t task = begin; task < end; ++task) {
        const int64_t first_row = task / depth % per_plane * rows;
        worker(Band{task / depth / per_plane, task % depth, first_row,
                    std::min(rows, height - first_row)});
      }
    });
  }
};

// Calls body<N>(i) for vectors that cover [0, count). The last may overlap the one before it.
template <class R, class Body>
HPKERN_INLINE void for_each_overlapping(int64_t count, Body body) {
  constexpr int N = simd::kLanes<R>;
  if (count < N) {
    for (int64_t i = 0; i < count; ++i) body.template operator()<1>(i);
  } else {
    for (int64_t i = 0; i < count; i += N) body.template operator()<N>(std::min(i, count - N));
  }
}

// out[i] = Σ weights[k] · sources[k][i]
template <class R>
void weighted_sum(R* out, int64_t count, const R* const* sources, const R* weights, int taps) {
  // Four sums at once hide the latency of the additions, and share the loads of each tap.
  const auto sum = [&]<int N, int Count>(int64_t i) HPKERN_INLINE_LAMBDA {
    Vec<R, N> totals[Count] = {};
    for (int k = 0; k < taps; ++k) {
      for (int j = 0; j < Count; ++j)
        totals[j] += weights[k] * simd::load<N>(sources[k] + i + j * N);
    }
    for (int j = 0; j < Count; ++j) simd::store(out + i + j * N, totals[j]);
  };
  constexpr int N = simd::kLanes<R>;
  if (count < 4 * N) {
    return for_each_overlapping<R>(count, [&]<int Width>(int64_t i) HPKERN_INLINE_LAMBDA {
      sum.template operator()<Width, 1>(i);
    });
  }
  for (int64_t i = 0; i < count; i += 4 * N) {
    sum.template operator()<N, 4>(std::min(i, count - 4 * N));
  }
}

// A linear filter of one volume. Outside it lie zeros, or its reflection.
template <class R>
class Filter {
 public:
  using Weights = std::array<std::vector<R>, 3>;

  Filter(const Bands& bands, const Weights& weights, bool reflect)
      : bands_(bands),
        weights_(weights),
        reflect_(reflect),
        across_planes_((bands.rows + 2 * bands.radius[1]) * bands.width),
        across_rows_(bands.width + 2 * bands.radius[2]),
        sources_(2 * std::ranges::max(bands.radius) + 1),
        shifted_(weights[2].size()) {
    for (size_t k = 0; k < shifted_.size(); ++k) shifted_[k] = across_rows_.data() + k;
    for (int k = 1; reflect && k <= bands.radius[2]; ++k) {
      for (const int64_t w : {int64_t{-k}, bands.width - 1 + k}) {
        margin_.push_back({w, reflected(w, bands.width)});
      }
    }
  }

  // Filters a band, and the rows beside it, across the planes.
  void begin(const R* volume, const Band& band) {
    const auto [rd, rh, rw] = bands_.radius;
    first_row_ = std::max<int64_t>(band.first_row - rh, 0);
    const int64_t rows = std::min(band.first_row + band.rows + rh, bands_.height) - first_row_;
    along(0, band.d, bands_.depth, across_planes_.data(), rows * bands_.width,
          [&](int64_t d) { return volume + bands_.start(band.channel, d, first_row_); });
  }

  // Finishes row h of that band.
  void row(int64_t h, R* out) {
    const int64_t width = bands_.width;
    R* middle = across_rows_.data() + bands_.radius[2];
    along(1, h, bands_.height, middle, width,
          [&](int64_t row) { return across_planes_.data() + (row - first_row_) * width; });
    for (const auto& [outside, inside] : margin_) middle[outside] = middle[inside];
    weighted_sum(out, width, shifted_.data(), weights_[2].data(), shifted_.size());
  }

 private:
  static int64_t reflected(int64_t index, int64_t size) {
    while (index < 0 || index >= size) index = index < 0 ? -1 - index : 2 * size - 1 - index;
    return index;
  }

  template <class Source>
  void along(int axis, int64_t centre, int64_t size, R* out, int64_t count, Source source) {
    const int64_t radius = bands_.radius[axis];
    const int64_t before = reflect_ ? radius : std::min(radius, centre);
    const int64_t after = reflect_ ? radius : std::min(radius, size - 1 - centre);
    for (int64_t k = -before; k <= after; ++k) {
      sources_[k + before] = source(reflected(centre + k, size));
    }
    const R* weights = weights_[axis].data() + radius - before;
    weighted_sum(out, count, sources_.data(), weights, before + after + 1);
  }

  const Bands& bands_;
  const Weights& weights_;
  bool reflect_;
  int64_t first_row_ = 0;
  std::vector<R> across_planes_, across_rows_;
  std::vector<const R*> sources_, shifted_;
  std::vector<std::array<int64_t, 2>> margin_;  // columns outside a row, and those that they repeat
};

}  // namespace hpkern::spatial
