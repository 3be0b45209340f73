// The passes over the volume. A task takes a chunk of one sample, tile by tile (tile.h): it reads
// each input once, computes across blocks in the lanes of float32 vectors (float64 for float64),
// and writes each output once. A tile's sums are added to the chunk's in float64.
#include <algorithm>

#include "bpca/tile.h"
#include "common/parallel.h"

namespace hpkern::bpca {
namespace {

using simd::kLanes;
using simd::Vec;

template <class R>
HPKERN_INLINE Vec<R> load(const R* source) {
  return simd::load<kLanes<R>>(source);
}

template <class R>
std::vector<R> of_sample(const Coefficients& coefficients, int64_t sample, int taps) {
  std::vector<R> values(ceil_div(taps, kSlab) * kSlab);
  for (int tap = 0; tap < taps; ++tap) values[tap] = coefficients.at<R>(sample, tap);
  return values;
}

// Fills a row from `count` to the end of its last vector with a value that adds nothing to a sum.
template <class R>
void pad(R* row, int count, R neutral) {
  if (count % kLanes<R>) simd::store(row + count, neutral - Vec<R>{});
}

constexpr int kUnroll = 4;  // independent chains of multiply-adds

template <class R>
void project_tile(Tile<R>& x, const R* mean, const R* vector, Tile<R>& y) {
  y.count = x.count;
  for (int i = 0; i < y.count; i += kUnroll * kLanes<R>) {
    Vec<R> score[kUnroll] = {};
    for (int tap = 0; tap < x.taps; ++tap) {
      for (int u = 0; u < kUnroll; ++u) {
        score[u] += (load(x[tap] + i + u * kLanes<R>) - mean[tap]) * vector[tap];
      }
    }
    for (int u = 0; u < kUnroll; ++u) simd::store(y[0] + i + u * kLanes<R>, score[u]);
  }
}

// Overwrites x. Without `twist` it is not read.
template <class R>
void expand_tile(Tile<R>& g, const R* vector, const R* offset, const R* mean, const R* twist,
                 Tile<R>& x) {
  const int count = x.count = g.count, taps = x.taps;
  for (int i = 0; i < count; i += kUnroll * kLanes<R>) {
    Vec<R> along[kUnroll], score[kUnroll] = {};
    for (int u = 0; u < kUnroll; ++u) along[u] = load(g[0] + i + u * kLanes<R>);
    for (int tap = 0; twist && tap < taps; ++tap) {
      for (int u = 0; u < kUnroll; ++u) {
        const Vec<R> centred = load(x[tap] + i + u * kLanes<R>) - mean[tap];
        along[u] += centred * twist[tap];
        score[u] += centred * vector[tap];
      }
    }
    for (int tap = 0; tap < taps; ++tap) {
      const R v = vector[tap], shift = offset[tap], turn = twist ? twist[tap] : 0;
      R* const row = x[tap] + i;
      for (int u = 0; u < kUnroll; ++u) {
        simd::store(row + u * kLanes<R>, along[u] * v + (score[u] * turn + shift));
      }
    }
  }
}

template <class R>
void correlate_tile(Tile<R>& x, Tile<R>& g, const R* mean, double* sums) {
  pad<R>(g[0], x.count, 0);
  for (int tap = 0; tap < x.taps; ++tap) pad(x[tap], x.count, mean[tap]);
  for (int slab = 0; slab < x.taps; slab += kSlab) {
    Vec<R> weighted[kSlab] = {}, plain[kSlab] = {}, weights = {};
    for (int i = 0; i < x.count; i += kLanes<R>) {
      const Vec<R> weight = load(g[0] + i);
      weights += weight;
      for (int a = 0; a < kSlab; ++a) {
        const Vec<R> centred = load(x[slab + a] + i) - mean[slab + a];
        weighted[a] += centred * weight;
        plain[a] += centred;
      }
    }
#pragma GCC unroll 4
    for (int a = 0; a < kSlab; ++a) {
      if (slab + a >= x.taps) break;
      sums[slab + a] += simd::sum(weighted[a]);
      sums[x.taps + slab + a] += simd::sum(plain[a]);
    }
    if (slab == 0) sums[2 * x.taps] += simd::sum(weights);
  }
}

// Adds tiles to one row of moments. Each tile is a run, summed about a shift from its own values.
template <class R>
class MomentSums {
 public:
  MomentSums(double* row, int taps)
      : row_(row), at_{taps}, anchor_(taps), runs_(ceil_div(taps, kSlab) * kSlab) {}

