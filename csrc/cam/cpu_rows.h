// Resizes a raw map one row at a time: along z at the source's width, then along x. What is left
// for each output is an interpolation between two such rows, which stay in L1.
#pragma once

#include <algorithm>
#include <vector>

#include "cam/math.h"
#include "common/simd.h"

namespace hpkern::cam {

// Every output column's tap, padded to whole vectors.
template <class R>
struct Columns {
  static constexpr int kLanes = simd::kLanes<R>;
  using Index = std::conditional_t<sizeof(R) == 4, int32_t, int64_t>;

  std::vector<Index> cells;
  std::vector<R> weights;

  explicit Columns(Axis x) : cells(ceil_div(x.target, kLanes) * kLanes), weights(cells.size()) {
    const R unit = x.unit<R>();
    for (int column = 0; column < int(cells.size()); ++column) {
      const int output = std::min(column, x.target - 1);
      cells[column] = x.cell_of(output);
      weights[column] = x.weight(output, cells[column], unit);
    }
  }
};

template <class R>
class Rows {
  static constexpr int kLanes = simd::kLanes<R>;
  using Vector = simd::Vec<R>;
  using Indices = simd::Vec<typename Columns<R>::Index>;

 public:
  Rows(const Resize& resize, const Columns<R>& columns)
      : resize_(resize),
        columns_(columns),
        padded_width_(columns.cells.size()),
        storage_(2 * padded_width_ + resize.x.source + 2 + kLanes) {}

  void select(const R* source, int slice) {
    source_ = source;
    z_ = tap<R>(resize_.z, slice);
    cached_rows_[0] = cached_rows_[1] = -1;
  }

  // Source rows of the selected slice at the output's width, padded with their last value.
  std::pair<const R*, const R*> around(int cell) {
    return {row(resize_.y.lower(cell)), row(resize_.y.upper(cell))};
  }

 private:
  const R* row(int y) {
    R* resized = &storage_[y % 2 * padded_width_];
    if (std::exchange(cached_rows_[y % 2], y) != y) resize_row(y, resized);
    return resized;
  }

  void resize_row(int y, R* resized) {
    // The ends are repeated, so that cell c lies between original[c] and original[c + 1].
    R* original = &storage_[2 * padded_width_];
    const int width = resize_.x.source;
    const R* lower = source_ + (z_.lower * resize_.y.source + y) * width;
    const R* upper = source_ + (z_.upper * resize_.y.source + y) * width;
    const R weight = z_.lower == z_.upper ? 0 : z_.weight;
    const bool relu = resize_.relu;
    simd::for_each_vector<kLanes>(0, width, [&]<int N>(int64_t x) HPKERN_INLINE_LAMBDA {
      simd::store(original + 1 + x, lerp(rectify(simd::load<N>(lower + x), relu),
                                         rectify(simd::load<N>(upper + x), relu), weight));
    });
    original[0] = original[1];
    original[width + 1] = original[width];

    const auto* cells = columns_.cells.data();
    const R* weights = columns_.weights.data();
    if (resize_.x.target < width) {
      for (int x = 0, end = padded_width_; x < end; x += kLanes) {
        Vector before, after;
        for (int lane = 0; lane < kLanes; ++lane) {
          before[lane] = original[cells[x + lane]], after[lane] = original[cells[x + lane] + 1];
        }
        simd::store(resized + x, lerp(before, after, simd::load<kLanes>(weights + x)));
      }
      return;
    }
    // When enlarging, a vector of outputs draws on no more than a vector of cells.
    for (int x = 0, end = padded_width_; x < end; x += kLanes) {
      const Indices lanes = simd::read<Indices>(cells + x) - cells[x];
      simd::store(resized + x,
                  lerp(permute(original + cells[x], lanes), permute(original + cells[x] + 1, lanes),
                       simd::load<kLanes>(weights + x)));
    }
  }

  HPKERN_INLINE static Vector permute(const R* values, Indices lanes) {
    return simd::permute(simd::load<kLanes>(values), lanes);
  }

  const Resize resize_;
  const Columns<R>& columns_;
  const int padded_width_;
  std::vector<R> storage_;
  const R* source_;
  Tap<R> z_;
  int cached_rows_[2];  // the even and the odd source row in storage_
};

}  // namespace hpkern::cam
