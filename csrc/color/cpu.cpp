// The maps that the GPUs have too, and the gradient of jitter.
#include "color/cpu_gentle.h"
#include "color/cpu_tiles.h"

namespace hpkern::color {
namespace {

void scale(Tile& tile, const Scaling scaling) {
  for (int at = 0; at < tile.count; at += kLanes) {
    tile.set(at, color::scale(tile.get(at), scaling));
  }
}

void apply(Tile& tile, const HsvBatch::Map map) {
  for (int at = 0; at < tile.count; at += kLanes) tile.set(at, map.apply<Math>(tile.get(at)));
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

}  // namespace

bool map_images(const Launch& launch, const Tensor& images, const Tensor& out,
                const AnyBatch& batch, const Scaling& scaling) {
  return std::visit([&](auto& each) { return map_batch(launch, images, out, each, scaling); },
                    batch);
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
