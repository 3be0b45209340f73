// The passes that map blocks to scores and back. A thread takes one strip, computes in float32, and
// reads each input and writes each output once.
#include "bpca/kernels.h"
#include "bpca/wide.cuh"

namespace hpkern::bpca {
namespace {

template <class S>
__global__ void __launch_bounds__(kThreads)
    project_kernel(Strips strips, Sweep sweep, Volume<typename S::T> x, Volume<typename S::T> y,
                   Coefficients means, Coefficients vectors) {
  if (sweep.strip() >= strips.count) return;
  const unsigned sample = sweep.sample();
  const Position position = strips.locate(sweep.strip());
  S strip;
  strip.read(x, sample, position);
  const Row<S::kTaps> mean(means, sample), vector(vectors, sample);
  typename S::Scores scores;
#pragma unroll
  for (int v = 0; v < S::kBlocks; ++v) {
    scores.at[v] = device::narrow<typename S::T>(strip.dot(v, mean.at, vector.at));
  }
  y.write_scores(sample, position, scores);
}

template <class S, bool Twisted>
__global__ void __launch_bounds__(kThreads)
    expand_kernel(Strips strips, Sweep sweep, Volume<typename S::T> out, Volume<typename S::T> g,
                  Coefficients vectors, Coefficients offsets, Volume<typename S::T> x,
                  Coefficients means, Coefficients twists) {
  if (sweep.strip() >= strips.count) return;
  const unsigned sample = sweep.sample();
  const Position position = strips.locate(sweep.strip());
  S strip;
  if constexpr (Twisted) strip.read(x, sample, position);
  const auto weights = g.template read_scores<S::kBlocks>(sample, position);
  const Row<S::kTaps> vector(vectors, sample), offset(offsets, sample);
  [[maybe_unused]] const Row<S::kTaps> mean(means, sample), eigvec_grad(twists, sample);
  float along[S::kBlocks], score[S::kBlocks] = {};
#pragma unroll
  for (int v = 0; v < S::kBlocks; ++v) {
    along[v] = device::widen(weights.at[v]);
    if constexpr (Twisted) {
      along[v] += strip.dot(v, mean.at, eigvec_grad.at);
      score[v] = strip.dot(v, mean.at, vector.at);
    }
  }
  S::write(out, sample, position, [&](int v, int tap) {
    const float rest = Twisted ? score[v] * eigvec_grad.at[tap] + offset.at[tap] : offset.at[tap];
    return along[v] * vector.at[tap] + rest;
  });
}

}  // namespace

void project(Launch launch, Windows x, Tensor y, Tensor mean, Tensor components, int j) {
  const Coefficients means(mean), vectors(components, j);
  dispatch_strip(
      x, {},
      [&]<class S>() {
        const Strips strips(x, S::kBlocks);
        const Sweep sweep(x, strips);
        device::launch_kernel(project_kernel<S>, sweep.blocks, kThreads, launch, strips, sweep,
                              Volume<typename S::T>(x), scores_of<S>(y), means, vectors);
      },
      [&]<class T>() {
        const Strips strips(x, 1);
        const Sweep sweep(x, strips);
        device::launch_kernel(wide_project<T>, sweep.blocks, kThreads, launch, strips, sweep, x,
                              Volume<T>(x), Volume<T>(y), means, vectors);
      });
}

void expand(Launch launch, Windows out, Tensor g, Tensor components, int j, Tensor offset,
            Windows x, Tensor mean, Tensor eigvec_grad) {
  const Coefficients vectors(components, j), offsets(offset), means(mean), twists(eigvec_grad);
  dispatch_strip(
      out, x,
      [&]<class S>() {
        using T = typename S::T;
        const Strips strips(out, S::kBlocks);
        const Sweep sweep(out, strips);
        device::launch_kernel(x ? expand_kernel<S, true> : expand_kernel<S, false>, sweep.blocks,
                              kThreads, launch, strips, sweep, Volume<T>(out), scores_of<S>(g),
                              vectors, offsets, Volume<T>(x), means, twists);
      },
      [&]<class T>() {
        const Strips strips(out, 1);
        const Sweep sweep(out, strips);
        device::launch_kernel(wide_expand<T>, sweep.blocks, kThreads, launch, strips, sweep, out,
                              Volume<T>(out), Volume<T>(g), vectors, offsets, x, Volume<T>(x),
                              means, twists);
      });
}

}  // namespace hpkern::bpca
