// Threads take stretches of an image, a tile at a time: convert, map in place, convert back. Memory
// sees one read and one write of each byte. Arithmetic is float32.
#include <atomic>

#include "color/cpu_gentle.h"
#include "color/kernels.h"
#include "common/parallel.h"

namespace hpkern::color {
namespace {

constexpr int kStretch = 8 * Tile::kPixels;

// Pixels count this many times towards the work that justifies another thread.
constexpr int kCost = 3;

// Clamps to [0, 1]. Returns whether all values were within [-0.5, 1.5].
bool saturate(Tile& tile) {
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

void scale(Tile& tile, const Scaling scaling) {
  for (int at = 0; at < tile.count; at += kLanes) {
    tile.set(at, color::scale(tile.get(at), scaling));
  }
}

void apply(Tile& tile, const HsvBatch::Map map) {
  for (int at = 0; at < tile.count; at += kLanes) tile.set(at, map.apply<Math>(tile.get(at)));
}

// A loop of its own: with the rest of a map, the chain of dependent instructions would be too long
// for iterations to overlap.
void take_logs(const Tile& tile, float offset, Tile& logs) {
  const auto fill = [&](auto log) {
    for (int at = 0; at < tile.count; at += kLanes) {
      const Rgb<Floats> x = tile.get(at);
      logs.set(at, {log(x[0]), log(x[1]), log(x[2])});
    }
  };
  if (offset == 2) return fill([](Floats x) { return Math::log2_of_two_plus(x); });
  fill([offset](Floats x) { return Math::log2(x + offset); });
}

void apply(Tile& tile, const GentleMap map) {
  for (int at = 0; at < tile.count; at += kLanes) tile.set(at, map.apply(tile.get(at)));
}

void apply(Tile& tile, const LogAffineBatch::Map map) {
  Tile logs;
  take_logs(tile, map.offset, logs);
  for (int at = 0; at < tile.count; at += kLanes) {
    tile.set(at, map.apply<Math>(tile.get(at), logs.get(at)));
  }
}

void apply(Tile& tile, const BoundedBatch::Map map) {
  Tile logs;
  take_logs(tile, map.unbounded.offset, logs);
  for (int at = 0; at < tile.count; at += kLanes) {
    const Rgb<Floats> x = tile.get(at);
    tile.set(at, map.limit<Math>(x, map.unbounded.apply<Math>(x, logs.get(at))));
  }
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

template <class Batch>
bool map_batch(const Launch& launch, const Tensor& images, const Tensor& out, const Batch& batch,
               const Scaling& scaling) {
  return map_colours(launch, images, out, [&](int64_t image) {
    const auto map = batch.of(image);
    std::optional<GentleMap> gentle;
    if constexpr (std::is_same_v<Batch, LogAffineBatch>) gentle = GentleMap::of(map);
    return [&, map, gentle](Tile& tile) {
      gentle ? apply(tile, *gentle) : apply(tile, map);
      if (out.dtype != DType::kUInt8) scale(tile, scaling);
    };
  });
}

// A pixel as a row, times a matrix.
HPKERN_INLINE Rgb<Floats> times(const Rgb<Floats>& x, const float (&matrix)[3][3]) {
  Rgb<Floats> y;
  for (int c = 0; c < 3; ++c) y[c] = dot(x, {matrix[0][c], matrix[1][c], matrix[2][c]});
  return y;
}

}  // namespace

bool map_images(const Launch& launch, const Tensor& images, const Tensor& out,
                const AnyBatch& batch, const Scaling& scaling) {
  return std::visit([&](auto& each) { return map_batch(launch, images, out, each, scaling); },
                    batch);
}

bool separate(const Launch& launch, const Tensor& images, const Tensor& amounts,
              const StainSpace& space) {
  const auto change = [space](Tile& tile) {
    take_logs(tile, space.offset, tile);
    for (int at = 0; at < tile.count; at += kLanes) {
      Rgb<Floats> density = tile.get(at);
      for (int c = 0; c < 3; ++c) density[c] = (space.log2_white - density[c]) * kLn2;
      tile.set(at, times(density, space.unmix));
    }
  };
  return map_colours(launch, images, amounts, [&](int64_t) { return change; });
}

void combine(const Launch& launch, const Tensor& amounts, const Tensor& out,
             const StainSpace& space) {
  const auto change = [space](Tile& tile) {
    for (int at = 0; at < tile.count; at += kLanes) {
      Rgb<Floats> y = times(tile.get(at), space.mix);
      for (int c = 0; c < 3; ++c) {
        const Floats exponent = Math::clamp(space.log2_white - kLog2E * y[c], -64, 64);
        y[c] = y[c] == y[c] ? Math::saturate(Math::exp2(exponent) - space.offset) : y[c];
      }
      tile.set(at, y);
    }
  };
  map_tiles(launch, amounts, out, [&](int64_t) { return change; });
}

void log_affine_backward(const Launch& launch, const Tensor& images, const Tensor& grad_out,
                         const Tensor& grad_images, const Tensor& partials,
                         const LogAffineBatch& batch, const Scaling& scaling, int tile) {
  const View source(images), upstream(grad_out), target(grad_images);
  const int64_t count = images.size[0], tiles = partials.size[1];
  parallel_for(launch, count * tiles, kCost * count * source.pixels, [&](int64_t task) {
    const int64_t image = task / tiles, begin = task % tiles * tile;
    const int64_t end = std::min(begin + tile, source.pixels);
    const auto map = batch.of(image);
    Floats sums[6] = {};
    Tile stored, grad;
    for (int64_t first = begin; first < end; first += Tile::kPixels) {
      stored.read(source, image, first);
      grad.read(upstream, image, first);
      for (int at = 0; at < grad.count; at += kLanes) {
        grad.set(at, log_affine_gradient<Math>(map, batch.space, scaling, stored.get(at),
                                               grad.get(at), sums));
      }
      if (grad_images) grad.write(target, image, first);
    }
    for (int i = 0; i < 6; ++i) partials.as<float>()[6 * task + i] = simd::sum(sums[i]);
  });
}

}  // namespace hpkern::color
