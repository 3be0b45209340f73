// The log-affine and HSV maps, and the gradient of stain jitter.
#include "color/cpu_low_order.h"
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

void apply(Tile& tile, const LowOrderMap map) {
  for (int at = 0; at < tile.count; at += kLanes) tile.set(at, map.apply(tile.get(at)));
}

void apply(Tile& tile, const LogAffineBatch::Map map) {
  Tile logs;
  take_logs(tile, map.offset, logs);
  for (int at = 0; at < tile.count; at += kLanes) {
    tile.set(at, map.apply<Math>(tile.get(at), logs.get(at)));
  }
}

void apply(Tile& tile, const BoundedBatch::Map& map) {
  const LogAffineBatch::Map unbounded = map.unbounded;
  Tile changed;
  take_logs(tile, unbounded.offset, changed);
  for (int at = 0; at < tile.count; at += kLanes) {
    changed.set(at, unbounded.apply<Math>(tile.get(at), changed.get(at)));
  }
  const BoundedBatch::Limits limits = map.limits;
  for (int at = 0; at < tile.count; at += kLanes) {
    tile.set(at, limits.apply<Math>(tile.get(at), changed.get(at)));
  }
}

template <class Batch>
void map_batch(const Launch& launch, const Tensor& images, const Tensor& out,
               const Tensor& in_range, const Batch& batch, const Scaling& scaling) {
  map_colours(launch, images, out, in_range, [&](int64_t image) {
    const auto map = batch.of(image);
    std::optional<LowOrderMap> low_order;
    if constexpr (std::is_same_v<Batch, LogAffineBatch>) low_order = LowOrderMap::of(map);
    return [&, map, low_order](Tile& tile) {
      low_order ? apply(tile, *low_order) : apply(tile, map);
      if (out.dtype != DType::kUInt8) scale(tile, scaling);
    };
  });
}

}  // namespace

void map_images(const Launch& launch, const Tensor& images, const Tensor& out,
                const Tensor& in_range, const AnyBatch& batch, const Scaling& scaling) {
  std::visit([&](auto& each) { map_batch(launch, images, out, in_range, each, scaling); }, batch);
}

void log_affine_backward(const Launch& launch, const Tensor& images, const Tensor& grad_out,
                         const Tensor& grad_images, const Tensor& partials,
                         const LogAffineBatch& batch, const Scaling& scaling, int tile) {
  const View source(images), upstream(grad_out), target(grad_images);
  const int64_t count = images.size[0], tiles = partials.size[1];
  parallel_for(launch, count * tiles, kWorkPerPixel * count * source.pixels, [&](int64_t task) {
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
