// Where a vector of neighbouring output voxels reads a volume, and the eight voxels around each of
// those positions. Offsets within one channel are 32-bit; checks.py limits its size.
#pragma once

#include <algorithm>

#include "common/simd.h"
#include "spatial/kernels.h"

namespace hpkern::spatial {

using simd::Vec;

template <int N>
using Ints = Vec<int32_t, N>;

template <class Mask>
HPKERN_INLINE bool all(Mask mask) {
#ifdef __AVX2__
  if constexpr (sizeof mask == 32) return _mm256_movemask_epi8((__m256i)mask) == -1;
#endif
  return simd::reduce(mask, [](auto a, auto b) HPKERN_INLINE_LAMBDA { return a & b; });
}

template <class V, class Offsets>
HPKERN_INLINE V gather(const simd::Lane<V>* base, const Offsets& offsets) {
  return [&]<int... I>(std::integer_sequence<int, I...>) HPKERN_INLINE_LAMBDA {
    return V{base[offsets[I]]...};
  }(std::make_integer_sequence<int, simd::kWidth<V>>{});
}

// The spatial sizes of an (N, C, D, H, W) tensor.
struct Extent {
  int32_t size[3], stride[3];
  int64_t voxels;

  explicit Extent(const Tensor& tensor) : voxels(1) {
    for (int axis = 2; axis >= 0; --axis) {
      size[axis] = tensor.size[2 + axis];
      stride[axis] = voxels;
      voxels *= size[axis];
    }
  }
};

// One row of the output, which is numbered through all samples.
template <class R>
struct Row {
  int64_t sample;
  int64_t start;   // within a channel of the output
  int64_t voxels;  // in a channel of the output
  const R* field = nullptr;
  bool has_affine;
  R d, h, affine[3][4] = {};

  HPKERN_INLINE Row(const Tensor& fields, const Tensor& affines, const Extent& target, int64_t row)
      : voxels(target.voxels), has_affine(affines) {
    const int64_t rows = int64_t{target.size[0]} * target.size[1];
    sample = row / rows;
    const int32_t within = row % rows;
    start = int64_t{within} * target.size[2];
    d = within / target.size[1];
    h = within % target.size[1];
    if (fields) field = fields.as<R>() + 3 * sample * voxels + start;
    if (affines) std::memcpy(affine, affines.as<R>() + 12 * sample, sizeof affine);
  }

  // The positions of the N voxels from column w on.
  template <int N>
  HPKERN_INLINE void positions(int64_t w, Vec<R, N> (&position)[3]) const {
    using V = Vec<R, N>;
    V lanes = {};
    for (int lane = 0; lane < N; ++lane) lanes[lane] = lane;
    V x[3] = {V{} + d, V{} + h, lanes + R(w)};
    if (field) {
      for (int axis = 0; axis < 3; ++axis) x[axis] += simd::load<N>(field + axis * voxels + w);
    }
    for (int axis = 0; axis < 3; ++axis) {
      const R* a = affine[axis];
      position[axis] = has_affine ? a[3] + a[0] * x[0] + a[1] * x[1] + a[2] * x[2] : x[axis];
    }
  }
};

// Whether positions lie within `margin` of the outermost centres. The far limit itself is outside.
template <class V>
HPKERN_INLINE auto within(const V (&position)[3], const Extent& source, simd::Lane<V> margin) {
  const auto on_axis = [&](int axis) HPKERN_INLINE_LAMBDA {
    const simd::Lane<V> last = source.size[axis] - 1;
    return (position[axis] >= -margin) & (position[axis] < last + margin);
  };
  return on_axis(0) & on_axis(1) & on_axis(2);
}

// In each group of four lanes: the even or the odd ones of a vector, then those of another. This is
// one instruction on x86.
template <int N, int Odd>
constexpr int unzip(int lane) {
  return lane / 4 * 4 + lane % 2 * 2 + Odd + (lane % 4 < 2 ? 0 : N);
}

// The same pointer, of which the compiler knows nothing more. Otherwise GCC works out all of a
// vector's 32 addresses ahead of the loop over channels, and keeps them on the stack.
template <class T>
HPKERN_INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// Corners are numbered with the last axis fastest. Almost all cells are of this first kind, whose
// corners are all in the volume, and are read as four pairs of neighbours.
template <class R, int N>
struct InnerCells {
  using V = Vec<R, N>;
  V fraction[3];
  uint32_t first[N];  // the offset of corner 0

  HPKERN_INLINE InnerCells(const V (&position)[3], const Extent& source) {
    Ints<N> low[3];
    for (int axis = 0; axis < 3; ++axis) {
      low[axis] = simd::convert<int32_t>(position[axis]);
      fraction[axis] = position[axis] - simd::convert<R>(low[axis]);
    }
    const Ints<N> offset = low[0] * source.stride[0] + low[1] * source.stride[1] + low[2];
    simd::store(first, simd::bit_cast<uint32_t>(offset));
  }

