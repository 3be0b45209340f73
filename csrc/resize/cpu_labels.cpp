// The second pass. A task is the few rows of labels that lie between the same four rows of scores,
// and it goes along them a tile at a time. A tile is up to one vector of neighbouring labels whose
// taps all lie in one window, so that a permutation fetches them.
//
// If each lane's eight corners have the same winner, that is its label, and no score is read.
// Otherwise the tile interpolates every class along the four rows, once, and each row of labels
// blends those four vectors. The arithmetic is Real<T>.
#include <vector>

#include "common/parallel.h"
#include "resize/cpu_windows.h"
#include "resize/kernels.h"

namespace hpkern::resize {
namespace {

constexpr int kMaxRun = 8;  // bounds a task's buffer of labels

// The two scores along an axis that an output lies between; see `taps` in reference.py.
struct Taps {
  int64_t lower, upper;
  double weight;  // of `upper`
};

Taps taps_of(int64_t output, int64_t size, int64_t out_size) {
  const int64_t unit = 2 * out_size;
  const int64_t position =
      std::clamp<int64_t>((2 * output + 1) * size - out_size, 0, (size - 1) * unit);
  const int64_t lower = position / unit, remainder = position % unit;
  if (remainder == 0) return {lower, lower, 0.5};
  return {lower, lower + 1, double(remainder) / unit};
}

// Consecutive outputs along the depth or the height that have the same taps.
struct Run {
  int64_t first, taps[2];
  int count;
  double weights[kMaxRun];
};

std::vector<Run> find_runs(int64_t start, int64_t size, int64_t out_start, int64_t out_size,
                           int64_t outputs) {
  std::vector<Run> runs;
  for (int64_t output = 0; output < outputs; ++output) {
    const Taps taps = taps_of(out_start + output, size, out_size);
    const Run next{output, {taps.lower - start, taps.upper - start}, 0, {}};
    if (runs.empty() || runs.back().count == kMaxRun ||
        !std::equal(next.taps, next.taps + 2, runs.back().taps)) {
      runs.push_back(next);
    }
    runs.back().weights[runs.back().count++] = taps.weight;
  }
  return runs;
}

template <class R>
struct Tile {
  using V = simd::Vec<R>;
  decltype(V{} < V{}) lower, upper;  // lanes of the window
  V weight;
  int64_t first, window;  // columns of the labels and of the scores
};

// A tile's spare lanes repeat its last label, and the next tile overwrites them.
template <class R>
std::vector<Tile<R>> find_tiles(int64_t width, int64_t out_width) {
  std::vector<Tile<R>> tiles;
  for (int64_t output = 0; output < out_width;) {
    Taps taps = taps_of(output, width, out_width);
    Tile<R> tile{{}, {}, {}, output, window_start<R>(taps.lower, width)};
    for (int lane = 0; lane < simd::kLanes<R>; ++lane) {
      const Taps next = taps_of(output, width, out_width);
      if (output < out_width && next.upper < tile.window + simd::kLanes<R>) {
        taps = next;
        ++output;
      }
      tile.lower[lane] = taps.lower - tile.window;
      tile.upper[lane] = taps.upper - tile.window;
      tile.weight[lane] = taps.weight;
    }
    tiles.push_back(tile);
  }
  return tiles;
}

void copy_labels(const int32_t* row, const Tensor& labels, int64_t offset) {
  const auto copy_to = [&](auto* data) { std::copy_n(row, labels.size[3], data + offset); };
  if (labels.dtype == DType::kUInt8) copy_to(labels.as<uint8_t>());
  if (labels.dtype == DType::kInt16) copy_to(labels.as<int16_t>());
  if (labels.dtype == DType::kInt32) copy_to(labels.as<int32_t>());
  if (labels.dtype == DType::kInt64) copy_to(labels.as<int64_t>());
}

// One thread's buffers, and its work on a task.
template <class T>
class Labeller {
  using R = Real<T>;
  using V = simd::Vec<R>;
  static constexpr int kLanes = simd::kLanes<R>, kRows = 4;

 public:
  Labeller(const Tensor& scores, const Tensor& winners, const Tensor& labels)
      : scores_(scores),
        winners_(winners),
        labels_(labels),
        read_scores_(scores.size[4], scores.stride[4]),
        read_winners_(scores.size[4], 1),
        pitch_(labels.size[3] + kLanes),
        interpolated_(scores.size[1] * kRows) {}