  double& anchor(int tap) { return anchor_[tap]; }

  // Makes x = (x - shift) * scale, and returns the largest magnitude.
  R centre(Tile<R>& x, R scale) {
    const int count = x.count;
    Vec<R> largest = {};
    for (int slab = 0; slab < x.taps; slab += kSlab) {
      R* const rows = x[slab];
      R shift[kSlab];
      for (int a = 0; a < kSlab; ++a) {
        // The median of three, since an outlier as the shift would cost the other blocks their
        // digits.
        const R* const row = x[slab + a];
        const R first = row[0], middle = row[count / 2], last = row[count - 1];
        shift[a] = simd::max(simd::min(first, last), simd::min(simd::max(first, last), middle));
        pad(x[slab + a], count, shift[a]);
      }
      Vec<R> sums[kSlab] = {}, extreme[kSlab] = {};
      for (int i = 0; i < count; i += kLanes<R>) {
        if (i / kLanes<R> % 2) x.ahead.step();
        for (int a = 0; a < kSlab; ++a) {
          R* const slot = rows + a * Tile<R>::kPitch + i;
          const Vec<R> d = load(slot) * scale - shift[a] * scale;
          simd::store(slot, d);
          sums[a] += d;
          extreme[a] = simd::max(simd::abs(d), extreme[a]);
        }
      }
#pragma GCC unroll 4
      for (int a = 0; a < kSlab; ++a) {
        if (slab + a >= x.taps) break;
        runs_[slab + a] = {simd::sum(sums[a]) / count, shift[a] * scale, anchor_[slab + a] * scale};
        largest = simd::max(extreme[a], largest);
      }
    }
    return simd::largest(largest);
  }

  void add_centred(Tile<R>& x, double scale) {
    constexpr int kRows = simd::kBytes == 64 ? kSlab : kSlab / 2;  // what the registers hold
    const double unscale = 1 / scale;
    row_[0] += x.count;
    for (int tap = 0; tap < x.taps; ++tap)
      row_[at_.sum(tap)] += x.count * runs_[tap].from_anchor * unscale;
    for (int slab = 0; slab < x.taps; slab += kSlab) {
      add_products<kSlab, true>(x, slab, slab, unscale);
      for (int columns = 0; columns < slab; columns += kSlab) {
        for (int rows = slab; rows < std::min(slab + kSlab, x.taps); rows += kRows) {
          add_products<kRows, false>(x, rows, columns, unscale);
        }
      }
    }
  }

 private:
  template <int Rows, bool Diagonal>
  void add_products(Tile<R>& x, int row, int column, double unscale) {
    Vec<R> products[Rows][kSlab] = {};
    for (int i = 0; i < x.count; i += kLanes<R>) {
      if (i / kLanes<R> % 2) x.ahead.step();
      Vec<R> right[kSlab];
      for (int b = 0; b < kSlab; ++b) right[b] = load(x[column + b] + i);
      for (int a = 0; a < Rows; ++a) {
        const Vec<R> left = Diagonal ? right[a] : load(x[row + a] + i);
        for (int b = 0; b < kSlab; ++b) {
          if (!Diagonal || b <= a) products[a][b] += left * right[b];
        }
      }
    }
#pragma GCC unroll 4
    for (int a = 0; a < Rows; ++a) {
      if (row + a >= x.taps) break;
      double* const totals = row_ + at_.product(row + a, column);
#pragma GCC unroll 4
      for (int b = 0; b < (Diagonal ? a + 1 : kSlab); ++b) {
        totals[b] += unscale * unscale *
                     product_about_anchor<R>(simd::sum(products[a][b]), x.count, runs_[row + a],
                                             runs_[column + b]);
      }
    }
  }

