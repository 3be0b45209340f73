// The maps of one pixel, in float32. V is a float on the GPU and a vector of them on the CPU;
// Math gives log2, exp2, reciprocal, abs, min, max and saturate (to [0, 1]) for it.
#pragma once

#include <cmath>

#include "common/tensor.h"

namespace hpkern::color {

inline constexpr float kLn2 = 0.69314718f, kLog2E = 1.44269504f;

// Adding this to a float of size below 2^22 rounds it to an integer, held in the low bits.
inline constexpr float kRounder = 0x1.8p23f;

// A colour x has the stain amounts -ln((x + offset) / white) * unmix; `mix` leads back.
struct StainSpace {
  float unmix[3][3], mix[3][3], offset, log2_white;
};

// What is stored of a colour y in [0, 1] as a float: y * scale + shift.
struct Scaling {
  float scale[3], shift[3];
};

template <class V>
struct Rgb {
  V at[3];

  HPKERN_INLINE V& operator[](int channel) { return at[channel]; }
  HPKERN_INLINE const V& operator[](int channel) const { return at[channel]; }
};

template <class V>
HPKERN_INLINE V dot(const Rgb<V>& x, const float (&row)[3]) {
  return x[0] * row[0] + x[1] * row[1] + x[2] * row[2];
}

template <class Math, class V>
HPKERN_INLINE Rgb<V> saturate(const Rgb<V>& x) {
  return {Math::saturate(x[0]), Math::saturate(x[1]), Math::saturate(x[2])};
}

template <class V>
HPKERN_INLINE Rgb<V> scale(Rgb<V> y, const Scaling& scaling) {
  for (int c = 0; c < 3; ++c) y[c] = y[c] * scaling.scale[c] + scaling.shift[c];
  return y;
}

// A set of colours with a soft boundary. Each of five planes gives a colour the depth
// (r, g, b, 1) . plane. The first two are alternatives, and the others must all hold. A colour is
// inside from the depth 1 on, and its weight falls to nothing at the depth 0.
struct Gamut {
  float planes[5][4];

  template <class Math, class V>
  HPKERN_INLINE V depth(const Rgb<V>& x) const {
    const V either = Math::max(depth_in(0, x), depth_in(1, x));
    return Math::min(Math::min(either, depth_in(2, x)), Math::min(depth_in(3, x), depth_in(4, x)));
  }

  // Moves x towards y by x's weight.
  template <class Math, class V>
  HPKERN_INLINE Rgb<V> blend(Rgb<V> x, const Rgb<V>& y) const {
    const V weight = Math::saturate(depth<Math>(x));
    for (int c = 0; c < 3; ++c) x[c] += weight * (y[c] - x[c]);
    return x;
  }

  template <class V>
  HPKERN_INLINE V depth_in(int k, const Rgb<V>& x) const {
    return planes[k][3] + x[0] * planes[k][0] + x[1] * planes[k][1] + x[2] * planes[k][2];
  }
};

// Each Batch below points at contiguous parameters, and its `of(image)` is that image's map.

// y = x + (x + offset) * expm1(d), where d = ln((x + offset) / white) * A + b. This is any map that
// is affine in optical density. Jitter has A = unmix * diag(alpha - 1) * mix and b = -beta * mix.
// A change of stains, which multiplies the densities by `matrix`, has A = matrix - I and b = 0.
struct LogAffineBatch {
  const float *alpha, *beta;  // (N, 3), or null if there is a `matrix`
  const float* matrix;        // (N, 3, 3), or null
  StainSpace space;

  struct Map {
    float matrix[3][3], bias[3], offset;

    template <class Math, class V>
    HPKERN_INLINE Rgb<V> logs(const Rgb<V>& x) const {
      return {Math::log2(x[0] + offset), Math::log2(x[1] + offset), Math::log2(x[2] + offset)};
    }

    // By how much a channel's x + offset is multiplied: exactly 1 if the parameters are neutral.
    template <class Math, class V>
    HPKERN_INLINE V factor(const Rgb<V>& log, int c) const {
      return Math::exp2(bias[c] + log[0] * matrix[0][c] + log[1] * matrix[1][c] +
                        log[2] * matrix[2][c]);
    }

    template <class V>
    HPKERN_INLINE V unclipped(V x, V factor) const {
      return x + (x + offset) * (factor - 1.0f);
    }

    template <class Math, class V>
    HPKERN_INLINE Rgb<V> apply(const Rgb<V>& x) const {
      return apply<Math>(x, logs<Math>(x));
    }

    template <class Math, class V>
    HPKERN_INLINE Rgb<V> apply(const Rgb<V>& x, const Rgb<V>& log) const {
      return {Math::saturate(unclipped(x[0], factor<Math>(log, 0))),
              Math::saturate(unclipped(x[1], factor<Math>(log, 1))),
              Math::saturate(unclipped(x[2], factor<Math>(log, 2)))};
    }
  };

