// How the CPU kernels divide a volume. From large to small:
//
//            contiguous                          channels-last
//   part     one group of one sample             one sample
//   block    a chunk of one channel's voxels     a chunk of voxels, with all their channels
//   strip    vectors of consecutive voxels       one vector of channels, at consecutive voxels
//
// A part is the least that can be summed and then mapped on its own. A block is one thread's task,
// and has its own partial sums; since blocks depend on the shape alone, so do the result's bits.
// All the vectors of a strip share their constants, which stay in registers.
#pragma once

#include <functional>
#include <vector>

#include "common/parallel.h"
#include "common/volume.h"
#include "norm/formula.h"

namespace hpkern::norm {

struct Part {
  int64_t sample, channel_begin, channel_end;
};

struct Block : Part {
  int64_t chunk, voxel_begin, voxel_end;
};

struct Grid {
  // Elements in a block: enough to pay for its partial sums, and few enough to sum in float32.
  // Neither number was tuned.
  static constexpr int64_t kBlockSize = 8192, kMinChunk = 256;

  int64_t samples, channels, voxels;
  int64_t group_size, part_size, block_channels;  // in channels
  int64_t chunk_size, chunks;

  Grid(const Tensor& x, int64_t groups, bool channels_last)
      : samples(x.size[0]),
        channels(x.size[1]),
        voxels(count_voxels(x)),
        group_size(channels / groups) {
    part_size = channels_last ? channels : group_size;
    block_channels = channels_last ? channels : 1;
    chunk_size = std::max(kBlockSize / block_channels, kMinChunk);
    chunks = ceil_div(voxels, chunk_size);
  }

  int64_t elements() const { return samples * channels * voxels; }

  // Calls body(part) for the parts numbered [begin, end).
  template <class Body>
  void for_each_part(int64_t begin, int64_t end, Body body) const {
    int64_t sample = begin * part_size / channels, channel = begin * part_size % channels;
    for (; begin < end; ++begin) {
      body(Part{sample, channel, channel + part_size});
      if ((channel += part_size) == channels) ++sample, channel = 0;
    }
  }

  Block block(int64_t sample, int64_t channel, int64_t chunk) const {
    const int64_t first = chunk * chunk_size;
    return {{sample, channel, channel + block_channels},
            chunk,
            first,
            std::min(first + chunk_size, voxels)};
  }
};

// A kernel's steps, in their order. Any of them may be left out.
struct Steps {
  std::function<void(const Part&)> prepare = {};
  std::function<void(const Block&)> sum = {};
  std::function<void(const Part&)> finish = {};
  std::function<void(const Block&)> map = {};
};

inline void run(const Launch& launch, const Grid& grid, const Steps& steps) {
  const int64_t parts = grid.samples * grid.channels / grid.part_size;
  // If the parts keep the threads busy, each thread takes whole ones, and maps each part while it
  // is still in the cache from being summed. That is 1.2 times as fast at 2×32×64³ on an AMD EPYC.
  if (ceil_div(parts, launch.workers) * launch.workers <= parts + parts / 8) {
    const auto on_blocks = [&](const auto& step, const Part& part) {
      for (int64_t c = part.channel_begin; c < part.channel_end; c += grid.block_channels) {
        for (int64_t chunk = 0; chunk < grid.chunks; ++chunk) {
          step(grid.block(part.sample, c, chunk));
        }
      }
    };
    return parallel_ranges(launch, parts, grid.elements(), [&](int64_t begin, int64_t end) {
      grid.for_each_part(begin, end, [&](const Part& part) {
        if (steps.prepare) steps.prepare(part);
        if (steps.sum) on_blocks(steps.sum, part);
        if (steps.finish) steps.finish(part);
        if (steps.map) on_blocks(steps.map, part);
      });
    });
  }
  const auto on_parts = [&](const auto& step) {
    parallel_ranges(launch, parts, grid.samples * grid.channels * grid.chunks,
                    [&](int64_t begin, int64_t end) { grid.for_each_part(begin, end, step); });
  };
  const auto on_blocks = [&](const auto& step) {
    const int64_t blocks = grid.samples * grid.channels / grid.block_channels * grid.chunks;
    parallel_for(launch, blocks, grid.elements(), [&](int64_t block) {
      const int64_t row = block / grid.chunks * grid.block_channels;
      step(grid.block(row / grid.channels, row % grid.channels, block % grid.chunks));
    });
  };
  if (steps.prepare) on_parts(std::cref(steps.prepare));
  if (steps.sum) on_blocks(steps.sum);
  if (steps.finish) on_parts(std::cref(steps.finish));
  if (steps.map) on_blocks(steps.map);
}

// Count sums for each chunk of each channel.
template <int Count>
class PartialSums {
 public:
  explicit PartialSums(const Grid& grid)
      : grid_(grid), values_(grid.samples * grid.chunks * Count * grid.channels) {}

