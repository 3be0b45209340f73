// The CPU's covariance: a tile's centred lines are staged in the L1 cache, and multiplied in
// groups. Rotating a line within its blocks pairs each of its taps with each of another line's.
#pragma once

#include "bpca/pass.h"

namespace hpkern::bpca {

// The sums of d and of d dᵀ over a run, where d is a block less a shift.
template <class R>
class Products {
 public:
  // With `is_dense`, strips that fill little of a vector are packed together.
  Products(const Packing<R>& packing, bool is_dense)
      : packing_(packing),
        is_dense_(is_dense),
        group_size_(std::max(line_group_size(packing.lines), 2)),
        lines_(ceil_div(packing.lines, group_size_) * group_size_),
        staged_(lines_ * kPitch / kLanes<R>),
        products_(packing.width * triangle(lines_)),
        sums_(lines_) {}

  void clear() {
    std::fill(products_.begin(), products_.end(), Vec<R>{});
    std::fill(sums_.begin(), sums_.end(), Vec<R>{});
  }

  // What to call with each strip of a group of lines and its d, which is zero in lanes without a
  // block.
  template <int Lines>
  HPKERN_INLINE auto stager(int line) {
    return [target = staged(line), least = is_dense_ ? 0 : kLanes<R>](
               Strip<R> strip, const Vec<R>(&d)[Lines]) mutable {
      for (int i = 0; i < Lines; ++i) simd::store(target + i * kPitch, d[i]);
      target += std::max(strip.map.lanes, least);
    };
  }

  void add_staged(const Tile<R>& tile) {
    step_ = is_dense_ ? packing_.capacity * packing_.width : kLanes<R>;
    end_ = is_dense_ ? tile.blocks * packing_.width : tile.strips * kLanes<R>;
    for (int line = 0; is_dense_ && line < packing_.lines; ++line)
      simd::store(staged(line) + end_, Vec<R>{});
    group_size_ == 2 ? add_groups<2>() : group_size_ == 3 ? add_groups<3>() : add_groups<4>();
  }

  double sum(int line, int tap) const { return packing_.total(sums_[line], tap); }

  // Of a line's tap with the tap `by` further on in a line that is no later.
  double product(int line, int tap, int other_line, int by) const {
    return packing_.total(products_[by * triangle(lines_) + triangle(line) + other_line], tap);
  }

 private:
  static constexpr int kPitch =
      (kTileStrips + 1) * kLanes<R>;  // a dense line ends in a zero vector

  static int triangle(int side) { return side * (side + 1) / 2; }
  R* staged(int line) { return reinterpret_cast<R*>(staged_.data()) + line * kPitch; }

  template <int GroupSize>
  void add_groups() {
    constexpr int kRows =
        GroupSize == 4 && simd::kBytes < 64 ? 2 : GroupSize;  // what the registers hold
    const auto add_rotated = [&]<bool Rotates>(int by) {
      for (int group = 0; group < lines_; group += GroupSize) {
        add<GroupSize, GroupSize, true, Rotates>(group, group, by);
        for (int columns = 0; columns < group; columns += GroupSize) {
          for (int rows = group; rows < group + GroupSize; rows += kRows) {
            add<kRows, GroupSize, false, Rotates>(rows, columns, by);
          }
        }
      }
    };
    add_rotated.template operator()<false>(0);
    for (int by = 1; by < packing_.width; ++by) add_rotated.template operator()<true>(by);
  }

  template <int Rows, int Columns, bool Diagonal, bool Rotates>
  [[gnu::noinline]] void add(int row, int column, int by) {
    const R *const lefts = staged(row), *const rights = staged(column);
    Vec<R> products[Rows][Columns] = {}, sums[Rows] = {};
    for (int i = 0; i < end_; i += step_) {
      Vec<R> left[Rows];
      for (int a = 0; a < Rows; ++a) left[a] = simd::load<kLanes<R>>(lefts + a * kPitch + i);
      for (int b = 0; b < Columns; ++b) {
        Vec<R> right = Diagonal ? left[b % Rows] : simd::load<kLanes<R>>(rights + b * kPitch + i);
        if (Diagonal && !Rotates) sums[b % Rows] += right;
        if (Rotates) right = packing_.rotate(right, by);
        for (int a = Diagonal ? b : 0; a < Rows; ++a) products[a][b] += left[a] * right;
      }
    }
#pragma GCC unroll 4
    for (int a = 0; a < Rows; ++a) {
      Vec<R>* const totals = &products_[by * triangle(lines_) + triangle(row + a) + column];
#pragma GCC unroll 4
      for (int b = 0; b < (Diagonal ? a + 1 : Columns); ++b) totals[b] += products[a][b];
      if (Diagonal && !Rotates) sums_[row + a] += sums[a];
    }
  }

  const Packing<R>& packing_;
  const bool is_dense_;
  const int group_size_, lines_;  // lines past the last, up to a whole group, hold zeros
  int step_ = 0, end_ = 0;
  std::vector<Vec<R>> staged_, products_, sums_;
};

}  // namespace hpkern::bpca
