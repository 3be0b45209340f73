// The elementary functions of math.h, on vectors.
#pragma once

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "color/tile.h"

namespace hpkern::color {

template <int N>
HPKERN_INLINE Floats polynomial(Floats x, const float (&from_highest)[N]) {
  Floats sum = x * from_highest[0] + from_highest[1];
  for (int i = 2; i < N; ++i) sum = sum * x + from_highest[i];
  return sum;
}

// The polynomials are accurate: the logarithms to 1e-7 (absolute), exp2 to 1e-7 (relative).
struct Math {
  // For positive, normal x.
  static HPKERN_INLINE Floats log2(Floats x) {
    constexpr int32_t kRootOfHalf = 0x3f3504f3;
    const auto bits = simd::bit_cast<int32_t>(x) - kRootOfHalf;
    const Floats f = simd::bit_cast<float>((bits & 0x7fffff) + kRootOfHalf) - 1.0f;
    return simd::convert<float>(bits >> 23) +
           f * polynomial(f, {-0.145744368f, 0.236890331f, -0.250069052f, 0.286707461f,
                              -0.360087216f, 0.480939448f, -0.721357167f, 1.44269478f});
  }

  // The default density's logarithm, for x in [0, 1], in less than half the instructions.
  static HPKERN_INLINE Floats log2_of_two_plus(Floats x) {
    return polynomial(x, {-0.00103873282f, 0.00622452935f, -0.0208925102f, 0.0595785864f,
                          -0.180251777f, 0.721342325f, 1.0f});
  }

  static HPKERN_INLINE Floats exp2(Floats x) {
    constexpr float kNearZero[] = {0.00132647273f, 0.00967151299f, 0.0555073358f,
                                   0.240222424f,   0.693147004f,   1.0f};
#ifdef __AVX512F__
    const Floats whole = _mm512_maskz_roundscale_ps(-1, x, _MM_FROUND_TO_NEAREST_INT);
    return _mm512_maskz_scalef_ps(-1, polynomial(x - whole, kNearZero), whole);
#else
    x = clamp(x, -64, 64);  // beyond this every colour is clipped alike
    const Floats rounded = x + kRounder;
    return (Floats)((Words)polynomial(x - (rounded - kRounder), kNearZero) +
                    ((Words)rounded << 23));
#endif
  }

  static HPKERN_INLINE Floats reciprocal(Floats x) { return 1.0f / x; }
  static HPKERN_INLINE Floats abs(Floats x) { return simd::abs(x); }
  static HPKERN_INLINE Floats min(Floats a, Floats b) { return simd::min(a, b); }
  static HPKERN_INLINE Floats max(Floats a, Floats b) { return simd::max(a, b); }
  static HPKERN_INLINE Floats saturate(Floats x) { return clamp(x, 0, 1); }

  // Given constant bounds, GCC turns the portable form into comparisons and blends.
  static HPKERN_INLINE Floats clamp(Floats x, float low, float high) {
#if defined(__AVX512F__)
    return _mm512_maskz_min_ps(-1, _mm512_maskz_max_ps(-1, x, _mm512_set1_ps(low)),
                               _mm512_set1_ps(high));
#elif defined(__AVX2__)
    return _mm256_min_ps(_mm256_max_ps(x, _mm256_set1_ps(low)), _mm256_set1_ps(high));
#elif defined(__SSE2__)
    return _mm_min_ps(_mm_max_ps(x, _mm_set1_ps(low)), _mm_set1_ps(high));
#else
    return min(max(x, Floats{} + low), Floats{} + high);
#endif
  }
};

}  // namespace hpkern::color