  HPKERN_INLINE void read(const R* channel, const Extent& source, V (&corners)[8]) const {
    const uint32_t* offsets = opaque(first);
    // The next plane's rows come from memory, in an order too irregular for the processor to guess.
    const uintptr_t ahead =
        uintptr_t{offsets[0]} + source.stride[0] + uintptr_t{4} * source.stride[1];
    __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(channel) + ahead * sizeof(R)));
    simd::unrolled<4>([&]<int Pair>() HPKERN_INLINE_LAMBDA {
      const R* base = opaque(channel + Pair / 2 * source.stride[0] + Pair % 2 * source.stride[1]);
      if constexpr (std::is_same_v<R, float> && N >= 4) {
        constexpr std::make_integer_sequence<int, N / 2> lanes;
        const V a = pairs<0>(base, offsets, lanes), b = pairs<1>(base, offsets, lanes);
        corners[2 * Pair] = simd::shuffle<N, unzip<N, 0>>(a, b);
        corners[2 * Pair + 1] = simd::shuffle<N, unzip<N, 1>>(a, b);
      } else {
        corners[2 * Pair] = gather<V>(base, offsets);
        corners[2 * Pair + 1] = gather<V>(base + 1, offsets);
      }
    });
  }

  HPKERN_INLINE Ints<N> offset(int corner, const Extent& source) const {
    const int32_t step = (corner >> 2) * source.stride[0] + (corner >> 1 & 1) * source.stride[1];
    return simd::read<Ints<N>>(first) + step + (corner & 1);
  }

  HPKERN_INLINE V or_zero(V value, int) const { return value; }
  HPKERN_INLINE V or_outside(V value, R) const { return value; }

 private:
  // Two floats move as one double, which halves the loads. These are the pairs of the first or the
  // second half of each group of four lanes.
  template <int Half, int... I>
  HPKERN_INLINE static V pairs(const R* base, const uint32_t* offsets,
                               std::integer_sequence<int, I...>) {
    return reinterpret_cast<V>(
        Vec<double, N / 2>{simd::read<double>(base + offsets[I / 2 * 4 + 2 * Half + I % 2])...});
  }
};

// Cells anywhere, even at positions that are not finite. A corner outside the volume has the offset
// of the nearest voxel.
template <class R, int N>
struct OuterCells {
  using V = Vec<R, N>;
  using Mask = decltype(V{} < V{});
  V fraction[3];
  Ints<N> offsets[3][2];
  Mask counts[3][2];  // false where the padding makes that side's corners zero
  Mask inside;        // false where the padding is a constant

  HPKERN_INLINE OuterCells(const V (&position)[3], const Extent& source, Padding padding) {
    const Mask always = ~Mask{};
    inside = padding == Padding::kFill ? within(position, source, R(0.5)) : always;
    for (int axis = 0; axis < 3; ++axis) {
      const V least = V{} - 2, size = V{} + R(source.size[axis]);
      const V clamped = simd::min(size, simd::max(least, position[axis]));  // keeps a NaN
      const V truncated = simd::convert<R>(simd::convert<int32_t>(simd::max(clamped, least)));
      const V low = truncated > clamped ? truncated - 1 : truncated;
      fraction[axis] = clamped - low;
      for (int side = 0; side < 2; ++side) {
        const V index = low + R(side), nearest = simd::min(simd::max(index, V{}), size - 1);
        offsets[axis][side] = simd::convert<int32_t>(nearest) * source.stride[axis];
        counts[axis][side] = padding == Padding::kZeros ? index == nearest : always;
      }
    }
  }

  HPKERN_INLINE Ints<N> offset(int corner, const Extent&) const {
    return offsets[0][corner >> 2] + offsets[1][corner >> 1 & 1] + offsets[2][corner & 1];
  }

  // Zero where the padding makes that corner zero.
  HPKERN_INLINE V or_zero(V value, int corner) const {
    return counts[0][corner >> 2] & counts[1][corner >> 1 & 1] & counts[2][corner & 1] ? value
                                                                                       : V{};
  }

  HPKERN_INLINE void read(const R* channel, const Extent& source, V (&corners)[8]) const {
    simd::unrolled<8>([&]<int Corner>() HPKERN_INLINE_LAMBDA {
      uint32_t at[N];
      simd::store(at, simd::bit_cast<uint32_t>(offset(Corner, source)));
      const V values = gather<V>(opaque(channel), opaque(at));
      corners[Corner] = or_zero(values, Corner);
    });
  }

  HPKERN_INLINE V or_outside(V value, R outside) const { return inside ? value : V{} + outside; }
};

// Calls body(cells, w) for each vector of a row. The last vector may overlap the one before it.
template <class R, class Body>
HPKERN_INLINE void for_each_cells(const Row<R>& row, int64_t width, const Extent& source,
                                  Padding padding, Body body) {
  const auto cover = [&]<int N>() HPKERN_INLINE_LAMBDA {
    for (int64_t next = 0; next < width; next += N) {
      const int64_t w = std::min(next, width - N);
      Vec<R, N> position[3];
      row.template positions<N>(w, position);
      if (all(within(position, source, R(0)))) {
        body(InnerCells<R, N>(position, source), w);
      } else {
        body(OuterCells<R, N>(position, source, padding), w);
      }
    }
  };
  if (width >= simd::kLanes<R>) return cover.template operator()<simd::kLanes<R>>();
  cover.template operator()<1>();
}

}  // namespace hpkern::spatial
