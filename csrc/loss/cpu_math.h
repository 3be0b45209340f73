// The softmax's exponential and logarithm, on vectors. In float32 both are accurate to about 2e-7.
#pragma once

#include <cmath>
#include <numbers>

#include "common/simd.h"

namespace hpkern::loss {

// For x <= 0 or NaN. Below e^-40 it gives 0, so that no square of a probability is subnormal.
HPKERN_INLINE simd::Vec<float> exp(simd::Vec<float> x) {
  constexpr float kLog2E = std::numbers::log2e_v<float>;
  // Adding this rounds to a whole number, whose biased exponent is then in the lowest bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const auto rounded = x * kLog2E + kRounder;
  const auto f = x * kLog2E - (rounded - kRounder);
  const auto high = (f * 0.00132647273f + 0.00967151305f) * f + 0.0555073375f;
  const auto two_to_f = ((high * f + 0.240222421f) * f + 0.693146978f) * f + 1;
  const auto two_to_whole = simd::bit_cast<float>(simd::bit_cast<uint32_t>(rounded) << 23);
  return x < -40 ? simd::Vec<float>{} : two_to_f * two_to_whole;
}

// For finite x >= 1. It keeps its relative accuracy near 1, where a confident prediction puts x.
HPKERN_INLINE simd::Vec<float> log(simd::Vec<float> x) {
  constexpr uint32_t kRootOfHalf = 0x3f3504f3;
  const auto exponent = simd::bit_cast<int32_t>(simd::bit_cast<uint32_t>(x) - kRootOfHalf) >> 23;
  const auto mantissa = simd::bit_cast<float>(simd::bit_cast<uint32_t>(x) -
                                              (simd::bit_cast<uint32_t>(exponent) << 23));
  // log m = 2 atanh s, and |s| < 0.18 for m between the roots of 1/2 and 2.
  const auto s = (mantissa - 1) / (mantissa + 1), t = s * s;
  const auto series = (((t * (2.f / 9) + 2.f / 7) * t + 2.f / 5) * t + 2.f / 3) * t + 2;
  return simd::convert<float>(exponent) * std::numbers::ln2_v<float> + s * series;
}

inline simd::Vec<double> exp(simd::Vec<double> x) {
  for (int lane = 0; lane < simd::kLanes<double>; ++lane) x[lane] = std::exp(x[lane]);
  return x;
}

inline simd::Vec<double> log(simd::Vec<double> x) {
  for (int lane = 0; lane < simd::kLanes<double>; ++lane) x[lane] = std::log(x[lane]);
  return x;
}

}  // namespace hpkern::loss
