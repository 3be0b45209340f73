// Under light jitter at the default density, the exponent is nearly the same for all colours. So
// polynomials of a lower order will do: 33 multiplications a pixel in place of 45, to within 1e-6.
#pragma once

#include <optional>

#include "color/cpu_math.h"

namespace hpkern::color {

class LowOrderMap {
 public:
  // The same map, if its exponent varies little enough.
  static std::optional<LowOrderMap> of(const LogAffineBatch::Map& map) {
    if (map.offset != 2) return {};
    LowOrderMap fast;
    for (int c = 0; c < 3; ++c) {
      float sum = 0, size = 0;
      for (int i = 0; i < 3; ++i) {
        fast.weights_[c][i] = kLogScale * map.matrix[i][c];
        sum += map.matrix[i][c], size += std::abs(map.matrix[i][c]);
      }
      const float middle = kLn2 * map.bias[c] + kMiddleLog * sum;
      if (!(size < 0.29f && std::abs(middle) < 0.5f)) return {};
      fast.bias_[c] = (kLn2 - kMiddleLog) * sum;

      // The Taylor series of expm1(middle + rest) for |rest| < 0.06. Its quadratic term is raised a
      // little, to make up for the missing quartic one.
      const float change = std::expm1(middle), factor = change + 1;
      const float cubic[] = {factor / 6, factor * 0.50012f, factor, change};
      std::copy_n(cubic, 4, fast.cubic_[c]);
    }
    return fast;
  }

  HPKERN_INLINE Rgb<Floats> apply(Rgb<Floats> x) const {
    const Rgb<Floats> log = {scaled_log(x[0]), scaled_log(x[1]), scaled_log(x[2])};
    for (int c = 0; c < 3; ++c) {
      Floats rest = Floats{} + bias_[c];
      for (int i = 0; i < 3; ++i) rest += log[i] * weights_[c][i];
      x[c] = Math::saturate(x[c] + (x[c] + 2.0f) * polynomial(rest, cubic_[c]));
    }
    return x;
  }

 private:
  // ln(x + 2) = ln 2 + kLogScale * scaled_log(x) to 1e-6, and lies within 0.203 of kMiddleLog.
  static constexpr float kLogScale = 0.00215465544f, kMiddleLog = 0.89587973f;

  static HPKERN_INLINE Floats scaled_log(Floats x) {
    return x * polynomial(x, {1.0f, -5.59343109f, 18.5816325f, -57.849529f, 232.042249f});
  }

  float weights_[3][3], bias_[3], cubic_[3][4];  // by channel of the result
};

}  // namespace hpkern::color
