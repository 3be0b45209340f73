// The first pass reads the scores once. A thread takes consecutive rows, a block of windows at a
// time, and goes through the classes for each block.
#include "common/parallel.h"
#include "resize/cpu_windows.h"
#include "resize/kernels.h"

namespace hpkern::resize {
namespace {

// With a plane for each class, a long block reads each plane in a stretch that the prefetcher can
// follow. With the classes side by side, a short block keeps their cache lines in L1.
constexpr int kLongBlock = 8192 / simd::kBytes, kShortBlock = 2;

template <class T>
void winners_of_rows(const Tensor& scores, const Tensor& winners, int64_t begin, int64_t end) {
  using R = Real<T>;
  constexpr int kLanes = simd::kLanes<R>;
  const int64_t depth = scores.size[2], height = scores.size[3], width = scores.size[4];
  const int block = scores.stride[1] < scores.stride[4] ? kShortBlock : kLongBlock;
  const WindowReader<T> read(width, scores.stride[4]);
  const T* sources[kLongBlock];
  R* targets[kLongBlock];
  Best<R> best[kLongBlock];
  int count = 0;

  const auto finish_block = [&] {
    std::fill_n(best, count, Best<R>{});
    for (int64_t k = scores.size[1] - 1, stride = scores.stride[1]; k >= 0; --k) {
      const auto label = simd::broadcast<kLanes>(R(k));
      for (int i = 0; i < count; ++i) best[i].offer(read(sources[i] + k * stride), label);
    }
    for (int i = 0; i < count; ++i) {
      const auto winner = best[i].score < kInfinity<R> ? best[i].label : kNoWinner<R>;
      if (width >= kLanes) {
        simd::store(targets[i], winner);
      } else {
        std::memcpy(targets[i], &winner, width * sizeof(R));
      }
    }
    count = 0;
  };

  for (int64_t row = begin; row < end; ++row) {
    const T* source = scores.as<T>() + row / height / depth * scores.stride[0] +
                      row / height % depth * scores.stride[2] + row % height * scores.stride[3];
    for (int64_t column = 0; column < width; column += kLanes) {
      const int64_t start = window_start<R>(column, width);
      sources[count] = source + start * scores.stride[4];
      targets[count] = winners.as<R>() + row * width + start;
      if (++count == block) finish_block();
    }
  }
  finish_block();
}

}  // namespace

void find_winners(const Launch& launch, const Tensor& scores, const Tensor& winners) {
  const int64_t rows = scores.size[0] * scores.size[2] * scores.size[3];
  dispatch_float(scores.dtype, [&]<class T>() {
    parallel_ranges(
        launch, rows, rows * scores.size[1] * scores.size[4],
        [&](int64_t begin, int64_t end) { winners_of_rows<T>(scores, winners, begin, end); });
  });
}

}  // namespace hpkern::resize
