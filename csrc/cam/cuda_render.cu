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
  Bounds<R>* partials;  // (maps, chunks), or null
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

  // One thread's part of the bounds of one of `parts` parts of a map.
  __device__ Bounds<R> search(int64_t map, unsigned part, unsigned parts) const {
    Bounds<R> bounds;
    const unsigned first = part * kThreads + threadIdx.x, step = parts * kThreads;
    for (unsigned index = first; index < unsigned(resize.source_size()); index += step) {
      const R value = rectify(__ldg(raw + map * resize.source_size() + index), resize.relu);
      bounds.merge({value, value == value ? value : kInfinity<R>});
    }
    if (resize.same_size()) {
      return {bounds.source_low, bounds.source_high, bounds.source_low, bounds.source_high};
    }
    const unsigned columns = resize.x.candidates(), rows = resize.y.candidates();
    for (unsigned index = first; index < resize.z.candidates() * rows * columns; index += step) {
      const auto z = tap<R>(resize.z, resize.z.candidate(index / columns / rows));
      const auto y = tap<R>(resize.y, resize.y.candidate(index / columns % rows));
      const auto x = tap<R>(resize.x, resize.x.candidate(index % columns));
      const R value = lerp(sample(map, z, y.lower, x), sample(map, z, y.upper, x), y.weight);
      bounds.merge({.low = value, .high = value});
    }
    return bounds;
  }

  // The whole block must call this.
  __device__ Stretch<R> stretch(int64_t map) const {
    if (!partials) return Stretch<R>(merge_in_block(search(map, 0, 1)));
    Bounds<R> bounds;
    for (int chunk = threadIdx.x; chunk < chunks; chunk += kThreads) {
      bounds.merge(partials[map * chunks + chunk]);
    }
    return Stretch<R>(merge_in_block(bounds));
  }

  // Once per kernel: nothing protects the shared memory from a second call.
  __device__ static Bounds<R> merge_in_block(Bounds<R> bounds) {
    const auto least = [](R a, R b) { return min(a, b); };
    const auto most = [](R a, R b) { return max(a, b); };
    __shared__ device::Pack<R, 4> of_warp[kThreads / device::kWarp];
    const device::Pack<R, 4> merged = {device::warp_reduce(bounds.source_low, least),
                                       device::warp_reduce(bounds.source_high, most),
                                       device::warp_reduce(bounds.low, least),
                                       device::warp_reduce(bounds.high, most)};
    if (threadIdx.x % device::kWarp == 0) of_warp[threadIdx.x / device::kWarp] = merged;
    __syncthreads();
    for (const auto each : of_warp) bounds.merge({each.at[0], each.at[1], each.at[2], each.at[3]});
    return bounds;
  }
};

template <class R>
__global__ void __launch_bounds__(kThreads) extrema_kernel(Maps<R> maps) {
  const auto bounds = Maps<R>::merge_in_block(
      maps.search(blockIdx.x / maps.chunks, blockIdx.x % maps.chunks, maps.chunks));
  if (threadIdx.x == 0) maps.partials[blockIdx.x] = bounds;
}

struct Tiling {
  unsigned quads;   // threads across a row
  unsigned runs;    // threads down a cell
  unsigned rows;    // of one run
  unsigned blocks;  // per map
  bool aligned;     // whether a thread's columns are neighbours, and move as one word

  __device__ int64_t map() const { return blockIdx.x / blocks; }
  __device__ int column_step() const { return aligned ? 1 : quads; }
};

// Calls write(line, x, values) for each of this thread's rows. Lines count through all slices.
template <class R, class Write>
__device__ __forceinline__ void for_each_row(const Maps<R>& maps, const Tiling& tiling,
                                             const Stretch<R>& stretch, Write write) {
  const Resize& resize = maps.resize;
  const unsigned cells = resize.y.cells();
  const unsigned item = blockIdx.x % tiling.blocks * kThreads + threadIdx.x;
  const unsigned quad = item % tiling.quads, run = item / tiling.quads % tiling.runs;
  const unsigned band = item / tiling.quads / tiling.runs;
  const int cell = band % cells, slice = band / cells;
  const int begin = resize.y.first_in(cell) + run * tiling.rows;
  const int end = min(resize.y.first_in(cell + 1), int(begin + tiling.rows));
  if (slice >= resize.z.target || begin >= end) return;

  const int first_column = tiling.aligned ? kColumns * quad : quad;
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
    for (int i = 0; i < kColumns; ++i) values[i] = stretch(lerp(top[i], bottom[i], weight));
    write(slice * resize.y.target + row, first_column, values);
  }
}

