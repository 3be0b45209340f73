// Windows that overlap, leave gaps or reach past the volume, read where they lie. A position
// outside stands for the nearest voxel, and writing adds to what is there.
#include <algorithm>

#include "bpca/tile.h"

namespace hpkern::bpca {
namespace {

// The offset of the voxel that a window's tap stands for.
HPKERN_INLINE int64_t offset_of(const Windows::Axis& axis, int64_t window, int64_t tap) {
  const int64_t position = window * axis.step - axis.padding + tap * axis.dilation;
  return std::clamp<int64_t>(position, 0, axis.size - 1) * axis.stride;
}

template <class T>
class InPlace final : public Blocks<Real<T>> {
 public:
  using R = Real<T>;

  explicit InPlace(const Windows& windows)
      : windows_(windows), last_(last_element(windows.volume)) {
    const Windows::Axis& inner = windows.axes[3];
    for (int tap = 0; tap < inner.kernel; ++tap) {
      const auto first_from = [&](int64_t position) {
        return ceil_div(std::max<int64_t>(position + inner.padding - tap * inner.dilation, 0),
                        inner.step);
      };
      inside_.push_back({first_from(0), first_from(inner.size)});
    }
  }

  R first_block(int64_t sample, int tap) const override {
    int64_t offset = sample * windows_.volume.stride[0];
    for (int axis = 3; axis >= 0; tap /= windows_.axes[axis--].kernel) {
      offset += offset_of(windows_.axes[axis], 0, tap % windows_.axes[axis].kernel);
    }
    return value_at(windows_.as<T>() + offset);
  }

  void read(int64_t sample, int64_t first, int count, Tile<R>& tile) const override {
    tile.count = count;
    if (step() == 1) return read_rows<1>(sample, first, tile);
    if (step() == 2) return read_rows<2>(sample, first, tile);
    read_rows<0>(sample, first, tile);
  }

  void write(int64_t sample, int64_t first, Tile<R>& tile) const override {
    if constexpr (!std::is_same_v<T, R>) {
      throw std::invalid_argument("windows are added up in float32 or float64");
    } else {
      if (step() == 1) return add_rows<1>(sample, first, tile);
      if (step() == 2) return add_rows<2>(sample, first, tile);
      add_rows<0>(sample, first, tile);
    }
  }

 private:
  static constexpr int kLanes = simd::kLanes<R>;

  // Consecutive windows along the innermost axis, at one of that axis's taps. Each tap of the other
  // axes is a line. Windows from `begin` to `end` lie inside the volume, from offset `inside` on;
  // the ones before stand for the line's first voxel, and the ones after for that at `right`.
  struct Run {
    T* const* lines;
    int line_count, begin, end, length;
    int64_t inside, right, pitch;
    R* values;

    // Calls body(voxel, value) with each line's voxel at `offset`, and its value of one window.
    template <class Body>
    HPKERN_INLINE void for_each_line(int64_t offset, int window, Body body) const {
      R* value = values + window;
      for (int line = 0; line < line_count; ++line, value += pitch)
        body(lines[line] + offset, value);
    }

    // For the windows outside the volume, and those inside from number `done` of them on.
    template <class Body>
    HPKERN_INLINE void for_the_rest(int done, int64_t step, Body body) const {
      for (int i = 0; i < begin; ++i) for_each_line(0, i, body);
      for (int i = done; begin + i < end; ++i) for_each_line(inside + i * step, begin + i, body);
      for (int i = end; i < length; ++i) for_each_line(right, i, body);
    }
  };

  static HPKERN_INLINE R value_at(const T* source) { return simd::load<1>(source)[0]; }

  int64_t step() const { return windows_.axes[3].step * windows_.axes[3].stride; }

  // Step is the distance in memory between windows, or 0 if it is known only at run time.
  template <int Step>
  void read_rows(int64_t sample, int64_t first, Tile<R>& tile) const {
    const int64_t step = this->step();
    const T* const limit = windows_.as<T>() + last_ + 1;
    for_each_run(sample, first, tile, [=](const Run run) HPKERN_INLINE_LAMBDA {
      int done = 0;
      if constexpr (Step > 0) {
        // The last vector may reach past the row, but not past the tensor.
        const int64_t room = (limit - run.lines[run.line_count - 1] - run.inside) / Step;
        for (; run.begin + done < run.end && done + kLanes <= room; done += kLanes) {
          run.for_each_line(run.inside + done * Step, run.begin + done,
                            [](T* voxel, R* value) HPKERN_INLINE_LAMBDA {
                              simd::Vec<R> stored[Step];
                              simd::unrolled<Step>([&]<int I>() HPKERN_INLINE_LAMBDA {
                                prefetch(reinterpret_cast<uintptr_t>(voxel + I * kLanes) + kAhead);
                                stored[I] = simd::load<kLanes>(voxel + I * kLanes);
                              });
                              simd::store(value, simd::every_nth<0>(stored));
                            });
        }
      }
      run.for_the_rest(done, step,
                       [](T* voxel, R* value) HPKERN_INLINE_LAMBDA { *value = value_at(voxel); });
    });
  }

