// The loop that the CPU's colour kernels share. A task is a few consecutive tiles of one image.
// Each tile is converted to float32, changed in L1 and converted back, so memory sees one read and
// one write of each byte.
#pragma once

#include <atomic>

#include "color/cpu_math.h"
#include "color/kernels.h"
#include "common/parallel.h"

namespace hpkern::color {

inline constexpr int kPixelsPerTask = 8 * Tile::kPixels;

// A pixel counts as this many elements towards the work that justifies another thread.
inline constexpr int kWorkPerPixel = 3;

// Clamps to [0, 1]. Returns whether all values were within [-0.5, 1.5].
inline bool saturate(Tile& tile) {
  Words distance = {};  // Compared as integers, magnitudes keep their order and NaN is the largest.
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

// The logarithms get a loop of their own. Together with the rest of a map, the chain of dependent
// instructions would be too long for the processor to overlap iterations.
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

// Moves each colour of `tile` towards its `changed` colour, by its weight in the gamut.
inline void blend_within(const Gamut gamut, const Tile& changed, Tile& tile) {
  for (int at = 0; at < tile.count; at += kLanes) {
    tile.set(at, gamut.blend<Math>(tile.get(at), saturate<Math>(changed.get(at))));
  }
}

// Reads each tile, and hands it to the function that visitor_for(image) returns.
template <class VisitorFor>
void for_each_tile(const Launch& launch, const Tensor& images, VisitorFor visitor_for) {
  const View source(images);
  const int64_t count = images.size[0], tasks = ceil_div(source.pixels, kPixelsPerTask);
  parallel_for(launch, count * tasks, kWorkPerPixel * count * source.pixels, [&](int64_t task) {
    const int64_t image = task / tasks, begin = task % tasks * kPixelsPerTask;
    const int64_t end = std::min(begin + kPixelsPerTask, source.pixels);
    const auto visit = visitor_for(image);
    Tile tile;
    for (int64_t first = begin; first < end; first += Tile::kPixels) {
      tile.read(source, image, first);
      visit(tile);
    }
  });
}

// Clamps each tile, changes it in place with the function that change_for(image) returns, and
// writes it to `out`.
template <class ChangeFor>
void map_colours(const Launch& launch, const Tensor& images, const Tensor& out,
                 const Tensor& in_range, ChangeFor change_for) {
  const View target(out);
  std::atomic<bool> all_in_range = true;
  for_each_tile(launch, images, [&](int64_t image) {
    return [&, image, change = change_for(image)](Tile& tile) {
      if (images.dtype != DType::kUInt8 && !saturate(tile)) all_in_range = false;
      change(tile);
      tile.write(target, image, tile.start);
    };
  });
  if (in_range && !all_in_range) *in_range.as<int32_t>() = 0;
}

}  // namespace hpkern::color