  double* row_;
  MomentRow at_;
  std::vector<double> anchor_;
  std::vector<RunMean<R>> runs_;
};

struct Chunk {
  int64_t sample, index, begin, end;

  template <class Body>
  void for_each_tile(Body body) const {
    for (int64_t first = begin; first < end; first += kTileBlocks) {
      body(first, static_cast<int>(std::min<int64_t>(kTileBlocks, end - first)));
    }
  }

  // From the end, in stretches, to begin with what the preceding pass left in the caches.
  template <class Body>
  void for_each_tile_backwards(Body body) const {
    constexpr int64_t kStretch = 16 * kTileBlocks;
    for (int64_t i = ceil_div(end - begin, kStretch) - 1; i >= 0; --i) {
      const int64_t first = begin + i * kStretch;
      Chunk{sample, index, first, std::min(end, first + kStretch)}.for_each_tile(body);
    }
  }

  double* zeroed_row(const Tensor& sums) const {
    double* const row = sums.as<double>() + sample * sums.stride[0] + index * sums.stride[1];
    std::fill_n(row, sums.size[2], 0.0);
    return row;
  }
};

// Splits each sample of x into `chunks` ranges of whole tiles. With two `rounds`, no two neighbours
// run at once.
template <class Body>
void for_each_chunk(const Launch& launch, const Tensor& x, int64_t chunks, int rounds, Body body) {
  const int64_t blocks = blocks_of(x), tiles = ceil_div(blocks, kTileBlocks);
  const auto edge = [&](int64_t i) { return std::min(blocks, tiles * i / chunks * kTileBlocks); };
  for (int round = 0; round < rounds; ++round) {
    const int64_t count = ceil_div(chunks - round, rounds);
    parallel_for(launch, x.size[0] * count, x.size[0] * blocks * taps_of(x), [&](int64_t task) {
      const int64_t index = task % count * rounds + round;
      body(Chunk{task / count, index, edge(index), edge(index + 1)});
    });
  }
}

// Enough to keep the threads even, for passes whose result does not depend on the split.
int64_t even_chunks(const Launch& launch, const Tensor& x) {
  return x.size[0] % launch.workers && x.size[0] < 8 * launch.workers ? launch.workers : 1;
}

// So long that only neighbours share a voxel. Their number fixes the order of its additions, so it
// does not depend on the threads.
int64_t overlapping_chunks(const Windows& x) {
  constexpr int64_t kFewestTiles = 16;
  int64_t reach = 0;  // in blocks
  for (int index = 0; index < 4; ++index) {
    const Windows::Axis& axis = x.axes[index];
    const int64_t count = x.size[1 + index];
    reach = reach * count + std::min((axis.kernel - 1) * axis.dilation / axis.step, count - 1);
  }
  const int64_t tiles = std::max(ceil_div(reach, kTileBlocks), kFewestTiles);
  return std::max<int64_t>(ceil_div(blocks_of(x), kTileBlocks) / tiles, 1);
}

// The projection that a pass makes of each tile it reads, if it was given y.
template <class R>
class Projector {
 public:
  Projector(const Blocks<R>* y, int64_t sample, int taps, Coefficients mean, Coefficients vector)
      : mean(of_sample<R>(mean, sample, taps)),
        y_(y),
        sample_(sample),
        vector_(of_sample<R>(vector, sample, taps)),
        scores_(y ? 1 : 0) {}

  void operator()(Tile<R>& x, int64_t first) {
    if (!y_) return;
    project_tile(x, mean.data(), vector_.data(), scores_);
    y_->write(sample_, first, scores_);
  }

  const std::vector<R> mean;

