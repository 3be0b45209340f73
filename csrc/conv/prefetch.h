// The matrix products leave the memory bus idle, and packing does little but wait for it. So the
// products fetch, a few cache lines at a time, what packing will need next. On contiguous volumes
// of 32 channels this saves a tenth of a convolution's time (measured on an AMD Zen 3).
#pragma once

#include <vector>

#include "conv/layout.h"

namespace hpkern::conv {

class Prefetcher {
 public:
  void add(const Tensor& volume, const Box& box) {
    const Overlap inside(volume, box);
    if (inside.is_empty()) return;
    const bool dense_rows = has_dense_rows(volume);
    const int64_t row_stride = volume.stride[3];
    int64_t length = (inside.columns() - 1) * volume.stride[4] + (dense_rows ? 1 : inside.channels);
    int rows = inside.end_row - inside.first_row;
    if (row_stride <= length + kLine / 4) {  // The rows are close enough to be one range.
      length += (rows - 1) * row_stride;
      rows = 1;
    }

    for (int channel = 0; channel < (dense_rows ? inside.channels : 1); ++channel) {
      for (int plane = 0; plane < inside.end_plane - inside.first_plane; ++plane) {
        const float* first = inside.start(channel, inside.first_row) + plane * volume.stride[2];
        for (int row = 0; row < rows; ++row) {
          const auto begin = reinterpret_cast<uintptr_t>(first + row * row_stride);
          ranges_.push_back({begin & -kLine, begin + length * sizeof(float)});
          lines_ += ceil_div(ranges_.back().end - ranges_.back().begin, kLine);
        }
      }
    }
  }

  // Spreads what was added evenly over about this many calls of `step`.
  void spread_over(int64_t steps) {
    bytes_per_step_ = std::min(1 + lines_ / std::max<int64_t>(steps, 1), kMaxLinesPerStep) * kLine;
  }

  HPKERN_INLINE void step() {
    if (current_.begin >= current_.end) {
      if (next_ == ranges_.size()) return;
      current_ = ranges_[next_++];
    }
    const uintptr_t end = std::min(current_.begin + bytes_per_step_, current_.end);
    for (uintptr_t line = current_.begin; line < end; line += kLine) {
      __builtin_prefetch(reinterpret_cast<void*>(line), 0, 2);  // into L2
    }
    current_.begin = end;
  }

 private:
  struct Range {
    uintptr_t begin, end;
  };
  static constexpr int64_t kLine = 64, kMaxLinesPerStep = 24;

  std::vector<Range> ranges_;
  Range current_ = {};
  size_t next_ = 0;
  int64_t lines_ = 0, bytes_per_step_ = 0;
};

}  // namespace hpkern::conv
