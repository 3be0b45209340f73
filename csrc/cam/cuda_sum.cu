// A block sums all channels for a tile of positions and a group of classes. Its threads form a
// position × channel grid whose faster axis is the features' contiguous one. The class groups of a
// tile are neighbouring blocks, so the features come from device memory once. Sums are in Real<T>.
#include <algorithm>
#include <bit>

#include "cam/math.h"
#include "common/device.cuh"

namespace hpkern::cam {
namespace {

using device::kWarp;

constexpr int kThreads = 512;

struct Tiling {
  int position_lanes, channel_lanes;  // powers of two whose product is kThreads
  unsigned tiles, groups;
};

template <class T, class W, int Classes>
__global__ void __launch_bounds__(kThreads, sizeof(T) < 8 ? 2 : 1)
    weighted_sum_kernel(const T* features, const W* weights, Real<T>* raw, Sum sum, Tiling tiling) {
  using R = Real<T>;
  constexpr int kInFlight = Classes == 1 ? 16 : 8;

  // Threads that share a position are `step` apart, within `span` consecutive ones.
  const unsigned step = sum.channels_last() ? 1 : tiling.position_lanes;
  const unsigned span = step * tiling.channel_lanes;
  const int channel_lane = threadIdx.x % span / step;
  const int position_lane = sum.channels_last() ? threadIdx.x / span : threadIdx.x % step;

  const int64_t first_class = blockIdx.x % tiling.groups * int64_t{Classes};
  const int64_t tile = blockIdx.x / tiling.groups % tiling.tiles;
  const int64_t image = blockIdx.x / tiling.groups / tiling.tiles;
  const int64_t position = tile * tiling.position_lanes + position_lane;
  const bool inside = position < sum.positions;

  R total[Classes] = {};
  if (inside) {
    const auto offset = [&](const Strides& strides, int64_t class_index) {
      return image * strides.image + class_index * strides.class_index +
             channel_lane * strides.channel + position * strides.position;
    };
    const T* feature = features + offset(sum.features, 0);
    const W* weight[Classes];
#pragma unroll
    for (int k = 0; k < Classes; ++k) {
      weight[k] = weights + offset(sum.weights, min(first_class + k, sum.classes - 1));
    }
    const int64_t feature_step = tiling.channel_lanes * sum.features.channel;
    const int64_t weight_step = tiling.channel_lanes * sum.weights.channel;

    const auto add = [&]<int Count>() {
      T a[Count];
      W w[Count][Classes];
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        a[i] = device::load<1>(feature).at[0];
        feature += feature_step;
#pragma unroll
        for (int k = 0; k < Classes; ++k) {
          w[i][k] = device::load<1>(weight[k]).at[0];
          weight[k] += weight_step;
        }
      }
#pragma unroll
      for (int i = 0; i < Count; ++i) {
#pragma unroll
        for (int k = 0; k < Classes; ++k) total[k] += device::widen(w[i][k]) * device::widen(a[i]);
      }
    };
    int left = unsigned(sum.channels - channel_lane + tiling.channel_lanes - 1) /
               unsigned(tiling.channel_lanes);
#pragma unroll 1
    for (; left >= kInFlight; left -= kInFlight) add.template operator()<kInFlight>();
#pragma unroll 1
    for (; left >= 4; left -= 4) add.template operator()<4>();
#pragma unroll 1
    for (; left > 0; --left) add.template operator()<1>();
  }

  for (unsigned distance = step; distance < min(span, unsigned{kWarp}); distance *= 2) {
#pragma unroll
    for (R& each : total) each += __shfl_xor_sync(device::kWholeWarp, each, distance);
  }
  __shared__ R per_thread[Classes][kThreads];
#pragma unroll
  for (int k = 0; k < Classes; ++k) per_thread[k][threadIdx.x] = total[k];
  __syncthreads();
  if (!inside || channel_lane != 0) return;
  const unsigned other_warp = max(step, unsigned{kWarp});
#pragma unroll 4
  for (unsigned distance = other_warp; distance < span; distance += other_warp) {
#pragma unroll
    for (int k = 0; k < Classes; ++k) total[k] += per_thread[k][threadIdx.x + distance];
  }
#pragma unroll
  for (int k = 0; k < Classes; ++k) {
    if (first_class + k >= sum.classes) break;
    raw[(image * sum.classes + first_class + k) * sum.positions + position] = total[k];
  }
}

// Tiles start as wide as is useful, and narrow until most multiprocessors have a block. Asking for
// 2 to 16 times as many blocks was no faster on an H100, from 1 to 512 images of 2048 × 7 × 7.
Tiling choose_tiling(const Sum& sum, int64_t groups, int multiprocessors) {
  const auto lanes_for = [](int64_t count) {
    return int(std::bit_ceil(uint64_t(std::min<int64_t>(count, kThreads))));
  };
  const int widest = sum.channels_last()
                         ? kThreads / std::min(kWarp, lanes_for(ceil_div(sum.channels, 4)))
                         : lanes_for(sum.positions);
  const int narrowest = sum.channels_last() ? 1 : 8;  // a 32-byte sector of float32
  int lanes = widest;
  while (lanes > narrowest && 8 * kThreads / lanes <= sum.channels &&
         sum.images * groups * ceil_div(sum.positions, lanes) < 3 * multiprocessors / 4) {
    lanes /= 2;
  }
  return {lanes, kThreads / lanes, unsigned(ceil_div(sum.positions, lanes)), unsigned(groups)};
}

}  // namespace

void weighted_sum(const Launch& launch, const Tensor& features, const Tensor& weights,
                  const Tensor& raw) {
  const Sum sum(features, weights, raw);
  dispatch_pair(features, weights, [&]<class T, class W>() {
    const auto run = [&]<int Classes>() {
      const Tiling tiling = choose_tiling(sum, ceil_div(sum.classes, Classes), launch.workers);
      device::launch_kernel(weighted_sum_kernel<T, W, Classes>,
                            sum.images * tiling.tiles * tiling.groups, kThreads, launch,
                            features.as<T>(), weights.as<W>(), raw.as<Real<T>>(), sum, tiling);
    };
    if (sum.classes == 1) return run.template operator()<1>();
    run.template operator()<4>();
  });
}

}  // namespace hpkern::cam
