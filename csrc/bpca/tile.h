// Moving runs of blocks between a tensor of any type and layout and a tile in the L1 cache, where
// each tap is one row of Real values. The arithmetic of cpu.cpp sees only tiles.
#pragma once

#include <memory>
#include <vector>

#include "bpca/kernels.h"
#include "bpca/math.h"
#include "common/simd.h"

namespace hpkern::bpca {

inline constexpr int kTileBlocks = 512;  // 16 KiB for 8 float32 taps
inline constexpr int kSlab = 4;          // taps that the arithmetic holds in registers together

// The processor's own prefetcher loses track of a block's interleaved rows. On Zen 5, at
// 32 x 80 x 96 x 112, prefetching this far ahead halves the time of a pass.
inline constexpr uintptr_t kAhead = 2048, kLine = 64;

HPKERN_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<void*>(address));
}

// Keeps memory busy during the long arithmetic of the moments, by going on where its read left off.
struct Lookahead {
  uintptr_t next = 0, streams[4] = {};  // byte offsets of taps that lie far apart
  int count = 0;

  HPKERN_INLINE void step() {
    for (int i = 0; i < count; ++i) prefetch(next + streams[i]);
    next += kLine;
  }
};

template <class R>
class Tile {
 public:
  static constexpr int kPitch = kTileBlocks + 16;  // rows 4 KiB apart would share cache sets

  // Rows past the last tap, up to a whole slab, hold zeros.
  explicit Tile(int taps) : taps(taps), rows_(ceil_div(taps, kSlab) * kSlab) {}

  R* operator[](int tap) { return rows_[tap].values; }

  const int taps;
  int count = 0;  // blocks held
  Lookahead ahead;

 private:
  struct alignas(64) Row {
    R values[kPitch];
  };
  std::vector<Row> rows_;
};

// A tensor of blocks, or of scores, which are blocks of one tap.
template <class R>
class Blocks {
 public:
  virtual ~Blocks() = default;
  virtual R first_block(int64_t sample, int tap) const = 0;
  virtual void read(int64_t sample, int64_t first, int count, Tile<R>& tile) const = 0;
  virtual void write(int64_t sample, int64_t first, Tile<R>& tile) const = 0;
};

// These take the storage types whose Real is R.
template <class R>
std::unique_ptr<const Blocks<R>> open_view(const Tensor& view);  // null if the tensor is absent

template <class R>
std::unique_ptr<const Blocks<R>> open_windows(const Windows& windows);

template <class R>
std::unique_ptr<const Blocks<R>> open(const Windows& x) {
  return x.is_view ? open_view<R>(x) : open_windows<R>(x);
}

// Makes the Kind<T> of a tensor's storage type.
template <template <class> class Kind, class R, class Source>
std::unique_ptr<const Blocks<R>> make_blocks(const Source& source) {
  std::unique_ptr<const Blocks<R>> blocks;
  dispatch_float(source.dtype, [&]<class T>() {
    if constexpr (std::is_same_v<Real<T>, R>) blocks = std::make_unique<Kind<T>>(source);
  });
  if (!blocks) throw std::invalid_argument("float64 tensors cannot be mixed with others");
  return blocks;
}

// The offset of a tensor's furthest element.
inline int64_t last_element(const Tensor& tensor) {
  int64_t last = 0;
  for (int axis = 0; axis < tensor.dims; ++axis) {
    last += (tensor.size[axis] - 1) * tensor.stride[axis];
  }
  return last;
}

}  // namespace hpkern::bpca
