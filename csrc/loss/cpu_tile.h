// A run of one sample's voxels, with a row of values for each class, in a buffer that stays in the
// cache. Every type and layout is copied into such rows, so the arithmetic is written once, with
// vectors along the voxels. The rows are padded to whole vectors with voxels that have no label.
#pragma once

#include <algorithm>
#include <vector>

#include "common/volume.h"
#include "loss/cpu_labels.h"
#include "loss/cpu_math.h"
#include "loss/kernels.h"

namespace hpkern::loss {

// Lane i of `a` then `b`, when lanes whose number has this Bit trade places between the two.
template <int N, int Bit, bool Second>
constexpr int exchange(int lane) {
  if constexpr (Second) return lane & Bit ? N + lane : lane + Bit;
  return lane & Bit ? N + lane - Bit : lane;
}

// Transposes N rows of N values.
template <int N, class R>
HPKERN_INLINE void transpose(const R* source, int64_t source_step, R* target, int64_t target_step) {
  simd::Vec<R, N> rows[N];
  simd::unrolled<N>(
      [&]<int I>() HPKERN_INLINE_LAMBDA { rows[I] = simd::load<N>(source + I * source_step); });
  simd::unrolled<__builtin_ctz(N)>([&]<int Round>() HPKERN_INLINE_LAMBDA {
    simd::unrolled<N>([&]<int I>() HPKERN_INLINE_LAMBDA {
      if constexpr (constexpr int kBit = 1 << Round; !(I & kBit)) {
        const auto a = rows[I], b = rows[I + kBit];
        rows[I] = simd::shuffle<N, exchange<N, kBit, false>>(a, b);
        rows[I + kBit] = simd::shuffle<N, exchange<N, kBit, true>>(a, b);
      }
    });
  });
  simd::unrolled<N>([&]<int I>()
                        HPKERN_INLINE_LAMBDA { simd::store(target + I * target_step, rows[I]); });
}

template <class Source, class Target>
void convert_run(const Source* source, int64_t count, Target* target) {
  simd::for_each_vector<simd::kLanes<Real<Source>>>(
      0, count, [=]<int N>(int64_t i) HPKERN_INLINE_LAMBDA {
        simd::store(target + i, simd::load<N>(source + i));
      });
}

// Where a tile lies in a tensor, in bytes. The processor cannot foresee the jumps from one class to
// the next, so the arithmetic asks for the memory that comes after it, a little with each vector.
struct Prefetcher {
  uintptr_t address, class_step, vector_step;

  HPKERN_INLINE void operator()(int64_t c, int64_t i) const {
    __builtin_prefetch(reinterpret_cast<void*>(address + c * class_step + i * vector_step), 0, 2);
  }
};

// Voxels in a tile: a few thousand values in all, but rows long enough to stream from memory.
// The numbers were not tuned.
inline int64_t tile_size(int64_t classes) { return std::max<int64_t>(64 / classes, 4) * 64; }

template <class R>
class Tile {
 public:
  using Vector = simd::Vec<R>;
  static constexpr int kLanes = simd::kLanes<R>;

  const int64_t classes, capacity;
  int64_t sample = 0, first = 0, size = 0;

  Tile(const Tensor& logits, bool channels_last)
      : classes(logits.size[1]),
        capacity(tile_size(classes)),
        voxels_(count_voxels(logits)),
        channels_last_(channels_last),
        // One more vector, so that the rows do not all fall into the same sets of the cache.
        row_vectors_(capacity / kLanes + 1),
        rows_((ceil_div(classes, kLanes) * kLanes + kExtraRows) * row_vectors_),
        interleaved_(channels_last ? capacity * classes + kLanes : 0) {}

  Vector* row(int64_t c) { return &rows_[(kExtraRows + c) * row_vectors_]; }
  // Rows with one value for each voxel. `spare` is the kernel's own.
  Vector* labels() { return row(-1); }
  Vector* maxima() { return row(-2); }
  Vector* totals() { return row(-3); }
  Vector* spare() { return row(-4); }
  static R* scalars(Vector* row) { return reinterpret_cast<R*>(row); }
  int64_t vectors() const { return ceil_div(size, kLanes); }

  // Moves to the tile numbered `index` of a sample, and reads its logits.
  void load(const Tensor& logits, int64_t new_sample, int64_t index) {
    sample = new_sample, first = index * capacity, size = std::min(capacity, voxels_ - first);
    dispatch(logits, [&](const auto& volume) {
      if (channels_last_) {
        for_each_run(volume, [](auto* run, int64_t n, R* own) { convert_run(run, n, own); });
        for_each_square([&](R* interleaved, R* rows) {
          transpose<kLanes>(interleaved, classes, rows, row_vectors_ * kLanes);
        });
      }
      for (int64_t c = 0; c < classes; ++c) {
        if (!channels_last_) {
          convert_run(volume.at(sample, c, first), size, scalars(row(c)));
        }
        std::fill(scalars(row(c)) + size, scalars(row(c) + vectors()), 0);
      }
    });
  }