  void run(int64_t sample, const Run& z, const Run& y, const std::vector<Tile<R>>& tiles) {
    const int count = z.count * y.count;
    buffer_.resize(std::max<size_t>(buffer_.size(), count * pitch_));
    R weights[kMaxRun * kMaxRun][kRows];
    int64_t score_rows[kRows], winner_rows[kRows];
    for (int row = 0; row < kRows; ++row) {
      const int64_t z_tap = z.taps[row / 2], y_tap = y.taps[row % 2];
      score_rows[row] =
          sample * scores_.stride[0] + z_tap * scores_.stride[2] + y_tap * scores_.stride[3];
      winner_rows[row] =
          ((sample * scores_.size[2] + z_tap) * scores_.size[3] + y_tap) * scores_.size[4];
      for (int i = 0; i < z.count; ++i) {
        for (int j = 0; j < y.count; ++j) {
          weights[i * y.count + j][row] = (row / 2 == 1 ? z.weights[i] : 1 - z.weights[i]) *
                                          (row % 2 == 1 ? y.weights[j] : 1 - y.weights[j]);
        }
      }
    }
    for (const Tile<R>& tile : tiles) {
      V winner{};
      const bool is_decided = winners_ && corners_agree(tile, winner_rows, winner);
      if (!is_decided) interpolate_rows(tile, score_rows);
      for (int i = 0; i < count; ++i) {
        const V label = is_decided ? winner : best_class(weights[i]);
        simd::store(&buffer_[i * pitch_ + tile.first], simd::convert<int32_t>(label));
      }
    }
    for (int i = 0; i < count; ++i) {
      const int64_t slice = sample * labels_.size[1] + z.first + i / y.count;
      const int64_t row = slice * labels_.size[2] + y.first + i % y.count;
      copy_labels(&buffer_[i * pitch_], labels_, row * labels_.size[3]);
    }
  }

 private:
  HPKERN_INLINE bool corners_agree(const Tile<R>& tile, const int64_t* rows, V& winner) const {
    const R* first = winners_.as<R>() + tile.window;
    const V window = read_winners_(first + rows[0]);
    V agreed = window;
    for (int row = 1; row < kRows; ++row) {
      agreed = read_winners_(first + rows[row]) == window ? agreed : kNoWinner<R>;
    }
    winner = simd::permute(agreed, tile.lower);
    return simd::reduce(winner == simd::permute(agreed, tile.upper),
                        [](auto a, auto b) HPKERN_INLINE_LAMBDA { return a & b; });
  }

  HPKERN_INLINE void interpolate_rows(const Tile<R>& tile, const int64_t* rows) {
    const T* first = scores_.as<T>() + tile.window * scores_.stride[4];
    const V upper_weight = tile.weight, lower_weight = 1 - upper_weight;
    for (int64_t k = 0; k < scores_.size[1]; ++k) {
      for (int row = 0; row < kRows; ++row) {
        const V window = read_scores_(first + k * scores_.stride[1] + rows[row]);
        interpolated_[k * kRows + row] = lower_weight * simd::permute(window, tile.lower) +
                                         upper_weight * simd::permute(window, tile.upper);
      }
    }
  }

  HPKERN_INLINE V best_class(const R* weights) const {
    Best<R> best;
    V label = simd::broadcast<kLanes>(R(scores_.size[1] - 1));
    for (int64_t k = scores_.size[1] - 1; k >= 0; --k, label -= 1) {
      const V* rows = &interpolated_[k * kRows];
      // Added in pairs, four quarters of a score give exactly that score.
      best.offer((weights[0] * rows[0] + weights[1] * rows[1]) +
                     (weights[2] * rows[2] + weights[3] * rows[3]),
                 label);
    }
    return best.label;
  }

  const Tensor scores_, winners_, labels_;
  const WindowReader<T> read_scores_;
  const WindowReader<R> read_winners_;
  const int64_t pitch_;
  std::vector<V> interpolated_;  // (K, kRows)
  std::vector<int32_t> buffer_;  // (the task's rows of labels, pitch_)
};

}  // namespace

void find_labels(const Launch& launch, const Tensor& scores, const Tensor& winners,
                 const Tensor& labels, int64_t start, int64_t depth, int64_t out_start,
                 int64_t out_depth) {
  const auto z_runs = find_runs(start, depth, out_start, out_depth, labels.size[1]);
  const auto y_runs = find_runs(0, scores.size[3], 0, labels.size[2], labels.size[2]);
  const int64_t samples = labels.size[0], tasks_per_sample = z_runs.size() * y_runs.size();
  const int64_t work = samples * labels.size[1] * labels.size[2] * labels.size[3] * scores.size[1];
  dispatch_float(scores.dtype, [&]<class T>() {
    const auto tiles = find_tiles<Real<T>>(scores.size[4], labels.size[3]);
    parallel_ranges(launch, samples * tasks_per_sample, work, [&](int64_t begin, int64_t end) {
      Labeller<T> labeller(scores, winners, labels);
      for (int64_t task = begin; task < end; ++task) {
        labeller.run(task / tasks_per_sample, z_runs[task % tasks_per_sample / y_runs.size()],
                     y_runs[task % y_runs.size()], tiles);
      }
    });
  });
}

}  // namespace hpkern::resize
