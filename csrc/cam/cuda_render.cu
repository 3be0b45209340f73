// A thread owns four columns of one slice, and a run of rows between two source rows. It resizes
// those two along z and x once; each output is then one interpolation and one store. The result is
// written once and never read: extrema come from the raw map, which every block searches for itself
// if it is small, and extrema_kernel searches in chunks otherwise.
#include <algorithm>

#include "cam/math.h"
#include "common/device.cuh"

namespace hpkern::cam {
namespace {

constexpr int kThreads = 256;
constexpr int kColumns = 4;

template <class R>
struct Maps {
  const R* raw;
  Extrema<R>* partials;  // (maps, chunks), or null
  int chunks;
  Resize resize;

  // Row `y` of the source, resized along z and x.
  __device__ R sample(int64_t map, Tap<R> z, int y, Tap<R> x) const {
    const R* source = raw + map * resize.source_size();
    const auto along_z = [&](int column) {
      const auto at = [&](int slice) {
        const int index = (slice * resize.y.source + y) * resize.x.source + column;
        return rectify(__ldg(source + index), resize.relu);
      };
      return z.lower == z.upper ? at(z.lower) : lerp(at(z.lower), at(z.upper), z.weight);
    };
    return lerp(along_z(x.lower), along_z(x.upper), x.weight);
  }

  // The extrema of this thread's samples, in part number `part` of a map split into `parts`.
  __device__ Extrema<R> search(int64_t map, unsigned part, unsigned parts) const {
    Extrema<R> extrema;
    const unsigned first = part * kThreads + threadIdx.x, step = parts * kThreads;
    for (unsigned index = first; index < unsigned(resize.source_size()); index += step) {
      const R value = __ldg(raw + map * resize.source_size() + index);
      const R rectified = rectify(value, resize.relu);
      extrema.merge({rectified, for_maximum(value, rectified, kInfinity<R>)});
    }
    if (resize.same_size()) {
      return {extrema.source_low, extrema.source_high, extrema.source_low, extrema.source_high};
    }
    const unsigned columns = resize.x.candidates(), rows = resize.y.candidates();
    for (unsigned index = first; index < resize.z.candidates() * rows * columns; index += step) {
      const auto z = tap<R>(resize.z, resize.z.candidate(index / columns / rows));
      const auto y = tap<R>(resize.y, resize.y.candidate(index / columns % rows));
      const auto x = tap<R>(resize.x, resize.x.candidate(index % columns));
      const R value = lerp(sample(map, z, y.lower, x), sample(map, z, y.upper, x), y.weight);
      extrema.merge({.low = value, .high = value});
    }
    return extrema;
  }

  // The whole block must call this.
  __device__ MinMax<R> min_max(int64_t map) const {
    if (!partials) return MinMax<R>(merge_in_block(search(map, 0, 1)));
    Extrema<R> extrema;
    for (int chunk = threadIdx.x; chunk < chunks; chunk += kThreads) {
      extrema.merge(partials[map * chunks + chunk]);
    }
    return MinMax<R>(merge_in_block(extrema));
  }

  // Once per kernel: nothing protects the shared memory from a second call.
  __device__ static Extrema<R> merge_in_block(Extrema<R> extrema) {
    const auto lowest = [](R a, R b) { return min(a, b); };
    const auto highest = [](R a, R b) { return max(a, b); };
    __shared__ device::Pack<R, 4> per_warp[kThreads / device::kWarp];
    const device::Pack<R, 4> merged = {device::warp_reduce(extrema.source_low, lowest),
                                       device::warp_reduce(extrema.source_high, highest),
                                       device::warp_reduce(extrema.low, lowest),
                                       device::warp_reduce(extrema.high, highest)};
    if (threadIdx.x % device::kWarp == 0) per_warp[threadIdx.x / device::kWarp] = merged;
    __syncthreads();
    for (const auto each : per_warp)
      extrema.merge({each.at[0], each.at[1], each.at[2], each.at[3]});
    return extrema;
  }
};

template <class R>
__global__ void __launch_bounds__(kThreads) extrema_kernel(Maps<R> maps) {
  const auto extrema = Maps<R>::merge_in_block(
      maps.search(blockIdx.x / maps.chunks, blockIdx.x % maps.chunks, maps.chunks));
  if (threadIdx.x == 0) maps.partials[blockIdx.x] = extrema;
}

struct Tiling {
  unsigned column_groups;  // threads across a row
  unsigned runs;           // threads down a cell
  unsigned rows;           // of one run
  unsigned blocks;         // per map
  bool aligned;            // whether a thread's columns are neighbours, and move as one word

