// The passes that sum over a volume. Each reads x once. A thread adds at most 256 blocks in float32
// registers; its block then adds the threads' sums in float64 and writes one row of `sums`.
#include "bpca/kernels.h"
#include "bpca/wide.cuh"

namespace hpkern::bpca {
namespace {

template <class T>
struct Projection {
  Volume<T> y;
  Coefficients mean, vector;
};

// On an H100, two blocks of 256 threads for each multiprocessor, with one strip in flight per
// thread, were as fast as any deeper prefetch with fewer threads.
constexpr int kResident = 2;

template <class S, bool Projects>
__global__ void __launch_bounds__(kThreads, kResident)
    moments_kernel(Strips strips, Chunks chunks, const __grid_constant__ Volume<typename S::T> x,
                   bool shared, Projection<typename S::T> projection) {
  constexpr int K = S::kTaps;
  constexpr MomentRow at{K};
  const unsigned sample = chunks.sample();
  Row<K> mean(projection.mean, sample);
  const Row<K> vector(projection.vector, sample);
  // Half types are short of instructions here, and round far more coarsely than a bias does.
  float bias = 0;
  if constexpr (sizeof(typename S::T) == 2) {
#pragma unroll
    for (int tap = 0; tap < K; ++tap) bias += mean.at[tap] * vector.at[tap], mean.at[tap] = 0;
  }

  // The loop is repeated at another scale only if the squares left float32's range.
  float shift[K], terms[at.entries()], scale = 1;
  for (;;) {
    const auto* const first =
        x.at(sample, strips.locate(min(chunks.first_strip(), strips.count - 1)));
#pragma unroll
    for (int tap = 0; tap < K; ++tap) shift[tap] = device::widen(first[x.tap[tap]]) * scale;
#pragma unroll
    for (float& term : terms) term = 0;
#pragma unroll 1
    for (unsigned index = chunks.first_strip(); index < strips.count; index += chunks.step()) {
      const Position position = strips.locate(index);
      S strip;
      strip.read(x, sample, position);
      [[maybe_unused]] typename S::Scores scores;
      terms[0] += S::kBlocks;
#pragma unroll
      for (int v = 0; v < S::kBlocks; ++v) {
        if constexpr (Projects)
          scores.at[v] = device::narrow<typename S::T>(strip.dot(v, mean.at, vector.at) - bias);
        float d[K];
#pragma unroll
        for (int i = 0; i < K; ++i) {
          d[i] = strip.value(v, i) * scale - shift[i];
          terms[at.sum(i)] += d[i];
#pragma unroll
          for (int j = 0; j <= i; ++j) terms[at.product(i, j)] += d[i] * d[j];
        }
      }
      if constexpr (Projects) projection.y.write_scores(sample, position, scores);
    }
    if (scale != 1) break;
    // Unlike a CPU tile, a chunk is spread over its sample, so it is seldom constant and may as
    // well be repeated if it is; but scaling a large constant up would overflow.
    float largest = 0x1p-126f;
#pragma unroll
    for (int i = 0; i < K; ++i) {
      largest = fmaxf(largest, fmaxf(terms[at.product(i, i)], fabsf(shift[i]) * 0x1p-100f));
    }
    scale = rescaling(
        sqrtf(device::block_reduce(largest, [](float a, float b) { return fmaxf(a, b); })));
    if (scale == 1) break;
  }

  const auto* const anchor = x.at(shared ? 0 : sample);
  const float count = terms[0], share = 1 / fmaxf(count, 1);
  RunMean<float> runs[K];
#pragma unroll
  for (int tap = 0; tap < K; ++tap) {
    runs[tap] = {terms[at.sum(tap)] * share, shift[tap],
                 double{scale} * device::widen(anchor[x.tap[tap]])};
  }
  if (threadIdx.x < K) {
    const float value = device::widen(anchor[x.tap[threadIdx.x]]);
    chunks.row()[at.anchor(threadIdx.x)] = chunks.holds_anchor(shared) ? value : 0;
  }
  // Term 0 is the count, and term t after it is entry K + t.
  block_sums<at.entries() - K>(
      [&](int term) -> double {
        const int entry = K + term;
        if (term == 0) return count;
        if (entry < at.product(0, 0)) return count * runs[entry - at.sum(0)].from_anchor;
        int i = 0;
#pragma unroll
        for (int row = 1; row < K; ++row) i += entry >= at.product(row, 0);
        return product_about_anchor(terms[entry], count, runs[i], runs[entry - at.product(i, 0)]);
      },
      [&](int term, double sum) {
        const double unscale = 1.0 / scale;
        chunks.row()[term ? K + term : 0] =
            sum * (term > 0 ? unscale : 1) * (term > K ? unscale : 1);
      });
}

template <class S>
__global__ void __launch_bounds__(kThreads, kResident)
    correlate_kernel(Strips strips, Chunks chunks, Volume<typename S::T> x, Volume<typename S::T> g,
                     Projection<typename S::T> projection) {
  constexpr int K = S::kTaps;
  const unsigned sample = chunks.sample();
  const Row<K> mean(projection.mean, sample), vector(projection.vector, sample);
  float terms[2 * K + 1] = {};
  for (unsigned index = chunks.first_strip(); index < strips.count; index += chunks.step()) {
    const Position position = strips.locate(index);
    S strip;
    strip.read(x, sample, position);
    const auto weights = g.template read_scores<S::kBlocks>(sample, position);
    typename S::Scores scores;
#pragma unroll
    for (int v = 0; v < S::kBlocks; ++v) {
      const float weight = device::widen(weights.at[v]);
#pragma unroll
      for (int tap = 0; tap < K; ++tap) {
        const float centred = strip.value(v, tap) - mean.at[tap];
        terms[tap] += weight * centred;
        terms[K + tap] += centred;
      }
      terms[2 * K] += weight;
      scores.at[v] = device::narrow<typename S::T>(strip.dot(v, mean.at, vector.at));
    }
    if (projection.y.data) projection.y.write_scores(sample, position, scores);
  }
  block_sums<2 * K + 1>([&](int entry) { return terms[entry]; },
                        [&](int entry, double sum) { chunks.row()[entry] = sum; });
}

}  // namespace

void moments(Launch launch, Windows x, Tensor sums, bool shared, Tensor y, Tensor mean,
             Tensor components, int j) {
  const Chunks chunks(sums);
  dispatch_strip(
      x, {},
      [&]<class S>() {
        using T = typename S::T;
        device::launch_kernel(y ? moments_kernel<S, true> : moments_kernel<S, false>, chunks.blocks,
                              kThreads, launch, Strips(x, S::kBlocks), chunks, Volume<T>(x), shared,
                              Projection<T>{scores_of<S>(y), mean, {components, j}});
      },
      [&]<class T>() {
        const unsigned slabs = ceil_div(taps_of(x), kSlab);
        device::launch_kernel(wide_moments<T>, {chunks.blocks, slabs, slabs}, kThreads, launch,
                              Strips(x, 1), chunks, x, Volume<T>(x), shared);
        if (y) project(launch, x, y, mean, components, j);
      });
}

void correlate(Launch launch, Windows x, Tensor g, Tensor sums, Tensor y, Tensor mean,
               Tensor components, int j) {
  const Chunks chunks(sums);
  dispatch_strip(
      x, {},
      [&]<class S>() {
        using T = typename S::T;
        device::launch_kernel(correlate_kernel<S>, chunks.blocks, kThreads, launch,
                              Strips(x, S::kBlocks), chunks, Volume<T>(x), scores_of<S>(g),
                              Projection<T>{scores_of<S>(y), mean, {components, j}});
      },
      [&]<class T>() {
        const unsigned slabs = ceil_div(taps_of(x), kSlab);
        device::launch_kernel(wide_correlate<T>, {chunks.blocks, slabs}, kThreads, launch,
                              Strips(x, 1), chunks, x, Volume<T>(x), Volume<T>(g),
                              Coefficients(mean));
        if (y) project(launch, x, y, mean, components, j);
      });
}

}  // namespace hpkern::bpca
