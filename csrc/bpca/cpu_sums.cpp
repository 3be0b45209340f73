// The passes that sum over blocks: moments and correlate. Sums go from the registers, after each
// tile, to a run's vectors, and from those to the chunk's row in float64.
#include <cmath>
#include <functional>
#include <limits>

#include "bpca/products.h"

namespace hpkern::bpca {
namespace {

struct Summation {
  const Windows& x;
  const Tensor &sums, &y;
  Coefficients mean, vector;
};

template <class T, class R = Real<T>>
class MomentSummer {
 public:
  MomentSummer(const Summation& job, bool shared, const Packing<R>& packing)
      : job_(job),
        shared_(shared),
        packing_(packing),
        at_{taps_of(job.x)},
        x_(job.x, packing, tile_strips()),
        projection_(packing, tile_strips(), job.y, job.mean, job.vector),
        products_(packing, is_sparse()),
        anchor_(packing.lines),
        shift_(packing.lines),
        means_(at_.taps) {}

  void operator()(const Chunk& chunk) {
    double* const row = chunk.zeroed_row(job_.sums);
    const int64_t leader = shared_ ? 0 : chunk.sample;
    read_anchor(leader);
    if (chunk.sample == leader && chunk.index == 0) {
      for_each_tap([&](int i, int line, int tap) { row[at_.anchor(i)] = anchor_[line][tap]; });
    }
    projection_.start(chunk.sample);
    chunk.for_each_run(x_.tiles_per_sample, false, [&](TileRange run) { add_run(run, row); });
  }

 private:
  int strip_blocks() const { return std::min<int64_t>(packing_.blocks, job_.x.size[4]); }

  // Whether the products of empty lanes would cost more than the unaligned stores that avoid them.
  bool is_sparse() const {
    return (packing_.capacity - strip_blocks()) * at_.taps > 12 * packing_.capacity;
  }

  int tile_strips() const {
    const int vectors = packing_.lines <= 9 ? kTileStrips : kTileStrips / 2;
    return is_sparse() ? vectors * packing_.capacity / strip_blocks() : vectors;
  }

  template <class Body>
  void for_each_tap(Body body) const {
    for (int line = 0, i = 0; line < packing_.lines; ++line) {
      for (int tap = 0; tap < packing_.width; ++tap) body(i++, line, tap);
    }
  }

  void read_anchor(int64_t sample) {
    x_.start({sample, 0, 1}), x_.next();
    for (int line = 0; line < packing_.lines; ++line) anchor_[line] = x_.template peek<T>(line, 0);
  }

  // The median of three blocks: seldom an outlier, and exactly the background where most is that.
  void choose_shift(TileRange run) {
    x_.start(run), x_.next();
    for (int line = 0; line < packing_.lines; ++line) {
      const auto at = [&](int halves) { return x_.template peek<T>(line, halves); };
      const Vec<R> a = at(0), b = at(1), c = at(2);
      const Vec<R> median = simd::max(simd::min(a, b), simd::min(simd::max(a, b), c));
      shift_[line] = simd::permute(median, packing_.tap_of_lane);
    }
  }

  // A run is summed again, which is rare, if its squares leave float32's range, or if the shift is
  // so far from the mean that the scatter would lose its digits.
  void add_run(TileRange run, double* row) {
    constexpr double kMaxCancellation = 8;
    choose_shift(run);
    sum(run, 1);
    const R size = squares_ == 0 && varies_ ? std::numeric_limits<R>::min() : std::sqrt(squares_);
    const R scale = rescaling(size);
    if (scale != 1) {
      for (Vec<R>& each : shift_) each *= scale;
      sum(run, scale);
    }
    if (squares_ > kMaxCancellation * scatter_) {
      for_each_tap([&](int i, int line, int tap) {
        shift_[line] +=
            packing_.tap_of_lane == tap ? static_cast<R>(means_[i].from_shift) : Vec<R>{};
      });
      sum(run, scale);
    }

    const double unscale = 1.0 / scale;
    const int width = packing_.width;
    row[0] += count_;
    for_each_tap([&](int i, int line, int tap) {
      row[at_.sum(i)] += count_ * means_[i].from_anchor * unscale;
      for (int j = 0, other_line = 0, other_tap = 0; j <= i; ++j) {
        const int by = other_tap < tap ? other_tap - tap + width : other_tap - tap;
        const double product = products_.product(line, tap, other_line, by);
        row[at_.product(i, j)] +=
            unscale * unscale * product_about_anchor(product, count_, means_[i], means_[j]);
        if (++other_tap == width) other_tap = 0, ++other_line;
      }
    });
  }

  // Sums a run's products of d = x * scale - shift.
  void sum(TileRange run, R scale) {
    products_.clear();
    count_ = squares_ = scatter_ = 0, varies_ = false;
    for (x_.start(run); x_.next(); count_ += x_.blocks) {
      for_each_line_group(packing_.lines, [&]<int Lines>(int line) { stage<Lines>(line, scale); });
      projection_.finish(x_);
      products_.add_staged(x_);
    }
    for_each_tap([&](int i, int line, int tap) {
      const double mean = products_.sum(line, tap) / count_,
                   square = products_.product(line, tap, line, 0);
      means_[i] = {mean, shift_[line][tap], double{scale} * anchor_[line][tap]};
      squares_ += square, scatter_ += square - count_ * mean * mean;
    });
  }