  template <int Step>
  void add_rows(int64_t sample, int64_t first, Tile<R>& tile) const {
    const int64_t step = this->step();
    for_each_run(sample, first, tile, [=](const Run run) HPKERN_INLINE_LAMBDA {
      int done = 0;
      if constexpr (Step > 0) {
        // Zeros are added between the windows, but not after the last: that may be another
        // thread's.
        done = std::max(run.end - run.begin - (Step > 1), 0);
        simd::for_each_vector<kLanes>(0, done, [&]<int N>(int64_t i) HPKERN_INLINE_LAMBDA {
          run.for_each_line(
              run.inside + i * Step, run.begin + i, [](T* voxel, R* value) HPKERN_INLINE_LAMBDA {
                const simd::Vec<R, N> terms[Step] = {simd::load<N>(value)};
                prefetch(reinterpret_cast<uintptr_t>(voxel) + kAhead);
                simd::unrolled<Step>([&]<int I>() HPKERN_INLINE_LAMBDA {
                  simd::store(voxel + I * N,
                              simd::load<N>(voxel + I * N) + simd::interleave<I>(terms));
                });
              });
        });
      }
      run.for_the_rest(done, step,
                       [](T* voxel, R* value) HPKERN_INLINE_LAMBDA { *voxel += *value; });
    });
  }

  template <class Body>
  HPKERN_INLINE void for_each_run(int64_t sample, int64_t first, Tile<R>& tile, Body body) const {
    // Locals, because a store to the tensor could otherwise alias them.
    const Windows::Axis a = windows_.axes[0], b = windows_.axes[1], c = windows_.axes[2],
                        inner = windows_.axes[3];
    const int64_t counts[] = {windows_.size[2], windows_.size[3], windows_.size[4]};
    T* const data = windows_.as<T>() + sample * windows_.volume.stride[0];
    const int count = tile.count, line_count = a.kernel * b.kernel * c.kernel;
    std::vector<T*> lines(line_count);

    int64_t column = first % counts[2], k = first / counts[2] % counts[1];
    int64_t j = first / counts[2] / counts[1] % counts[0],
            i = first / counts[2] / counts[1] / counts[0];
    for (int done = 0; done < count; column = 0) {
      const int length = std::min<int64_t>(counts[2] - column, count - done);
      T** line = lines.data();
      for (int p = 0; p < a.kernel; ++p) {
        for (int q = 0; q < b.kernel; ++q) {
          T* const plane = data + offset_of(a, i, p) + offset_of(b, j, q);
          for (int r = 0; r < c.kernel; ++r) *line++ = plane + offset_of(c, k, r);
        }
      }
      for (int tap = 0; tap < inner.kernel; ++tap) {
        const int begin = std::clamp<int64_t>(inside_[tap].first - column, 0, length);
        const int end = std::clamp<int64_t>(inside_[tap].second - column, begin, length);
        body(Run{lines.data(), line_count, begin, end, length,
                 offset_of(inner, column + begin, tap), (inner.size - 1) * inner.stride,
                 inner.kernel * Tile<R>::kPitch, tile[tap] + done});
      }
      done += length;
      if (++k < counts[1]) continue;
      k = 0;
      if (++j == counts[0]) j = 0, ++i;
    }
  }

  const Windows windows_;
  const int64_t last_;
  std::vector<std::pair<int64_t, int64_t>> inside_;  // for each innermost tap, a range of windows
};

}  // namespace

template <class R>
std::unique_ptr<const Blocks<R>> open_windows(const Windows& windows) {
  return make_blocks<InPlace, R>(windows);
}

template std::unique_ptr<const Blocks<float>> open_windows(const Windows&);
template std::unique_ptr<const Blocks<double>> open_windows(const Windows&);

}  // namespace hpkern::bpca