  __device__ int64_t map() const { return blockIdx.x / blocks; }
  __device__ int column_step() const { return aligned ? 1 : column_groups; }
};

// Calls write(line, x, values) for each of this thread's rows. Lines count through all slices.
template <class R, class Write>
__device__ __forceinline__ void for_each_row(const Maps<R>& maps, const Tiling& tiling,
                                             const MinMax<R>& min_max, Write write) {
  const Resize& resize = maps.resize;
  const unsigned cells = resize.y.cells();
  const unsigned item = blockIdx.x % tiling.blocks * kThreads + threadIdx.x;
  const unsigned column_group = item % tiling.column_groups,
                 run = item / tiling.column_groups % tiling.runs;
  const unsigned band = item / tiling.column_groups / tiling.runs;
  const int cell = band % cells, slice = band / cells;
  const int begin = resize.y.first_in(cell) + run * tiling.rows;
  const int end = min(resize.y.first_in(cell + 1), int(begin + tiling.rows));
  if (slice >= resize.z.target || begin >= end) return;

  const int first_column = tiling.aligned ? kColumns * column_group : column_group;
  const auto z = tap<R>(resize.z, slice);
  R top[kColumns], bottom[kColumns];
#pragma unroll
  for (int i = 0; i < kColumns; ++i) {
    const int column = min(first_column + i * tiling.column_step(), resize.x.target - 1);
    const auto x = tap<R>(resize.x, column);
    top[i] = maps.sample(tiling.map(), z, resize.y.lower(cell), x);
    bottom[i] = maps.sample(tiling.map(), z, resize.y.upper(cell), x);
  }
  const R unit = resize.y.template unit<R>();
  for (int row = begin; row < end; ++row) {
    const R weight = resize.y.weight(row, cell, unit);
    R values[kColumns];
#pragma unroll
    for (int i = 0; i < kColumns; ++i) values[i] = min_max(lerp(top[i], bottom[i], weight));
    write(slice * resize.y.target + row, first_column, values);
  }
}

template <class R>
__global__ void __launch_bounds__(kThreads)
    render_kernel(Maps<R> maps, Tiling tiling, R* result, bool* blank, bool normalize) {
  const int64_t map = tiling.map();
  const MinMax<R> min_max = normalize ? maps.min_max(map) : MinMax<R>();
  if (blank && blockIdx.x % tiling.blocks == 0 && threadIdx.x == 0) blank[map] = min_max.is_blank();

  const int width = maps.resize.x.target;
  const int64_t size = maps.resize.target_size();
  result += map * size;
  if (maps.resize.same_size()) {
    const unsigned first = blockIdx.x % tiling.blocks * kThreads + threadIdx.x;
#pragma unroll 4
    for (unsigned index = first; index < size; index += tiling.blocks * kThreads) {
      result[index] = min_max(rectify(__ldg(maps.raw + map * size + index), maps.resize.relu));
    }
    return;
  }
  for_each_row(maps, tiling, min_max, [&](int line, int x, const R(&values)[kColumns]) {
    R* target = result + (line * width + x);
    if constexpr (sizeof(R) == 4) {
      if (tiling.aligned) {
        return device::store<kColumns>(target, {values[0], values[1], values[2], values[3]});
      }
    }
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      if (x + i * tiling.column_groups < unsigned(width))
        target[i * tiling.column_groups] = values[i];
    }
  });
}

struct OverlayArguments {
  const uint8_t *images, *table;
  uint8_t* overlays;
  int64_t image_stride, channel_stride, line_stride, column_stride;
  unsigned classes;
  float alpha;
};

template <class R, bool Interleaved>
__global__ void __launch_bounds__(kThreads)
    overlay_kernel(Maps<R> maps, Tiling tiling, OverlayArguments arguments) {
  static_assert(kThreads == 256);
  __shared__ uint32_t colors[256];
  colors[threadIdx.x] = packed_color(arguments.table, threadIdx.x);
  const int64_t map = tiling.map(), pixels = maps.resize.target_size();
  const MinMax<R> min_max = maps.min_max(map);  // its barrier also publishes the colours

  const float alpha = min_max.is_finite() ? arguments.alpha : 0;
  // Takes byte `from` of the pixel and of the colour; the result is in the low byte.
  const auto blend = [&](uint32_t pixel, int from, uint32_t color, int channel) {
    const float below = __uint_as_float(__byte_perm(pixel, kRoundingBiasBits, 0x7440 + from));
    const float above = __uint_as_float(__byte_perm(color, kRoundingBiasBits, 0x7440 + channel));
    return __float_as_uint(fmaf(alpha, above - below, below));
  };
  const int width = maps.resize.x.target;
  const uint8_t* image =
      arguments.images + unsigned(map) / arguments.classes * arguments.image_stride;
  uint8_t* overlay = arguments.overlays + 3 * map * pixels;

  for_each_row(maps, tiling, min_max, [&](int line, int x, const R(&values)[kColumns]) {
    uint32_t color[kColumns];
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      color[i] = colors[__float_as_uint(fmaf(255, values[i], kRoundingBias)) & 255];
    }
    const uint8_t* source = image + line * arguments.line_stride + x * arguments.column_stride;
    uint8_t* target = overlay + int64_t{line * width + x} * (Interleaved ? 3 : 1);
    if (tiling.aligned) {
      uint32_t words[3];
#pragma unroll
      for (int word = 0; word < 3; ++word) {
        const int64_t offset = word * (Interleaved ? 4 : arguments.channel_stride);
        words[word] = __ldg(reinterpret_cast<const uint32_t*>(source + offset));
      }
#pragma unroll
      for (int word = 0; word < 3; ++word) {
        const auto byte = [&](int i) {
          return Interleaved ? blend(words[word], i, color[(4 * word + i) / 3], (4 * word + i) % 3)
                             : blend(words[word], i, color[i], word);
        };
        *reinterpret_cast<uint32_t*>(target + word * (Interleaved ? 4 : pixels)) = __byte_perm(
            __byte_perm(byte(0), byte(1), 0x40), __byte_perm(byte(2), byte(3), 0x40), 0x5410);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const int64_t step = i * tiling.column_groups;
      if (x + step >= width) break;
#pragma unroll
      for (int channel = 0; channel < 3; ++channel) {
        const uint8_t pixel =
            __ldg(source + step * arguments.column_stride + channel * arguments.channel_stride);
        target[Interleaved ? 3 * step + channel : step + channel * pixels] =
            blend(pixel, 0, color[i], channel);
      }
    }
  });
}

// A thread takes all rows of a cell, unless that would leave multiprocessors idle. On an H100, 256
// threads per multiprocessor did as well as any count up to 4096, for 1 to 1024 maps of 224 × 224.
Tiling choose_tiling(const Resize& resize, int64_t maps, bool aligned, int multiprocessors) {
  constexpr int64_t kThreadsPerMultiprocessor = 256, kShortestRun = 4;
  const int64_t column_groups = ceil_div(resize.x.target, kColumns);
  const int64_t threads = int64_t{resize.z.target} * resize.y.cells() * column_groups;
  const int64_t cell_rows = ceil_div(resize.y.target, resize.y.source);
  const int64_t runs =
      std::min(ceil_div(kThreadsPerMultiprocessor * multiprocessors, maps * threads),
               ceil_div(cell_rows, kShortestRun));
  return {unsigned(column_groups), unsigned(runs), unsigned(ceil_div(cell_rows, runs)),
          unsigned(ceil_div(threads * runs, kThreads)), aligned};
}

// Also starts the search for extrema, where the maps are large enough to have `partials`.
template <class R>
Maps<R> prepare(const Launch& launch, const Tensor& raw, const Tensor& partials,
                const Resize& resize) {
  const Maps<R> maps = {raw.as<R>(), partials.as<Extrema<R>>(), int(partials.size[1]), resize};
  if (partials) {
    device::launch_kernel(extrema_kernel<R>, partials.size[0] * maps.chunks, kThreads, launch,
                          maps);
  }
  return maps;
}

}  // namespace

