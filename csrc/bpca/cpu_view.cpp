// Blocks that are a strided view: they lie inside the volume, and no two share a voxel.
#include <algorithm>

#include "bpca/tile.h"

namespace hpkern::bpca {
namespace {

template <class T>
class View final : public Blocks<Real<T>> {
 public:
  using R = Real<T>;

  explicit View(const Tensor& tensor)
      : data_(tensor.as<T>()), sample_stride_(tensor.stride[0]), last_(last_element(tensor)) {
    // Axes that continue one another are merged, for longer rows.
    int filled = 0;
    for (int axis = 4; axis >= 1; --axis) {
      if (tensor.size[axis] <= 1) continue;
      if (filled && tensor.stride[axis] == size_[filled - 1] * stride_[filled - 1]) {
        size_[filled - 1] *= tensor.size[axis];
      } else {
        size_[filled] = tensor.size[axis];
        stride_[filled++] = tensor.stride[axis];
      }
    }
    if (tensor.dims == 8 && tensor.stride[7] == 1 && stride_[0] == tensor.size[7]) {
      alternating_ = tensor.size[7];
    }
    offsets_.reserve(taps_of(tensor));
    for (int tap = 0; tap < taps_of(tensor); ++tap) offsets_.push_back(tap_offset(tensor, tap));
    for (const int64_t offset : offsets_) {
      const uintptr_t bytes = offset * sizeof(T);
      if (ahead_.count == 0 ||
          (ahead_.count < 4 && bytes - ahead_.streams[ahead_.count - 1] > kAhead)) {
        ahead_.streams[ahead_.count++] = bytes;
      }
    }
  }

  R first_block(int64_t sample, int tap) const override {
    return simd::load<1>(data_ + sample * sample_stride_ + offsets_[tap])[0];
  }

  void read(int64_t sample, int64_t first, int count, Tile<R>& tile) const override {
    tile.count = count;
    tile.ahead = ahead_;
    const int64_t step = stride_[0];
    if (alternating_ == 2) {
      read_alternating<2>(sample, first, tile);
    } else if (alternating_ == 3) {
      read_alternating<3>(sample, first, tile);
    } else if (alternating_ == 4) {
      read_alternating<4>(sample, first, tile);
    } else if (step == 1) {
      read_alternating<1>(sample, first, tile);
    } else if (step == 0) {
      visit<1>(sample, first, tile, 0, last_, []<int N>(T* source, R* row) HPKERN_INLINE_LAMBDA {
        simd::store(row, simd::load<1>(source)[0] - simd::Vec<R, N>{});
      });
    } else {
      visit<1>(sample, first, tile, step, last_,
               [=]<int N>(T* source, R* row) HPKERN_INLINE_LAMBDA {
                 T lanes[N];
                 for (int i = 0; i < N; ++i) lanes[i] = source[i * step];
                 simd::store(row, simd::load<N>(lanes));
               });
    }
  }

  void write(int64_t sample, int64_t first, Tile<R>& tile) const override {
    const int64_t step = stride_[0];
    if (alternating_ == 2) {
      write_alternating<2>(sample, first, tile);
    } else if (alternating_ == 3) {
      write_alternating<3>(sample, first, tile);
    } else if (alternating_ == 4) {
      write_alternating<4>(sample, first, tile);
    } else if (step == 1) {
      write_alternating<1>(sample, first, tile);
    } else {
      visit<1>(sample, first, tile, step, kNoOverrun,
               [=]<int N>(T* target, R* row) HPKERN_INLINE_LAMBDA {
                 T lanes[N];
                 simd::store(lanes, simd::load<N>(row));
                 for (int i = 0; i < N; ++i) target[i * step] = lanes[i];
               });
    }
  }

 private:
  // Apart from their callers, which would otherwise be too large to compile quickly.
  template <int Taps>
  [[gnu::noinline]] void read_alternating(int64_t sample, int64_t first, Tile<R>& tile) const {
    visit<Taps>(
        sample, first, tile, Taps, last_, []<int N>(T* source, R* row) HPKERN_INLINE_LAMBDA {
          simd::Vec<R, N> stored[Taps];
          simd::unrolled<Taps>(
              [&]<int I>() HPKERN_INLINE_LAMBDA { stored[I] = simd::load<N>(source + I * N); });
          simd::unrolled<Taps>([&]<int I>() HPKERN_INLINE_LAMBDA {
            simd::store(row + I * Tile<R>::kPitch, simd::every_nth<I>(stored));
          });
        });
  }

