// Moving a tile's scores between a tensor of any type and strides, and an array in the L1 cache.
#pragma once

#include "bpca/tile.h"

namespace hpkern::bpca {

template <class R>
class Scores {
 public:
  Scores(const Tensor& tensor, int max_blocks)
      : data_(tensor.data),
        dtype_(tensor.dtype),
        sample_stride_(tensor.stride[0]),
        values_(tensor ? max_blocks + kLanes<R> : 0) {
    if (tensor && (dtype_ == DType::kFloat64) != std::is_same_v<R, double>) {
      throw std::invalid_argument("float64 tensors cannot be mixed with others");
    }
    // Axes that continue one another are merged, for longer rows.
    for (int axis = 4, filled = 0; axis >= 1; --axis) {
      if (tensor.size[axis] <= 1) continue;
      if (filled && tensor.stride[axis] == size_[filled - 1] * stride_[filled - 1]) {
        size_[filled - 1] *= tensor.size[axis];
      } else {
        size_[filled] = tensor.size[axis];
        stride_[filled++] = tensor.stride[axis];
      }
    }
  }

  explicit operator bool() const { return data_; }
  R* values() { return values_.data(); }
  void read(const Tile<R>& tile) { move<false>(tile); }
  void write(const Tile<R>& tile) { move<true>(tile); }

 private:
  template <bool Writes>
  [[gnu::noinline]] void move(const Tile<R>& tile) {
    for (int done = 0, count; done < tile.blocks; done += count) {
      int64_t at = tile.sample * sample_stride_, rest = tile.first_block + done;
      count = std::min<int64_t>(size_[0] - rest % size_[0], tile.blocks - done);
      for (int axis = 0; rest; rest /= size_[axis++]) at += rest % size_[axis] * stride_[axis];
      dispatch_float(dtype_, [&]<class T>() {
        if constexpr (std::is_same_v<Real<T>, R>) {
          move_row<Writes>(static_cast<T*>(data_) + at, stride_[0], values() + done, count);
        }
      });
    }
  }

  template <bool Writes, class T>
  static void move_row(T* stored, int64_t step, R* values, int count) {
    const auto move = [=]<int N>(int64_t i) HPKERN_INLINE_LAMBDA {
      if (N == kLanes<R>) prefetch(stored, i + count);  // where the next tile's probably are
      if constexpr (Writes) {
        simd::store(stored + i * step, simd::load<N>(values + i));
      } else {
        simd::store(values + i, simd::load<N>(stored + i * step));
      }
    };
    if (step == 1) return simd::for_each_vector<kLanes<R>>(0, count, move);
    if (step == 0 && !Writes) return std::fill(values, values + count, simd::load<1>(stored)[0]);
    simd::for_each_vector<1>(0, count, move);
  }

  void* data_;
  DType dtype_;
  int64_t sample_stride_, size_[4] = {1, 1, 1, 1}, stride_[4] = {1, 0, 0, 0};  // innermost first
  std::vector<R> values_;
};

}  // namespace hpkern::bpca