void render(const Launch& launch, const Tensor& raw, const Tensor& partials, const Tensor& maps,
            const Tensor& blank, bool relu, bool normalize) {
  dispatch_real(raw.dtype, [&]<class R>() {
    const Resize resize(raw, maps, relu);
    const int64_t count = raw.size[0] * raw.size[1];
    const bool aligned = sizeof(R) == 4 && resize.x.target % kColumns == 0;
    const Tiling tiling = choose_tiling(resize, count, aligned, launch.workers);
    device::launch_kernel(render_kernel<R>, count * tiling.blocks, kThreads, launch,
                          prepare<R>(launch, raw, partials, resize), tiling, maps.as<R>(),
                          blank.as<bool>(), normalize);
  });
}

void overlay(const Launch& launch, const Tensor& raw, const Tensor& partials, const Tensor& images,
             const Tensor& table, const Tensor& overlays, float alpha) {
  const Resize resize(raw, overlays, true);
  const int64_t count = raw.size[0] * raw.size[1], *stride = images.stride;
  const OverlayArguments arguments = {images.as<uint8_t>(),
                                      table.as<uint8_t>(),
                                      overlays.as<uint8_t>(),
                                      stride[0],
                                      stride[1],
                                      stride[2],
                                      stride[3],
                                      unsigned(raw.size[1]),
                                      alpha};
  const bool interleaved = overlays.stride[2] == 1;
  const bool same_layout =
      interleaved ? stride[1] == 1 && stride[3] == 3 : stride[1] % 4 == 0 && stride[3] == 1;
  const bool aligned =
      same_layout &&
      (reinterpret_cast<uintptr_t>(images.data) | stride[0] | stride[2] | resize.x.target) % 4 == 0;
  const Tiling tiling = choose_tiling(resize, count, aligned, launch.workers);
  dispatch_real(raw.dtype, [&]<class R>() {
    device::launch_kernel(interleaved ? overlay_kernel<R, true> : overlay_kernel<R, false>,
                          count * tiling.blocks, kThreads, launch,
                          prepare<R>(launch, raw, partials, resize), tiling, arguments);
  });
}

}  // namespace hpkern::cam