  // The sum numbered `which`, for consecutive channels.
  double* row(int64_t sample, int64_t chunk, int which) {
    return &values_[((sample * grid_.chunks + chunk) * Count + which) * grid_.channels];
  }

  // Adds up a part's chunks, for `total`.
  void combine(const Part& part) {
    for (int64_t chunk = 1; chunk < grid_.chunks; ++chunk) {
      for (int which = 0; which < Count; ++which) {
        double *totals = row(part.sample, 0, which), *terms = row(part.sample, chunk, which);
        for (int64_t c = part.channel_begin; c < part.channel_end; ++c) totals[c] += terms[c];
      }
    }
  }

  double& total(int64_t sample, int which, int64_t channel) {
    return row(sample, 0, which)[channel];
  }

 private:
  const Grid& grid_;
  std::vector<double> values_;
};

inline constexpr int64_t kStripVoxels = 16;  // in a channels-last strip; not tuned

// `count` vectors of N lanes.
template <bool ChannelsLast, int N>
struct Strip {
  static constexpr int kWidth = N;

  int64_t sample, chunk, channel, voxel, count;

  // Returns a function from i to the address of vector i.
  template <class T>
  HPKERN_INLINE auto in(const Volume<T>& volume) const {
    T* first = volume.at(sample, channel, voxel);
    const int64_t step = ChannelsLast ? volume.voxel_stride : N;
    return [first, step](int64_t i) HPKERN_INLINE_LAMBDA {
      // The processor does not foresee strips that run across the order of memory.
      if constexpr (ChannelsLast) __builtin_prefetch(first + (i + kStripVoxels) * step);
      return first + i * step;
    };
  }

  // Each lane's value among a sample's, which has one for each channel.
  template <class R>
  HPKERN_INLINE auto constants(const R* of_sample) const {
    if constexpr (ChannelsLast) return simd::load<N>(of_sample + channel);
    if constexpr (!ChannelsLast) return simd::broadcast<N>(of_sample[channel]);
  }

  template <class R>
  HPKERN_INLINE auto formula(const ChannelTable<R>& table) const {
    if constexpr (ChannelsLast) return table.template along_channels<N>(sample, channel);
    if constexpr (!ChannelsLast) return table.template along_voxels<N>(sample, channel);
  }

  // Calls add(i, sums) for each vector, with `sums` an array of Count vectors of R, and adds those
  // to the partial sums. It takes turns among Chains such arrays, to hide the additions' latency.
  template <class R, int Chains, int Count, class Add>
  HPKERN_INLINE void sum(PartialSums<Count>& partials, Add add) const {
    simd::Vec<R, N> sums[Chains][Count] = {};
    int64_t i = 0;
    for (; i + Chains <= count; i += Chains) {
      simd::unrolled<Chains>([&]<int J>() HPKERN_INLINE_LAMBDA { add(i + J, sums[J]); });
    }
    for (; i < count; ++i) add(i, sums[0]);
    simd::unrolled<Count>([&]<int Which>() HPKERN_INLINE_LAMBDA {
      simd::Vec<R, N> lanes = sums[0][Which];
      simd::unrolled<Chains - 1>([&]<int J>()
                                     HPKERN_INLINE_LAMBDA { lanes += sums[J + 1][Which]; });
      double* target = partials.row(sample, chunk, Which) + channel;
      if constexpr (ChannelsLast) {
        simd::store(target, simd::load<N>(target) + simd::convert<double>(lanes));
      } else {
        *target += simd::sum(lanes);
      }
    });
  }
};

// Covers a block with body(strip), in vectors of up to N lanes.
template <bool ChannelsLast, int N, class Body>
HPKERN_INLINE void for_each_strip(const Block& block, Body body) {
  const int64_t sample = block.sample, chunk = block.chunk, end = block.voxel_end;
  if constexpr (ChannelsLast) {
    for (int64_t voxel = block.voxel_begin; voxel < end; voxel += kStripVoxels) {
      const int64_t count = std::min(kStripVoxels, end - voxel);
      simd::for_each_vector<N>(block.channel_begin, block.channel_end,
                               [&]<int Width>(int64_t channel) HPKERN_INLINE_LAMBDA {
                                 body(Strip<true, Width>{sample, chunk, channel, voxel, count});
                               });
    }
  } else {
    const int64_t channel = block.channel_begin, begin = block.voxel_begin;
    const int64_t vectors = (end - begin) / N, rest = (end - begin) % N;
    if (vectors) body(Strip<false, N>{sample, chunk, channel, begin, vectors});
    if (rest) body(Strip<false, 1>{sample, chunk, channel, end - rest, rest});
  }
}

// Calls body.operator()<T, ChannelsLast>().
template <class Body>
void dispatch(DType dtype, bool channels_last, Body body) {
  dispatch_float(dtype, [&]<class T>() {
    if (channels_last) return body.template operator()<T, true>();
    body.template operator()<T, false>();
  });
}

}  // namespace hpkern::norm
