// The passes that sum nothing over blocks: project and expand.
#include <optional>

#include "bpca/pass.h"

namespace hpkern::bpca {
namespace {

// Enough to keep the threads even, since the result does not depend on the split.
int64_t even_chunks(const Launch& launch, const Tensor& x) {
  return x.size[0] % launch.workers && x.size[0] < 8 * launch.workers ? launch.workers : 1;
}

// Chunks are long enough that only neighbours share a voxel. Their number fixes the order of that
// voxel's additions, so it must not depend on the threads.
template <class R>
int64_t overlapping_chunks(const Windows& x, const Packing<R>& packing) {
  int64_t strips = 1, reach = 0;  // in strips
  for (int index = 0; index < 4; ++index) {
    const Windows::Axis& axis = x.axes[index];
    const int64_t count = x.size[1 + index], blocks = index == 3 ? packing.blocks : 1;
    const int64_t windows = std::min((axis.kernel - 1) * axis.dilation / axis.step, count - 1);
    reach = reach * ceil_div(count, blocks) + ceil_div(windows, blocks);
    strips *= ceil_div(count, blocks);
  }
  // Rounding to whole tiles takes up to two from a chunk.
  return std::max<int64_t>(strips / (reach + 16 * kTileStrips), 1);
}

template <class T, class R = Real<T>>
struct Projector {
  const Packing<R>& packing;
  Tile<R> x;
  Projection<R> projection;

  void operator()(const Chunk& chunk) {
    projection.start(chunk.sample);
    chunk.for_each_run(x.tiles_per_sample, true, [&](TileRange run) {
      for (x.start(run); x.next(); projection.finish(x)) {
        for_each_line_group(packing.lines, [&]<int Lines>(int line) { project<Lines>(line); });
      }
    });
  }

  template <int Lines>
  [[gnu::noinline]] void project(int line) {
    x.template read<T, Lines>(line, projection.template of_line_group<Lines>(line));
  }
};

struct Expansion {
  const Windows &out, &x;
  const Tensor& g;
  Coefficients vector, offset, mean, eigvec_grad;
};

template <class T, class R = Real<T>>
class Expander {
 public:
  Expander(const Expansion& job, const Packing<R>& packing)
      : job_(job),
        packing_(packing),
        out_(job.out, packing, kTileStrips),
        g_(job.g, kTileStrips * packing.blocks) {
    if (job.x) x_.emplace(job.x, packing, kTileStrips);
  }

  void operator()(const Chunk& chunk) {
    packing_.repeat(job_.vector, chunk.sample, vector_);
    packing_.repeat(job_.offset, chunk.sample, offset_);
    packing_.repeat(job_.mean, chunk.sample, mean_);
    packing_.repeat(job_.eigvec_grad, chunk.sample, eigvec_grad_);
    chunk.for_each_run(out_.tiles_per_sample, true, [&](TileRange run) {
      if (x_) x_->start(run);
      for (out_.start(run); out_.next();) {
        if (x_ && x_->next()) {
          for_each_line_group(packing_.lines, [&]<int Lines>(int line) { project<Lines>(line); });
        }
        g_.read(out_);
        if (packing_.cuts > 1 && !job_.out.tiles) {
          // Neighbouring lines overlap, and a load waits long for a store that it overlaps.
          for (int line = 0; line < packing_.lines; ++line) expand<1>(line);
        } else {
          for_each_line_group(packing_.lines, [&]<int Lines>(int line) { expand<Lines>(line); });
        }
      }
    });
  }

 private:
  template <int Lines>
  [[gnu::noinline]] void project(int line) {
    const LineGroup<R, Lines> mean(mean_, line), vector(vector_, line),
        eigvec_grad(eigvec_grad_, line);
    x_->template read<T, Lines>(line, [&](Strip<R> strip, const auto& x) HPKERN_INLINE_LAMBDA {
      Vec<R> eigvec_term = eigvec_grad.dot(x, mean), score = vector.dot(x, mean);
      if (line) eigvec_term += eigvec_terms_[strip.index], score += scores_[strip.index];
      eigvec_terms_[strip.index] = eigvec_term, scores_[strip.index] = score;
    });
  }

  template <int Lines>
  [[gnu::noinline]] void expand(int line) {
    const LineGroup<R, Lines> vector(vector_, line), offset(offset_, line),
        eigvec_grad(eigvec_grad_, line);
    const R* const g = g_.values();
    const bool has_x = x_.has_value();
    const auto fill = [&](Strip<R> strip, Vec<R>(&out)[Lines]) HPKERN_INLINE_LAMBDA {
      Vec<R> along = packing_.spread(g + strip.first_block);
      for (int i = 0; i < Lines; ++i) out[i] = offset[i];
      if (has_x) {
        along += packing_.block_sums(eigvec_terms_[strip.index]);
        const Vec<R> score = packing_.block_sums(scores_[strip.index]);
        for (int i = 0; i < Lines; ++i) out[i] += score * eigvec_grad[i];
      }
      for (int i = 0; i < Lines; ++i) out[i] += along * vector[i];
    };
    if (job_.out.tiles) return out_.template write<T, Lines>(line, fill);
    out_.template add<Lines>(line, fill);
  }

  const Expansion& job_;
  const Packing<R>& packing_;
  Tile<R> out_;
  std::optional<Tile<R>> x_;
  Scores<R> g_;
  std::vector<Vec<R>> vector_, offset_, mean_, eigvec_grad_;
  Vec<R> eigvec_terms_[kTileStrips],
      scores_[kTileStrips];  // the terms of xc . eigvec_grad and of xc . v
};

}  // namespace

void project(Launch launch, Windows x, Tensor y, Tensor mean, Tensor components, int j) {
  dispatch_float(x.dtype, [&]<class T>() {
    const Packing<Real<T>> packing(x);
    for_each_chunk(launch, x, even_chunks(launch, x), 1, [&] {
      return Projector<T>{
          packing, {x, packing, kTileStrips}, {packing, kTileStrips, y, mean, {components, j}}};
    });
  });
}

void expand(Launch launch, Windows out, Tensor g, Tensor components, int j, Tensor offset,
            Windows x, Tensor mean, Tensor eigvec_grad) {
  const Expansion job{out, x, g, {components, j}, offset, mean, eigvec_grad};
  const DType dtype = x ? x.dtype : out.dtype;
  const DType real = dtype == DType::kFloat64 ? dtype : DType::kFloat32;
  if (out.dtype != (out.tiles ? dtype : real)) {
    throw std::invalid_argument(
        "blocks are written in x's type, and added up in float32 or float64");
  }
  dispatch_float(dtype, [&]<class T>() {
    const Packing<Real<T>> packing(out);
    const int64_t chunks = out.tiles ? even_chunks(launch, out) : overlapping_chunks(out, packing);
    for_each_chunk(launch, out, chunks, out.tiles ? 1 : 2,
                   [&] { return Expander<T>(job, packing); });
  });
}

}  // namespace hpkern::bpca
