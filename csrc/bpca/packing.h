// How the CPU's vectors hold blocks.
//
// A block's taps along the innermost axis are a line: a 2×2×2 block has four lines of two taps. A
// strip is as many neighbouring blocks as one vector can hold a line of. With eight lanes:
//
//                    block 0   block 1   block 2   block 3
//     line 0, d0 h0 │ x0  x1  │ x2  x3  │ x4  x5  │ x6  x7  │   one load from memory
//     line 1, d0 h1 │ ..  ..  │ ..  ..  │ ..  ..  │ ..  ..  │   one load, a row further on
//     line 2, d1 h0 │ ..  ..  │ ..  ..  │ ..  ..  │ ..  ..  │   and so on
//     line 3, d1 h1 │ ..  ..  │ ..  ..  │ ..  ..  │ ..  ..  │
//     coefficients  │ v0  v1  │ v0  v1  │ v0  v1  │ v0  v1  │   for line 0; see `repeat`
//
// To project, each line is multiplied by its coefficients, the lines are added, and `collect` adds
// each block's lanes. So the volume's values are never shuffled; only the scores are.
//
// Where those taps do not fit in a vector, or would leave much of it empty, they are cut into
// several lines of equal width.
#pragma once

#include <algorithm>
#include <vector>

#include "bpca/kernels.h"
#include "bpca/math.h"
#include "common/simd.h"

namespace hpkern::bpca {

using simd::kLanes;
using simd::Vec;

template <class R>
using Indices = decltype(Vec<R>{} < Vec<R>{});

// Lines of two taps, the commonest, use fixed shuffles, which every instruction set does quickly.
constexpr int other_of_pair(int lane) { return lane ^ 1; }
constexpr int pair_of_lane(int lane) { return lane / 2; }

template <class R>
class Packing {
 public:
  // It ignores the strides, so a tensor's strides never change the order of a sum.
  explicit Packing(const Windows& x) {
    const Windows::Axis& axis = x.axes[3];
    width = line_width(axis, x.averages);
    cuts = axis.kernel / width;
    if (cuts > 1 && x.averages) throw std::invalid_argument("the window is too wide to average");
    lines = taps_of(x) / width;
    capacity = kLanes<R> / width;
    blocks = blocks_in_a_load(axis, width);

    for (int lane = 0, block = 0, tap = 0; lane < kLanes<R>; ++lane) {
      block_of_lane[lane] = block, tap_of_lane[lane] = tap;
      first_lanes_[lane] = lane < capacity ? lane * width : 0;
      if (++tap == width) tap = 0, ++block;
    }
    for (int by = 1; by < width; ++by) {
      const Indices<R> tap = tap_of_lane + by;
      rotations_[by] = (block_of_lane * width + (tap < width ? tap : tap - width)) % kLanes<R>;
    }
  }

  // Each lane gets the value of its block's tap that is `by` further on.
  HPKERN_INLINE Vec<R> rotate(Vec<R> values, int by) const {
    if (width == 2) return simd::shuffle<kLanes<R>, other_of_pair>(values, values);
    return simd::permute(values, rotations_[by]);
  }

  // Each lane gets the sum over its block's lanes.
  HPKERN_INLINE Vec<R> block_sums(Vec<R> values) const {
    if (width == 2) return values + rotate(values, 1);
    Vec<R> sums = values;
#pragma GCC unroll 1
    for (int by = 1; by < width; ++by) sums += rotate(values, by);
    return sums;
  }

  // Each lane gets its block's score. It reads a whole vector of them.
  HPKERN_INLINE Vec<R> spread(const R* scores) const {
    const Vec<R> values = simd::load<kLanes<R>>(scores);
    if (width == 2) return simd::shuffle<kLanes<R>, pair_of_lane>(values, values);
    return width == 1 ? values : simd::permute(values, block_of_lane);
  }

  // Stores each block's sum of its lanes, and up to a vector's worth of junk after them.
  HPKERN_INLINE void collect(R* scores, Vec<R> terms) const {
    constexpr int kHalf = kLanes<R> / 2;
    if (width == 2) {
      const auto left = simd::shuffle<kHalf, simd::progression<0, 2>>(terms, terms);
      return simd::store(scores,
                         left + simd::shuffle<kHalf, simd::progression<1, 2>>(terms, terms));
    }
    if (width == 1) return simd::store(scores, terms);
    const Vec<R> firsts = simd::permute(block_sums(terms), first_lanes_);
    simd::store(scores, simd::shuffle<kHalf, simd::progression<0, 1>>(firsts, firsts));
  }

  // Fills one vector for each line with a sample's coefficients.
  void repeat(const Coefficients& all, int64_t sample, std::vector<Vec<R>>& vectors) const {
    vectors.resize(lines);
    for (int line = 0; line < lines; ++line) {
      Vec<R> values = {};
      for (int tap = 0; tap < width; ++tap) {
        values = tap_of_lane == tap ? all.at<R>(sample, line * width + tap) : values;
      }
      vectors[line] = values;
    }
  }

  // The sum over the blocks, at one tap.
  double total(const Vec<R>& values, int tap) const {
    if (width == 1) return simd::sum(values);
    return simd::sum(((tap_of_lane == tap) & (block_of_lane < capacity)) ? values : 0);
  }

  int width, lines;
  int cuts;              // the lines that a block's taps along the innermost axis make
  int capacity, blocks;  // the blocks that a vector can hold, and that one load can bring
  Indices<R> block_of_lane, tap_of_lane;

 private:
  static int blocks_in_a_load(const Windows::Axis& axis, int width) {
    const int64_t spare = kLanes<R> - 1 - (width - 1) * axis.dilation;
    return spare < 0 ? 0 : std::min<int64_t>(spare / axis.step + 1, kLanes<R> / width);
  }

  static int line_width(const Windows::Axis& axis, bool averages) {
    int widest = std::min<int64_t>(axis.kernel, kLanes<R>);
    while (axis.kernel % widest || !blocks_in_a_load(axis, widest)) --widest;
    if (averages) return widest;
    // Lines of one tap need no shuffles, but they are slow where windows reach outside the row.
    const bool slides = axis.step == 1 && axis.padding == 0;
    const int filled = blocks_in_a_load(axis, widest) * widest;
    return slides || 2 * blocks_in_a_load(axis, 1) > 3 * filled ? 1 : widest;
  }

  Indices<R> first_lanes_, rotations_[kLanes<R>];
};

inline constexpr int kMaxGroupLines = 4;

// Lines are taken in groups, whose coefficients fit in the registers. This is the size of the next
// group. Nine lines go as 3 + 3 + 3, not 4 + 4 + 1.
inline int line_group_size(int left) {
  return left % 3 || left % 4 == 0 ? std::min(left, kMaxGroupLines) : 3;
}

// Calls body<Lines>(first line) for each group of lines.
template <class Body>
void for_each_line_group(int lines, Body body) {
  for (int line = 0; line < lines;) {
    const int count = line_group_size(lines - line);
    simd::unrolled<kMaxGroupLines>([&]<int I>() {
      if (count == I + 1) body.template operator()<I + 1>(line);
    });
    line += count;
  }
}

}  // namespace hpkern::bpca