  template <int Lines>
  [[gnu::noinline]] void stage(int line, R scale) {
    const LineGroup<R, Lines> shift(shift_, line);
    const auto project = projection_.template of_line_group<Lines>(line);
    auto keep = products_.template stager<Lines>(line);
    const bool projects = bool(projection_);
    Indices<R> bits = {};
    x_.template read<T, Lines>(line, [&](Strip<R> strip, const auto& x) HPKERN_INLINE_LAMBDA {
      if (projects) project(strip, x);
      Vec<R> d[Lines];
      for (int i = 0; i < Lines; ++i) {
        d[i] = strip.masked(x[i] * scale - shift[i]);
        bits |= reinterpret_cast<Indices<R>>(d[i]);
      }
      keep(strip, d);
    });
    varies_ = varies_ || simd::reduce(bits, std::bit_or{});
  }

  const Summation& job_;
  const bool shared_;
  const Packing<R>& packing_;
  const MomentRow at_;
  Tile<R> x_;
  Projection<R> projection_;
  Products<R> products_;
  std::vector<Vec<R>> anchor_, shift_;
  std::vector<RunMean<double>> means_;
  double count_, squares_, scatter_;  // the last two over all taps: about the shift, and the mean
  bool varies_;                       // whether any d is nonzero, though its square may vanish
};

template <class T, class R = Real<T>>
class Correlator {
 public:
  Correlator(const Summation& job, const Tensor& g, const Packing<R>& packing)
      : job_(job),
        packing_(packing),
        x_(job.x, packing, kTileStrips),
        g_(g, kTileStrips * packing.blocks),
        projection_(packing, kTileStrips, job.y, job.mean, job.vector) {}

  void operator()(const Chunk& chunk) {
    double* const row = chunk.zeroed_row(job_.sums);
    const int lines = packing_.lines, width = packing_.width;
    projection_.start(chunk.sample);
    chunk.for_each_run(x_.tiles_per_sample, false, [&](TileRange run) {
      sums_.assign(2 * lines + 1, Vec<R>{});
      for (x_.start(run); x_.next(); projection_.finish(x_)) {
        g_.read(x_);
        for_each_line_group(lines, [&]<int Lines>(int line) { correlate<Lines>(line); });
      }
      for (int line = 0; line < 2 * lines; ++line) {
        for (int tap = 0; tap < width; ++tap)
          row[line * width + tap] += packing_.total(sums_[line], tap);
      }
      row[2 * lines * width] += packing_.total(sums_.back(), 0);
    });
  }

 private:
  template <int Lines>
  [[gnu::noinline]] void correlate(int line) {
    const LineGroup<R, Lines> mean(projection_.mean, line);
    const auto project = projection_.template of_line_group<Lines>(line);
    const bool projects = bool(projection_);
    const R* const g = g_.values();
    Vec<R> weighted[Lines] = {}, plain[Lines] = {}, weights = {};
    x_.template read<T, Lines>(line, [&](Strip<R> strip, const auto& x) HPKERN_INLINE_LAMBDA {
      if (projects) project(strip, x);
      const Vec<R> weight = strip.masked(packing_.spread(g + strip.first_block));
      weights += weight;
      for (int i = 0; i < Lines; ++i) {
        const Vec<R> centred = strip.masked(x[i] - mean[i]);
        weighted[i] += centred * weight;
        plain[i] += centred;
      }
    });
    for (int i = 0; i < Lines; ++i) {
      sums_[line + i] += weighted[i];
      sums_[packing_.lines + line + i] += plain[i];
    }
    if (line == 0) sums_.back() += weights;
  }

  const Summation& job_;
  const Packing<R>& packing_;
  Tile<R> x_;
  Scores<R> g_;
  Projection<R> projection_;
  std::vector<Vec<R>> sums_;  // in the order of a row's entries
};

}  // namespace

void moments(Launch launch, Windows x, Tensor sums, bool shared, Tensor y, Tensor mean,
             Tensor components, int j) {
  const Summation job{x, sums, y, mean, {components, j}};
  dispatch_float(x.dtype, [&]<class T>() {
    const Packing<Real<T>> packing(x);
    for_each_chunk(launch, x, sums.size[1], 1,
                   [&] { return MomentSummer<T>(job, shared, packing); });
  });
}

void correlate(Launch launch, Windows x, Tensor g, Tensor sums, Tensor y, Tensor mean,
               Tensor components, int j) {
  const Summation job{x, sums, y, mean, {components, j}};
  dispatch_float(x.dtype, [&]<class T>() {
    const Packing<Real<T>> packing(x);
    for_each_chunk(launch, x, sums.size[1], 1, [&] { return Correlator<T>(job, g, packing); });
  });
}

}  // namespace hpkern::bpca
