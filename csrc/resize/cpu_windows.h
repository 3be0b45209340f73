// What both passes share. Their vectors lie along the last axis, whatever the layout.
#pragma once

#include <algorithm>
#include <limits>

#include "common/simd.h"

namespace hpkern::resize {

template <class R>
inline constexpr R kInfinity = std::numeric_limits<R>::infinity();
template <class R>
inline constexpr R kNoWinner = std::numeric_limits<R>::quiet_NaN();  // equals no other winner

// Reads a window: one vector of neighbouring columns. A row that is narrower than a vector repeats
// its last column.
template <class T>
class WindowReader {
 public:
  static constexpr int kLanes = simd::kLanes<Real<T>>;

  WindowReader(int64_t width, int64_t stride) : is_dense_(stride == 1 && width >= kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      offsets_[lane] = std::min<int64_t>(lane, width - 1) * stride;
    }
  }

  HPKERN_INLINE simd::Vec<Real<T>> operator()(const T* first) const {
    if (is_dense_) return simd::load<kLanes>(first);
    using Stored = std::conditional_t<std::is_floating_point_v<T>, T, uint16_t>;
    const auto gathered = [&]<int... I>(std::integer_sequence<int, I...>) HPKERN_INLINE_LAMBDA {
      return simd::Vec<Stored, kLanes>{simd::read<Stored>(first + offsets_[I])...};
    }(std::make_integer_sequence<int, kLanes>{});
    return simd::load<kLanes>(reinterpret_cast<const T*>(&gathered));
  }

 private:
  bool is_dense_;
  int64_t offsets_[kLanes];
};

// Where the window that holds `column` starts, so that it does not pass the end of the row.
template <class R>
int64_t window_start(int64_t column, int64_t width) {
  return std::clamp<int64_t>(width - simd::kLanes<R>, 0, column);
}

// Each lane's best class so far. Offer the classes from last to first, so that the first of equal
// scores, or of several NaNs, is the one that stays.
template <class R>
struct Best {
  simd::Vec<R> score = simd::broadcast<simd::kLanes<R>>(-kInfinity<R>), label = {};

  HPKERN_INLINE void offer(simd::Vec<R> other_score, simd::Vec<R> other_label) {
    const auto wins = (other_score >= score) | (other_score != other_score);
    score = wins ? other_score : score;
    label = wins ? other_label : label;
  }
};

}  // namespace hpkern::resize
