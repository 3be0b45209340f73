// The index arithmetic and formulas that the CPU and CUDA kernels share.
#pragma once

#include <limits>

#include "cam/kernels.h"

namespace hpkern::cam {

struct Strides {
  int64_t image, class_index, channel, position;
};

// The operands of weighted_sum. Weights have stride 0 along the axes that they lack.
struct Sum {
  int64_t images, classes, channels, positions;
  Strides features, weights;

  Sum(const Tensor& a, const Tensor& w, const Tensor& raw)
      : images(a.size[0]),
        classes(raw.size[1]),
        channels(a.size[1]),
        positions(a.size[2]),
        features{a.stride[0], 0, a.stride[1], a.stride[2]},
        weights(w.dims == 2 ? Strides{0, w.stride[0], w.stride[1], 0}
                            : Strides{w.stride[0], w.stride[1], w.stride[2], w.stride[3]}) {}

  HPKERN_INLINE bool channels_last() const {
    return features.channel == 1 && (features.position != 1 || positions == 1);
  }
};

// Linear resizing of one axis, in integers: float32 coordinates are off by 3e-5 at 256 → 1000.
// Cell c, from 0 to `source`, holds the outputs that lie between source samples c - 1 and c. The
// first and the last cell repeat an edge sample. For 2 → 8:
//
//   source samples        0         1
//   outputs           0 1 | 2 3 4 5 | 6 7
//   cell               0       1       2
//
// Python keeps source · target below 2^29, so nothing overflows.
struct Axis {
  int source, target;

  HPKERN_INLINE int cells() const { return source + 1; }
  HPKERN_INLINE int lower(int cell) const { return cell > 0 ? cell - 1 : 0; }
  HPKERN_INLINE int upper(int cell) const { return cell < source ? cell : source - 1; }

  // The source coordinate plus 1, in units of 1 / (2 · target).
  HPKERN_INLINE int coordinate(int output) const { return (2 * output + 1) * source + target; }
  HPKERN_INLINE int cell_of(int output) const {
    return unsigned(coordinate(output)) / unsigned(2 * target);
  }
  HPKERN_INLINE int first_in(int cell) const {
    if (cell == 0) return 0;
    if (cell > source) return target;
    return unsigned((2 * cell - 1) * target + source - 1) / unsigned(2 * source);
  }

  template <class R>
  HPKERN_INLINE R unit() const {
    return R(1) / R(2 * target);
  }
  template <class R>
  HPKERN_INLINE R weight(int output, int cell, R unit) const {
    return R(coordinate(output) - 2 * target * cell) * unit;
  }

  // A resized line is straight within each cell, so only the outputs next to a source sample are
  // candidates for its extrema. These give their number, and the output that each one is.
  HPKERN_INLINE int candidates() const { return 2 * source < target ? 2 * source : target; }
  HPKERN_INLINE int candidate(int index) const {
    return 2 * source < target ? first_in(index / 2 + 1) - 1 + index % 2 : index;
  }
};

// The two source samples that an output interpolates, and the weight of the upper one.
template <class R>
struct Tap {
  int lower, upper;
  R weight;
};

template <class R>
HPKERN_INLINE Tap<R> tap(Axis axis, int output) {
  const int cell = axis.cell_of(output);
  return {axis.lower(cell), axis.upper(cell), axis.weight(output, cell, axis.unit<R>())};
}

// How each raw map becomes a full-size one. A 2D map is one slice deep.
struct Resize {
  Axis z, y, x;
  bool relu;

  Resize(const Tensor& raw, const Tensor& result, bool relu) : relu(relu) {
    const auto axis = [&](int from_end) {
      return Axis{int(raw.size[raw.dims - from_end]), int(result.size[result.dims - from_end])};
    };
    z = raw.dims == 5 ? axis(3) : Axis{1, 1};
    y = axis(2);
    x = axis(1);
  }

  HPKERN_INLINE bool same_size() const {
    return z.source == z.target && y.source == y.target && x.source == x.target;
  }
  HPKERN_INLINE int source_size() const { return z.source * y.source * x.source; }
  HPKERN_INLINE int64_t target_size() const { return z.target * y.target * x.target; }
};

// These take scalars or SIMD vectors, and let NaN through.
template <class V>
HPKERN_INLINE V rectify(V value, bool relu) {
  return relu ? (value < 0 ? V{} : value) : value;
}

// Equal ends give exactly that value. Weight 0 ignores `upper`, even if it is not finite.
template <class V, class Weight>
HPKERN_INLINE V lerp(V lower, V upper, Weight weight) {
  return weight == 0 ? lower : lower + weight * (upper - lower);
}

template <class R>
inline constexpr R kInfinity = std::numeric_limits<R>::infinity();

// What a raw value counts as in the search for the source's maximum. NaN and minus infinity count
// as infinity, so that one test finds every map that is not finite, even behind a ReLU.
template <class V, class R>
HPKERN_INLINE V for_maximum(V raw, V rectified, R infinity) {
  return raw > -infinity ? rectified : V{} + infinity;
}

// Extrema before and after resizing.
template <class R>
struct Extrema {
  R source_low = kInfinity<R>, source_high = -kInfinity<R>;
  R low = kInfinity<R>, high = -kInfinity<R>;

  HPKERN_INLINE void merge(const Extrema& other) {
    if (other.source_low < source_low) source_low = other.source_low;
    if (other.source_high > source_high) source_high = other.source_high;
    if (other.low < low) low = other.low;
    if (other.high > high) high = other.high;
  }
};

// Min-max as one subtraction and one multiplication. The default changes nothing.
template <class R>
struct MinMax {
  R low = 0, scale = 1, floor = -kInfinity<R>, ceiling = kInfinity<R>;

  MinMax() = default;
  HPKERN_INLINE explicit MinMax(const Extrema<R>& extrema) : floor(0), ceiling(1) {
    if (!(extrema.source_high - extrema.source_low < kInfinity<R>)) {
      scale = std::numeric_limits<R>::quiet_NaN();
    } else if (is_flat(extrema.source_low, extrema.source_high) ||
               is_flat(extrema.low, extrema.high)) {
      scale = 0;
    } else {
      // Rounded up, so that the maximum is clamped to exactly 1.
      scale = (1 + std::numeric_limits<R>::epsilon()) / (extrema.high - extrema.low);
      low = extrema.low;
    }
  }

  HPKERN_INLINE bool is_blank() const { return scale == 0; }
  HPKERN_INLINE bool is_finite() const { return scale == scale; }

  template <class V>
  HPKERN_INLINE V operator()(V value) const {
    value = (value - low) * scale;
    value = floor > value ? floor : value;
    return ceiling < value ? ceiling : value;
  }

 private:
  HPKERN_INLINE static bool is_flat(R low, R high) {
    const R size = high > -low ? high : -low;
    return high - low <= R(1e-5) * size || high - low < std::numeric_limits<R>::min();
  }
};

// float32 has a spacing of 1 above 2^23, so adding that rounds a level to the nearest integer, ties
// to even, and leaves it in the low byte. No conversion instruction is needed either way.
inline constexpr float kRoundingBias = 0x1p23f;
inline constexpr uint32_t kRoundingBiasBits = 0x4b000000;

// Entry `level` of a (256, 3) table, with red in the low byte.
HPKERN_INLINE uint32_t packed_color(const uint8_t* table, int level) {
  return table[3 * level] | table[3 * level + 1] << 8 | table[3 * level + 2] << 16;
}

}  // namespace hpkern::cam
