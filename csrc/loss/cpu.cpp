// The forward pass reads the logits once. The backward pass reads them again, repeats the softmax
// and writes their gradient. Threads take whole tiles (cpu_tile.h).
//
// Sums are in the type of the arithmetic within a tile, and in float64 beyond it. Each chunk of
// tiles has its own, which are added in order, so the bits do not depend on the threads.
#include "common/parallel.h"
#include "loss/cpu_tile.h"

namespace hpkern::loss {
namespace {

constexpr int64_t kTilesPerChunk = 8;
constexpr int64_t kWorkPerLogit = 4;  // an exponential, in the units of `parallel_ranges`

// Adds a tile's sums to `sums`, which is (kSums, C). `present` is scratch, with a flag per class.
template <class R>
void add_sums(Tile<R>& tile, const Tensor& logits, const Tensor& labels,
              std::optional<int64_t> ignore_index, bool squared, std::vector<char>& present,
              double* sums) {
  using Vector = simd::Vec<R>;
  const auto sum = [&](Sum which, int64_t c) -> double& { return sums[which * tile.classes + c]; };
  const int64_t vectors = tile.vectors();

  if (!tile.load_labels(labels, ignore_index)) std::fill_n(&sum(kCount, 0), tile.classes, NAN);
  const Vector *maxima = tile.maxima(), *totals = tile.totals(), *label = tile.labels();

  // This row first holds the logit of each voxel's own class, and then -log of its probability.
  Vector* entropy = tile.spare();
  for (int64_t c = 0; c < tile.classes; ++c) {
    const Vector* values = tile.row(c);
    decltype(Vector{} < 0) found{};
    for (int64_t i = 0; i < vectors; ++i) {
      const auto is_own = label[i] == R(c);
      entropy[i] = is_own ? values[i] : entropy[i];
      found |= is_own;
    }
    present[c] = simd::sum(found) != 0;
  }
  tile.exponentiate(tile.prefetcher(logits, 1));
  for (int64_t i = 0; i < vectors; ++i) entropy[i] = log(totals[i]) + (maxima[i] - entropy[i]);

  const Vector* factors = tile.invert_totals();
  for (int64_t c = 0; c < tile.classes; ++c) {
    const Vector* values = tile.row(c);
    Vector predicted{}, overlap{}, count{}, entropies{};
    for (int64_t i = 0; i < vectors; ++i) {
      const Vector p = values[i] * factors[i];
      predicted += squared ? p * p : p;
      if (present[c]) {
        const auto is_own = label[i] == R(c);
        overlap += is_own ? p : Vector{};
        count += is_own ? Vector{} + 1 : Vector{};
        entropies += is_own ? entropy[i] : Vector{};
      }
    }
    sum(kPredicted, c) += simd::sum(predicted);
    if (present[c]) {
      sum(kOverlap, c) += simd::sum(overlap);
      sum(kCount, c) += simd::sum(count);
      sum(kEntropy, c) += simd::sum(entropies);
    }
  }
}

// Replaces a tile's exponentials by the logits' gradient. With a[c] the gradient of p[c] through
// the two sums of probabilities, and e[c] that of the entropy where y = c and 0 elsewhere, it is
//
//   p[c] (a[c] - Σ (p[k] a[k] - e[k])) - e[c]
template <class R, bool Squared>
void differentiate(Tile<R>& tile, const double* grad_sums, const Prefetcher prefetch) {
  using Vector = simd::Vec<R>;
  const Vector *factors = tile.invert_totals(), *label = tile.labels();
  const int64_t vectors = tile.vectors();

  // Calls body(the value in the row, i, p, a, e) for each class and vector.
  const auto for_each_term = [&](auto body) HPKERN_INLINE_LAMBDA {
    for (int64_t c = 0; c < tile.classes; ++c) {
      const auto grad = [&](Sum which) {
        return simd::broadcast<simd::kLanes<R>>(R(grad_sums[which * tile.classes + c]));
      };
      const Vector overlap = grad(kOverlap), predicted = grad(kPredicted), entropy = grad(kEntropy);
      Vector* values = tile.row(c);
      for (int64_t i = 0; i < vectors; ++i) {
        prefetch(c, i);
        const auto is_own = label[i] == R(c);
        const Vector p = values[i] * factors[i];
        const Vector a = (Squared ? 2 * predicted * p : predicted) + (is_own ? overlap : Vector{});
        body(values[i], i, p, a, is_own ? entropy : Vector{});
      }
    }
  };
  Vector* shared = tile.spare();
  std::fill_n(shared, vectors, Vector{});
  for_each_term([=](Vector&, int64_t i, Vector p, Vector a, Vector e)
                    HPKERN_INLINE_LAMBDA { shared[i] += p * a - e; });
  for_each_term([=](Vector& value, int64_t i, Vector p, Vector a, Vector e)
                    HPKERN_INLINE_LAMBDA { value = p * (a - shared[i]) - e; });
}

}  // namespace

void class_sums(const Launch& launch, const Tensor& logits, const Tensor& labels,
                const Tensor& sums, std::optional<int64_t> ignore_index, bool squared,
                bool channels_last) {
  const int64_t samples = logits.size[0], classes = logits.size[1], voxels = count_voxels(logits);
  const int64_t tiles = ceil_div(voxels, tile_size(classes));
  const int64_t chunks = ceil_div(tiles, kTilesPerChunk), entries = kSums * classes;
  const int64_t work = kWorkPerLogit * samples * classes * voxels;
  std::vector<double> partials(samples * chunks * entries);

  dispatch_real(logits.dtype, [&]<class R>() {
    parallel_ranges(launch, samples * chunks, work, [&](int64_t begin, int64_t end) {
      Tile<R> tile(logits, channels_last);
      std::vector<char> present(classes);
      for (int64_t task = begin; task < end; ++task) {
        const int64_t first = task % chunks * kTilesPerChunk;
        for (int64_t index = first; index < std::min(first + kTilesPerChunk, tiles); ++index) {
          tile.load(logits, task / chunks, index);
          add_sums(tile, logits, labels, ignore_index, squared, present, &partials[task * entries]);
        }
      }
    });
  });

  std::fill_n(sums.as<double>(), samples * entries, 0);
  for (int64_t task = 0; task < samples * chunks; ++task) {
    double* totals = sums.as<double>() + task / chunks * entries;
    for (int64_t entry = 0; entry < entries; ++entry) {
      totals[entry] += partials[task * entries + entry];
    }
  }
}

void backward(const Launch& launch, const Tensor& logits, const Tensor& labels,
              const Tensor& grad_sums, const Tensor& grad_logits,
              std::optional<int64_t> ignore_index, bool squared, bool channels_last) {
  const int64_t samples = logits.size[0], classes = logits.size[1], voxels = count_voxels(logits);
  const int64_t tiles = ceil_div(voxels, tile_size(classes));
  const int64_t work = kWorkPerLogit * samples * classes * voxels;

  dispatch_real(logits.dtype, [&]<class R>() {
    parallel_ranges(launch, samples * tiles, work, [&](int64_t begin, int64_t end) {
      Tile<R> tile(logits, channels_last);
      for (int64_t task = begin; task < end; ++task) {
        tile.load(logits, task / tiles, task % tiles);
        tile.load_labels(labels, ignore_index);
        const double* grads = grad_sums.as<double>() + tile.sample * kSums * classes;
        tile.exponentiate(tile.prefetcher(logits, 1));
        const auto differentiate_tile = squared ? differentiate<R, true> : differentiate<R, false>;
        differentiate_tile(tile, grads, tile.prefetcher(grad_logits, 0));
        tile.store(grad_logits);
      }
    });
  });
}

}  // namespace hpkern::loss