  template <int Taps>
  [[gnu::noinline]] void write_alternating(int64_t sample, int64_t first, Tile<R>& tile) const {
    visit<Taps>(sample, first, tile, Taps, kNoOverrun,
                []<int N>(T* target, R* row) HPKERN_INLINE_LAMBDA {
                  simd::Vec<R, N> taps[Taps];
                  simd::unrolled<Taps>([&]<int I>() HPKERN_INLINE_LAMBDA {
                    taps[I] = simd::load<N>(row + I * Tile<R>::kPitch);
                  });
                  simd::unrolled<Taps>([&]<int I>() HPKERN_INLINE_LAMBDA {
                    simd::store(target + I * N, simd::interleave<I>(taps));
                  });
                });
  }

  // Covers a row with step<Width>(first block): as few vectors as possible, the last overlapping
  // the one before. A short row that `may_overrun` takes one vector that is wider than it.
  template <int N, class Step>
  HPKERN_INLINE static void cover(int length, bool may_overrun, Step step) {
    if constexpr (N > 1) {
      if (may_overrun ? length <= N / 2 : length < N)
        return cover<N / 2>(length, may_overrun, step);
    }
    const int last = std::max(length - N, 0);
    for (int i = 0;; i += N) {
      step.template operator()<N>(std::min(i, last));
      if (i >= last) break;
    }
  }

  // Calls move<N>(address in the tensor, address in the tile) for every vector of N blocks, once
  // for each `Taps` taps. `step` is the distance between blocks in a row. Vectors may reach past a
  // row, but not past the tensor's element `reach`.
  template <int Taps, class Move>
  HPKERN_INLINE void visit(int64_t sample, int64_t first, Tile<R>& tile, int64_t step,
                           int64_t reach, Move move) const {
    // Locals, because a store to the tensor could otherwise alias them.
    T* const data = data_;
    const int64_t* const offsets = offsets_.data();
    const int taps = tile.taps, count = tile.count;
    const int64_t width = size_[0], height = size_[1], pitch = stride_[1];
    const int64_t last_roomy = reach - offsets[taps - 1] - (simd::kLanes<R> - 1) * step;
    R* const values = tile[0];

    int64_t column = first % width, line = first / width % height, start = 0;
    int64_t plane = first / width / height % size_[2], stack = first / width / height / size_[2];
    for (int done = 0; done < count; line = 0) {
      int64_t row =
          sample * sample_stride_ + stack * stride_[3] + plane * stride_[2] + line * pitch;
      for (; line < height && done < count; ++line, row += pitch, column = 0) {
        const int length = static_cast<int>(std::min<int64_t>(width - column, count - done));
        start = row + column * step;
        cover<simd::kLanes<R>>(length, start <= last_roomy, [&]<int N>(int i) HPKERN_INLINE_LAMBDA {
          constexpr uintptr_t kBytes = N * Taps * sizeof(T);
          T* const block = data + start + i * step;
          R* const slot = values + done + i;
          const auto move_tap = [&](int tap) HPKERN_INLINE_LAMBDA {
            for (uintptr_t byte = 0; kBytes >= 16 && byte < kBytes; byte += kLine) {
              prefetch(reinterpret_cast<uintptr_t>(block + offsets[tap]) + kAhead + byte);
            }
            move.template operator()<N>(block + offsets[tap], slot + tap * Tile<R>::kPitch);
          };
          if (Taps == 2 && taps == 8) {
            move_tap(0), move_tap(2), move_tap(4), move_tap(6);
          } else {
            for (int tap = 0; tap < taps; tap += Taps) move_tap(tap);
          }
        });
        done += length, start += length * step;
      }
      if (++plane == size_[2]) plane = 0, ++stack;
    }
    tile.ahead.next = reinterpret_cast<uintptr_t>(data) + start * sizeof(T) + kAhead;
  }

  static constexpr int64_t kNoOverrun = -1;

  T* data_;
  int64_t sample_stride_, last_;
  int64_t size_[4] = {1, 1, 1, 1}, stride_[4] = {1, 0, 0, 0};  // innermost first
  int64_t alternating_ = 0;  // how many taps alternate along a row that is one run of memory
  Lookahead ahead_;
  std::vector<int64_t> offsets_;
};

}  // namespace

template <class R>
std::unique_ptr<const Blocks<R>> open_view(const Tensor& view) {
  return view ? make_blocks<View, R>(view) : nullptr;
}

template std::unique_ptr<const Blocks<float>> open_view(const Tensor&);
template std::unique_ptr<const Blocks<double>> open_view(const Tensor&);

}  // namespace hpkern::bpca