template <class R>
__global__ void __launch_bounds__(kThreads)
    render_kernel(Maps<R> maps, Tiling tiling, R* result, bool* blank, bool normalize) {
  const int64_t map = tiling.map();
  const Stretch<R> stretch = normalize ? maps.stretch(map) : Stretch<R>();
  if (blank && blockIdx.x % tiling.blocks == 0 && threadIdx.x == 0) blank[map] = stretch.blank();

  const int width = maps.resize.x.target;
  const int64_t size = maps.resize.target_size();
  result += map * size;
  if (maps.resize.same_size()) {
    const unsigned first = blockIdx.x % tiling.blocks * kThreads + threadIdx.x;
#pragma unroll 4
    for (unsigned index = first; index < size; index += tiling.blocks * kThreads) {
      result[index] = stretch(rectify(__ldg(maps.raw + map * size + index), maps.resize.relu));
    }
    return;
  }
  for_each_row(maps, tiling, stretch, [&](int line, int x, const R(&values)[kColumns]) {
    R* target = result + (line * width + x);
    if constexpr (sizeof(R) == 4) {
      if (tiling.aligned) {
        return device::store<kColumns>(target, {values[0], values[1], values[2], values[3]});
      }
    }
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      if (x + i * tiling.quads < unsigned(width)) target[i * tiling.quads] = values[i];
    }
  });
}

struct Pictures {
  const uint8_t *images, *table;
  uint8_t* overlays;
  int64_t image_stride, channel_stride, line_stride, column_stride;
  unsigned classes;
  float alpha;
};

template <class R, bool Interleaved>
__global__ void __launch_bounds__(kThreads)
    overlay_kernel(Maps<R> maps, Tiling tiling, Pictures pictures) {
  static_assert(kThreads == 256);
  __shared__ uint32_t colors[256];
  colors[threadIdx.x] = packed_color(pictures.table, threadIdx.x);
  const int64_t map = tiling.map(), pixels = maps.resize.target_size();
  const Stretch<R> stretch = maps.stretch(map);  // its barrier also publishes the colours

  const float alpha = stretch.finite() ? pictures.alpha : 0;
  // Takes byte `from` of the pixel and of the colour; the result is in the low byte.
  const auto blend = [&](uint32_t pixel, int from, uint32_t color, int channel) {
    const float below = __uint_as_float(__byte_perm(pixel, kIntegersBits, 0x7440 + from));
    const float above = __uint_as_float(__byte_perm(color, kIntegersBits, 0x7440 + channel));
    return __float_as_uint(fmaf(alpha, above - below, below));
  };
  const int width = maps.resize.x.target;
  const uint8_t* image = pictures.images + unsigned(map) / pictures.classes * pictures.image_stride;
  uint8_t* overlay = pictures.overlays + 3 * map * pixels;

  for_each_row(maps, tiling, stretch, [&](int line, int x, const R(&values)[kColumns]) {
    uint32_t color[kColumns];
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      color[i] = colors[__float_as_uint(fmaf(255, values[i], kIntegers)) & 255];
    }
    const uint8_t* source = image + line * pictures.line_stride + x * pictures.column_stride;
    uint8_t* target = overlay + int64_t{line * width + x} * (Interleaved ? 3 : 1);
    if (tiling.aligned) {
      uint32_t words[3];
#pragma unroll
      for (int word = 0; word < 3; ++word) {
        const int64_t offset = word * (Interleaved ? 4 : pictures.channel_stride);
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
      const int64_t step = i * tiling.quads;
      if (x + step >= width) break;
#pragma unroll
      for (int channel = 0; channel < 3; ++channel) {
        const uint8_t pixel =
            __ldg(source + step * pictures.column_stride + channel * pictures.channel_stride);
        target[Interleaved ? 3 * step + channel : step + channel * pixels] =
            blend(pixel, 0, color[i], channel);
      }
    }
  });
}

// Runs are as long as a cell, unless that would leave multiprocessors idle. On an H100, 256 threads
// for each did as well as any count up to 4096, from 1 to 1024 maps of 224 × 224.
Tiling choose_tiling(const Resize& resize, int64_t maps, bool aligned, int multiprocessors) {
  constexpr int64_t kThreadsPerMultiprocessor = 256, kShortestRun = 4;
  const int64_t quads = ceil_div(resize.x.target, kColumns);
  const int64_t threads = int64_t{resize.z.target} * resize.y.cells() * quads;
  const int64_t cell_rows = ceil_div(resize.y.target, resize.y.source);
  const int64_t runs =
      std::min(ceil_div(kThreadsPerMultiprocessor * multiprocessors, maps * threads),
               ceil_div(cell_rows, kShortestRun));
  return {unsigned(quads), unsigned(runs), unsigned(ceil_div(cell_rows, runs)),
          unsigned(ceil_div(threads * runs, kThreads)), aligned};
}

// Also starts the search for extrema, where the maps are large enough to have `partials`.
template <class R>
Maps<R> prepare(const Launch& launch, const Tensor& raw, const Tensor& partials,
                const Resize& resize) {
  const Maps<R> maps = {raw.as<R>(), partials.as<Bounds<R>>(), int(partials.size[1]), resize};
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
  const Pictures pictures = {images.as<uint8_t>(),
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
                          prepare<R>(launch, raw, partials, resize), tiling, pictures);
  });
}

}  // namespace hpkern::cam
