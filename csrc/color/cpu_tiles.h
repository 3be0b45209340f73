// Threads take stretches of an image, a tile at a time: convert, map in place, convert back. Memory
// sees one read and one write of each byte. Arithmetic is float32.
#pragma once

#include <atomic>

#include "color/cpu_math.h"
#include "color/kernels.h"
#include "common/parallel.h"

namespace hpkern::color {

inline constexpr int kStretch = 8 * Tile::kPixels;

// Pixels count this many times towards the work that justifies another thread.
inline constexpr int kCost = 3;

// Clamps to [0, 1]. Returns whether all values were within [-0.5, 1.5].
inline bool saturate(Tile& tile) {
  Words distance = {};  // as integers, sizes keep their order and NaN is the largest
  for (int at = 0; at < tile.count; at += kLanes) {
    Rgb<Floats> x = tile.get(at);
    for (int c = 0; c < 3; ++c) {
      distance = simd::max(distance, (Words)Math::abs(x[c] - 0.5f));
      x[c] = Math::saturate(x[c]);
    }
    tile.set(at, x);
  }
  return simd::largest(distance) <= 0x3f800000;
}

// A loop of its own: with the rest of a map, the chain of dependent instructions would be too long
// for iterations to overlap.
inline void take_logs(const Tile& tile, float offset, Tile& logs) {
  const auto fill = [&](auto log) {
    for (int at = 0; at < tile.count; at += kLanes) {
      const Rgb<Floats> x = tile.get(at);
      logs.set(at, {log(x[0]), log(x[1]), log(x[2])});
    }
  };
  if (offset == 2) return fill([](Floats x) { return Math::log2_of_two_plus(x); });
  fill([offset](Floats x) { return Math::log2(x + offset); });
}

// Reads each tile, changes it with the function that change_for(image) returns, and writes it.
template <class ChangeFor>
void map_tiles(const Launch& launch, const Tensor& images, const Tensor& out,
               ChangeFor change_for) {
  const View source(images), target(out);
  const int64_t count = images.size[0], stretches = ceil_div(source.pixels, kStretch);
  parallel_for(launch, count * stretches, kCost * count * source.pixels, [&](int64_t task) {
    const int64_t image = task / stretches, begin = task % stretches * kStretch;
    const int64_t end = std::min(begin + kStretch, source.pixels);
    const auto change = change_for(image);
    Tile tile;
    for (int64_t first = begin; first < end; first += Tile::kPixels) {
      tile.read(source, image, first);
      change(tile);
      tile.write(target, image, first);
    }
  });
}

// The same for colours, which are clamped first. Returns whether all were in range.
template <class ChangeFor>
bool map_colours(const Launch& launch, const Tensor& images, const Tensor& out,
                 ChangeFor change_for) {
  std::atomic<bool> in_range = true;
  map_tiles(launch, images, out, [&](int64_t image) {
    return [&, change = change_for(image)](Tile& tile) {
      if (images.dtype != DType::kUInt8 && !saturate(tile)) in_range = false;
      change(tile);
    };
  });
  return in_range;
}

}  // namespace hpkern::color