 private:
  const Blocks<R>* y_;
  int64_t sample_;
  std::vector<R> vector_;
  Tile<R> scores_;
};

}  // namespace

void moments(Launch launch, Windows x, Tensor sums, bool shared, Tensor y, Tensor mean,
             Tensor components, int j) {
  dispatch_real(x.dtype, [&]<class R>() {
    const auto input = open<R>(x), output = open_view<R>(y);
    const int taps = taps_of(x);
    for_each_chunk(launch, x, sums.size[1], 1, [&](Chunk chunk) {
      Tile<R> tile(taps);
      Projector<R> project(output.get(), chunk.sample, taps, mean, {components, j});
      double* const row = chunk.zeroed_row(sums);
      MomentSums<R> moments(row, taps);
      const int64_t leader = shared ? 0 : chunk.sample;
      for (int tap = 0; tap < taps; ++tap) {
        moments.anchor(tap) = input->first_block(leader, tap);
        if (chunk.sample == leader && chunk.index == 0) {
          row[MomentRow{taps}.anchor(tap)] = moments.anchor(tap);
        }
      }
      chunk.for_each_tile([&](int64_t first, int count) {
        input->read(chunk.sample, first, count, tile);
        project(tile, first);
        const R scale = rescaling(moments.centre(tile, 1));
        if (scale != 1) {
          input->read(chunk.sample, first, count, tile);
          moments.centre(tile, scale);
        }
        moments.add_centred(tile, scale);
      });
    });
  });
}

void project(Launch launch, Windows x, Tensor y, Tensor mean, Tensor components, int j) {
  dispatch_real(x.dtype, [&]<class R>() {
    const auto input = open<R>(x), output = open_view<R>(y);
    for_each_chunk(launch, x, even_chunks(launch, x), 1, [&](Chunk chunk) {
      Tile<R> tile(taps_of(x));
      Projector<R> project(output.get(), chunk.sample, tile.taps, mean, {components, j});
      chunk.for_each_tile_backwards([&](int64_t first, int count) {
        input->read(chunk.sample, first, count, tile);
        project(tile, first);
      });
    });
  });
}

void correlate(Launch launch, Windows x, Tensor g, Tensor sums, Tensor y, Tensor mean,
               Tensor components, int j) {
  dispatch_real(x.dtype, [&]<class R>() {
    const auto input = open<R>(x), weights = open_view<R>(g), output = open_view<R>(y);
    for_each_chunk(launch, x, sums.size[1], 1, [&](Chunk chunk) {
      Tile<R> tile(taps_of(x)), scores(1);
      Projector<R> project(output.get(), chunk.sample, tile.taps, mean, {components, j});
      double* const row = chunk.zeroed_row(sums);
      chunk.for_each_tile([&](int64_t first, int count) {
        input->read(chunk.sample, first, count, tile);
        weights->read(chunk.sample, first, count, scores);
        project(tile, first);
        correlate_tile(tile, scores, project.mean.data(), row);
      });
    });
  });
}

void expand(Launch launch, Windows out, Tensor g, Tensor components, int j, Tensor offset,
            Windows x, Tensor mean, Tensor twist) {
  dispatch_real(out.dtype, [&]<class R>() {
    const auto output = open<R>(out), weights = open_view<R>(g), input = open<R>(x);
    const int64_t chunks = out.is_view ? even_chunks(launch, out) : overlapping_chunks(out);
    for_each_chunk(launch, out, chunks, out.is_view ? 1 : 2, [&](Chunk chunk) {
      Tile<R> tile(taps_of(out)), scores(1);
      const auto row = [&](Coefficients all) { return of_sample<R>(all, chunk.sample, tile.taps); };
      const auto vector = row({components, j}), shift = row(offset), centre = row(mean),
                 turn = row(twist);
      chunk.for_each_tile_backwards([&](int64_t first, int count) {
        if (input) input->read(chunk.sample, first, count, tile);
        weights->read(chunk.sample, first, count, scores);
        expand_tile(scores, vector.data(), shift.data(), centre.data(),
                    input ? turn.data() : nullptr, tile);
        output->write(chunk.sample, first, tile);
      });
    });
  });
}

}  // namespace hpkern::bpca
