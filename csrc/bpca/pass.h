// What the CPU's passes over a volume share: how threads divide it, and projecting as it is read.
// They compute in float32, or in float64 for float64, and touch each voxel's memory once.
#pragma once

#include "bpca/scores.h"
#include "common/parallel.h"

namespace hpkern::bpca {

inline constexpr int kTileStrips = 64;  // 16 KiB of a window of four lines
// A run is this many tiles, which are summed in float32 before float64 takes over.
inline constexpr int kRunTiles = 32;

// Number `index` of a sample's `count` equal parts.
struct Chunk {
  int64_t sample, index, count;

  // Backwards, a pass begins with what the preceding one left in the caches.
  template <class Body>
  void for_each_run(int64_t tiles, bool backwards, Body body) const {
    const int64_t begin = tiles * index / count, end = tiles * (index + 1) / count;
    for (int64_t runs = ceil_div(end - begin, kRunTiles), i = 0; i < runs; ++i) {
      const int64_t first = begin + (backwards ? runs - 1 - i : i) * kRunTiles;
      body(TileRange{sample, first, std::min(end, first + kRunTiles)});
    }
  }

  double* zeroed_row(const Tensor& sums) const {
    double* const row = sums.as<double>() + sample * sums.stride[0] + index * sums.stride[1];
    std::fill_n(row, sums.size[2], 0.0);
    return row;
  }
};

// Each thread makes a worker, and calls it with its share of the `chunks` of each sample. With two
// `rounds`, no two neighbours run at once.
template <class MakeWorker>
void for_each_chunk(const Launch& launch, const Windows& x, int64_t chunks, int rounds,
                    MakeWorker make_worker) {
  const int64_t values = x.size[0] * blocks_of(x) * taps_of(x);
  for (int round = 0; round < rounds; ++round) {
    const int64_t count = ceil_div(chunks - round, rounds);
    parallel_ranges(launch, x.size[0] * count, values, [&](int64_t begin, int64_t end) {
      auto worker = make_worker();
      for (int64_t task = begin; task < end; ++task) {
        worker(Chunk{task / count, task % count * rounds + round, chunks});
      }
    });
  }
}

// The coefficients of one group of lines, copied so that they can stay in registers.
template <class R, int Lines>
struct LineGroup {
  Vec<R> lines[Lines];

  LineGroup(const std::vector<Vec<R>>& all, int first) {
    for (int i = 0; i < Lines; ++i) lines[i] = all[first + i];
  }
  HPKERN_INLINE const Vec<R>& operator[](int line) const { return lines[line]; }

  // Lane by lane, (x - mean) . this
  HPKERN_INLINE Vec<R> dot(const Vec<R> (&x)[Lines], const LineGroup& mean) const {
    Vec<R> sum = (x[0] - mean[0]) * lines[0];
    for (int i = 1; i < Lines; ++i) sum += (x[i] - mean[i]) * lines[i];
    return sum;
  }
};

// y = xc . v, for a pass that was given y.
template <class R>
class Projection {
 public:
  Projection(const Packing<R>& packing, int tile_strips, const Tensor& y, Coefficients mean,
             Coefficients vector)
      : packing_(packing),
        all_means_(mean),
        all_vectors_(vector),
        scores_(y, tile_strips * packing.blocks),
        carried_(y && packing.lines > kMaxGroupLines ? tile_strips : 0) {}

  explicit operator bool() const { return bool(scores_); }

  void start(int64_t sample) {
    packing_.repeat(all_means_, sample, mean);
    packing_.repeat(all_vectors_, sample, vector_);
  }

  // What to call with each strip, for one group of lines. The groups must come in order.
  template <int Lines>
  HPKERN_INLINE auto of_line_group(int line) {
    return [&packing = packing_, mean = LineGroup<R, Lines>(mean, line),
            vector = LineGroup<R, Lines>(vector_, line), scores = scores_.values(),
            carried = carried_.data(), is_first = line == 0,
            is_last = line + Lines == packing_.lines](Strip<R> strip, const Vec<R>(&x)[Lines])
               HPKERN_INLINE_LAMBDA {
                 Vec<R> terms = vector.dot(x, mean);
                 if (!is_first) terms += carried[strip.index];
                 if (is_last) return packing.collect(scores + strip.first_block, terms);
                 carried[strip.index] = terms;
               };
  }

  void finish(const Tile<R>& tile) {
    if (scores_) scores_.write(tile);
  }

  std::vector<Vec<R>> mean;

 private:
  const Packing<R>& packing_;
  Coefficients all_means_, all_vectors_;
  Scores<R> scores_;
  std::vector<Vec<R>> vector_, carried_;
};

}  // namespace hpkern::bpca
