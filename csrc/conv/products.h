// The two matrix products, each in blocks whose sums stay in registers. They run at the processor's
// peak rate of multiply-adds, and are most of a convolution's time.
#pragma once

#include "conv/layout.h"
#include "conv/prefetch.h"

namespace hpkern::conv {

#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = 16;
#endif

inline constexpr int kChannelStep = 4;  // Source channels are padded with zeros to a multiple.
inline constexpr int kBlockRows = kRegisters * 3 / 4 / kPanelVectors;

// Two multiply-adds a cycle, each four cycles long, need at least eight sums under way.
template <int Vectors>
inline constexpr int kBlockChannels = std::min(kLanes, kRegisters / 2 / Vectors);

template <int Rows, int Vectors>
HPKERN_INLINE void multiply_block(Matrix source, int channels, const Vec* panel, Matrix target,
                                  bool accumulate) {
  Vec sums[Vectors][Rows] = {};
  const float* values = reinterpret_cast<const float*>(source.data);
  const int64_t to_next_vector = (source.vector_stride - 1) * kLanes + kChannelStep;
#pragma GCC unroll 1
  for (int done = kChannelStep; done <= channels; done += kChannelStep) {
    simd::unrolled<kChannelStep * Rows * Vectors>([&]<int I>() HPKERN_INLINE_LAMBDA {
      constexpr int kChannel = I / (Rows * Vectors), kRow = I / Vectors % Rows,
                    kVector = I % Vectors;
      sums[kVector][kRow] +=
          values[kRow * kLanes + kChannel] * panel[kChannel * kPanelVectors + kVector];
    });
    panel += kChannelStep * kPanelVectors;
    values += done % kLanes ? kChannelStep : to_next_vector;
  }
  if (accumulate) {
    simd::unrolled<Rows * Vectors>([&]<int I>() HPKERN_INLINE_LAMBDA {
      target.vector(I / Rows)[I % Rows] += sums[I / Rows][I % Rows];
    });
  } else {
    simd::unrolled<Rows * Vectors>([&]<int I>() HPKERN_INLINE_LAMBDA {
      target.vector(I / Rows)[I % Rows] = sums[I / Rows][I % Rows];
    });
  }
}

// target = source · panel, or with `accumulate`, target += source · panel.
template <int Vectors, int Rows = kBlockRows>
[[gnu::noinline]] void multiply(Matrix source, int rows, int channels, const Vec* panel,
                                Matrix target, bool accumulate, Prefetcher& prefetcher) {
  int row = 0;
  for (; row + Rows <= rows; row += Rows) {
    prefetcher.step();
    multiply_block<Rows, Vectors>(source.from_row(row), channels, panel, target.from_row(row),
                                  accumulate);
  }
  if constexpr (Rows > 1) {
    if (row == rows) return;
    multiply<Vectors, Rows <= 4 ? Rows - 1 : Rows * 2 / 3>(source.from_row(row), rows - row,
                                                           channels, panel, target.from_row(row),
                                                           accumulate, prefetcher);
  }
}

// panel = sourceᵀ · target. It may fill the panel up to a whole vector of source channels.
template <int Vectors>
[[gnu::noinline]] void correlate(Matrix source, int rows, int channels, Matrix target, Vec* panel,
                                 Prefetcher& prefetcher) {
  constexpr int kChannels = kBlockChannels<Vectors>;
  for (int first = 0; first < channels; first += kChannels) {
    prefetcher.step();
    const float* values = reinterpret_cast<const float*>(source.vector(first / kLanes));
    values += first % kLanes;
    Vec sums[kChannels][Vectors] = {};
#pragma GCC unroll 2
    for (int row = 0; row < rows; ++row) {
      simd::unrolled<kChannels * Vectors>([&]<int I>() HPKERN_INLINE_LAMBDA {
        constexpr int kChannel = I / Vectors, kVector = I % Vectors;
        sums[kChannel][kVector] += values[row * kLanes + kChannel] * target.vector(kVector)[row];
      });
    }
    simd::unrolled<kChannels * Vectors>([&]<int I>() HPKERN_INLINE_LAMBDA {
      panel[(first + I / Vectors) * kPanelVectors + I % Vectors] = sums[I / Vectors][I % Vectors];
    });
  }
}

}  // namespace hpkern::conv