  HPKERN_INLINE Map of(int64_t image) const {
    Map map = {{}, {}, space.offset};
    if (matrix) {
      for (int i = 0; i < 9; ++i) map.matrix[i / 3][i % 3] = matrix[9 * image + i];
      for (int i = 0; i < 3; ++i) map.matrix[i][i] -= 1;
    } else {
      for (int stain = 0; stain < 3; ++stain) {
        const float gain = alpha[3 * image + stain] - 1, shift = beta[3 * image + stain] * kLog2E;
        for (int c = 0; c < 3; ++c) {
          map.bias[c] -= shift * space.mix[stain][c];
          for (int i = 0; i < 3; ++i) {
            map.matrix[i][c] += space.unmix[i][stain] * gain * space.mix[stain][c];
          }
        }
      }
    }
    for (int c = 0; c < 3; ++c) {
      map.bias[c] -= space.log2_white * (map.matrix[0][c] + map.matrix[1][c] + map.matrix[2][c]);
    }
    return map;
  }
};

// The same map, whose change is first limited to clip(slope * (level - green), 0, max_change) and
// then weighted by the colour's place in a gamut. Its result has the images' dtype.
struct BoundedBatch {
  LogAffineBatch unbounded;
  const float* bound;   // (N, 3): level, slope, max_change
  const Gamut* gamuts;  // (N)

  struct Limits {
    float level, slope, max_change;
    Gamut gamut;

    template <class Math, class V>
    HPKERN_INLINE Rgb<V> apply(const Rgb<V>& x, Rgb<V> y) const {
      const V limit = Math::min(Math::saturate(slope * (level - x[1])), V{} + max_change);
      for (int c = 0; c < 3; ++c) y[c] = Math::min(Math::max(y[c], x[c] - limit), x[c] + limit);
      return gamut.blend<Math>(x, y);
    }
  };

  struct Map {
    LogAffineBatch::Map unbounded;
    Limits limits;

    template <class Math, class V>
    HPKERN_INLINE Rgb<V> apply(const Rgb<V>& x) const {
      return limits.apply<Math>(x, unbounded.apply<Math>(x));
    }
  };

  HPKERN_INLINE Map of(int64_t image) const {
    const float* own = bound + 3 * image;
    return {unbounded.of(image), {own[0], own[1], own[2], gamuts[image]}};
  }
};

// Returns the gradient of a pixel as it was stored, and adds alpha's and beta's to `sums`.
template <class Math, class V>
HPKERN_INLINE Rgb<V> log_affine_gradient(const LogAffineBatch::Map& map, const StainSpace& space,
                                         const Scaling& scaling, const Rgb<V>& stored,
                                         const Rgb<V>& grad_out, V (&sums)[6]) {
  const Rgb<V> x = saturate<Math>(stored);
  const Rgb<V> log = map.logs<Math>(x);
  Rgb<V> direct, grad_exponent, log_ratio, grad;
  for (int c = 0; c < 3; ++c) {
    const V factor = map.factor<Math>(log, c), y = map.unclipped(x[c], factor);
    direct[c] = Math::saturate(y) == y ? grad_out[c] * scaling.scale[c] * factor : V{};
    grad_exponent[c] = direct[c] * (x[c] + map.offset);
    log_ratio[c] = (log[c] - space.log2_white) * kLn2;
  }
  for (int i = 0; i < 3; ++i) {
    const V grad_stain = dot(grad_exponent, space.mix[i]);
    sums[i] +=
        grad_stain * dot(log_ratio, {space.unmix[0][i], space.unmix[1][i], space.unmix[2][i]});
    sums[3 + i] -= grad_stain;
    const V through_log = dot(grad_exponent, map.matrix[i]) * Math::reciprocal(x[i] + map.offset);
    grad[i] = x[i] == stored[i] ? direct[i] + through_log : V{};
  }
  return grad;
}

struct HsvBatch {
  const float *hue, *saturation;  // (N)

  struct Map {
    float hue_shift, gain, damping;  // H' = H + hue_shift, S' = S * (gain - damping * S)

    template <class Math, class V>
    HPKERN_INLINE Rgb<V> apply(const Rgb<V>& x) const {
      constexpr float kTiny = 1e-30f;  // so that greys divide zero by something
      const auto &r = x[0], &g = x[1], &b = x[2];
      const V value = Math::max(Math::max(r, g), b), chroma = value - Math::min(Math::min(r, g), b);
      const V difference = value == r ? g - b : value == g ? b - r : r - g;
      const V sector = value == r ? V{} : value == g ? V{} + 1.0f / 3 : V{} + 2.0f / 3;
      const V hue = difference * Math::reciprocal(6.0f * chroma + kTiny) + (sector + hue_shift);
      const V angle = 6.0f * (hue - (hue + kRounder - kRounder));  // red is 0, cyan +-3
      const V saturation = chroma * Math::reciprocal(value + kTiny);
      const V new_chroma = value * Math::saturate(saturation * (gain - damping * saturation));
      return {value - new_chroma * Math::saturate(Math::abs(angle) - 1.0f),
              value - new_chroma * Math::saturate(2.0f - Math::abs(angle + 1.0f)),
              value - new_chroma * Math::saturate(2.0f - Math::abs(angle - 1.0f))};
    }
  };

  HPKERN_INLINE Map of(int64_t image) const {
    const float change = saturation[image];
    return {hue[image] - floorf(hue[image]), 1 + change, change > 0 ? change : 0};
  }
};

}  // namespace hpkern::color