  // Writes the rows to the same place of a tensor like the logits.
  void store(const Tensor& out) {
    dispatch(out, [&](const auto& volume) {
      if (channels_last_) {
        for_each_square([&](R* interleaved, R* rows) {
          transpose<kLanes>(rows, row_vectors_ * kLanes, interleaved, classes);
        });
        for_each_run(volume, [](auto* run, int64_t n, R* own) { convert_run(own, n, run); });
      } else {
        for (int64_t c = 0; c < classes; ++c) {
          convert_run(scalars(row(c)), size, volume.at(sample, c, first));
        }
      }
    });
  }

  // Fills `labels` with classes and kNoLabel. Returns false if a label is out of range.
  bool load_labels(const Tensor& tensor, std::optional<int64_t> ignore_index) {
    labels()[vectors() - 1] = simd::broadcast<kLanes>(R(kNoLabel));
    bool all_known;
    dispatch_labels(tensor.dtype, [&]<class L>() {
      all_known = read_labels(tensor.as<L>() + sample * voxels_ + first, size, classes,
                              ignore_index, scalars(labels()));
    });
    return all_known;
  }

  // For the tile `ahead` places after this one, in a tensor like the logits.
  Prefetcher prefetcher(const Tensor& tensor, int ahead) const {
    Prefetcher result{};
    dispatch(tensor, [&]<class T>(const Volume<T>& volume) {
      const auto here = reinterpret_cast<uintptr_t>(volume.at(sample, 0, first));
      result = {here + ahead * capacity * volume.voxel_stride * sizeof(T),
                (channels_last_ ? capacity : volume.channel_stride) * sizeof(T),
                kLanes * sizeof(T)};
    });
    return result;
  }

  // Replaces each logit by exp(logit - its voxel's maximum). `totals` gets their sums.
  void exponentiate(const Prefetcher prefetch) {
    Vector *largest = maxima(), *total = totals();
    const int64_t count = vectors();
    std::copy_n(row(0), count, largest);
    for (int64_t c = 1; c < classes; ++c) {
      const Vector* values = row(c);
      for (int64_t i = 0; i < count; ++i) largest[i] = simd::max(values[i], largest[i]);
    }
    std::fill_n(total, count, Vector{});
    for (int64_t c = 0; c < classes; ++c) {
      Vector* values = row(c);
      for (int64_t i = 0; i < count; ++i) {
        prefetch(c, i);
        values[i] = exp(values[i] - largest[i]);
        total[i] += values[i];
      }
    }
  }

  // Replaces `totals` by the factors that make the rows probabilities, or 0 without a label.
  const Vector* invert_totals() {
    Vector *total = totals(), *label = labels();
    for (int64_t i = 0; i < vectors(); ++i) {
      total[i] = label[i] == kNoLabel ? Vector{} : 1 / total[i];
    }
    return total;
  }

 private:
  static constexpr int kExtraRows = 4;

  template <class Body>
  static void dispatch(const Tensor& tensor, Body body) {
    dispatch_float(tensor.dtype, [&]<class T>() {
      if constexpr (std::is_same_v<Real<T>, R>) body(Volume<T>(tensor));
    });
  }

  // Calls body(address, length, its place in interleaved_) for each unbroken run of the tile.
  template <class T, class Body>
  void for_each_run(const Volume<T>& volume, Body body) {
    const int64_t run = volume.voxel_stride == classes ? size : 1;
    for (int64_t voxel = 0; voxel < size; voxel += run) {
      body(volume.at(sample, 0, first + voxel), run * classes, &interleaved_[voxel * classes]);
    }
  }

  // Calls body(place in interleaved_, place in the rows) for squares of kLanes voxels and classes.
  // The last classes' square reaches into the next voxel, so it comes first and is overwritten.
  template <class Body>
  void for_each_square(Body body) {
    for (int64_t i = 0; i < vectors(); ++i) {
      for (int64_t c = (classes - 1) / kLanes * kLanes; c >= 0; c -= kLanes) {
        body(&interleaved_[i * kLanes * classes + c], scalars(row(c) + i));
      }
    }
  }

  const int64_t voxels_;
  const bool channels_last_;
  const int64_t row_vectors_;
  std::vector<Vector> rows_;
  std::vector<R> interleaved_;  // (voxels, classes): channels-last values on their way in or out
};

}  // namespace hpkern::loss
