// Weighing, counting and blending pixels by their colour's place in a Gamut (see math.h).
#include "color/cpu_tiles.h"

namespace hpkern::color {
namespace {

int count_inside(const Gamut gamut, const Tile& tile) {
  // Often the last plane alone rules out a whole tile, as it does for the glass of a slide.
  Floats deepest = {};
  for (int at = 0; at < tile.count; at += kLanes) {
    deepest = Math::max(deepest, gamut.depth_in(4, tile.get(at)));
  }
  if (simd::largest(deepest) < 1) return 0;

  Floats counts = {}, pixel;
  for (int lane = 0; lane < kLanes; ++lane) pixel[lane] = lane;
  for (int at = 0; at < tile.count; at += kLanes, pixel += float{kLanes}) {
    const auto is_inside = gamut.depth<Math>(tile.get(at)) >= 1.0f;
    counts = is_inside & (pixel < float(tile.count)) ? counts + 1.0f : counts;
  }
  return simd::sum(counts);
}

}  // namespace

void gamut_weights(const Launch& launch, const Tensor& images, const Tensor& out,
                   const Tensor& gamuts) {
  for_each_tile(launch, images, [&](int64_t image) {
    return [&, image](Tile& tile) {
      if (images.dtype != DType::kUInt8) saturate(tile);
      const Gamut gamut = gamuts.as<Gamut>()[image];
      float* const weights = tile.planes[0];
      for (int at = 0; at < tile.count; at += kLanes) {
        simd::store(weights + at, Math::saturate(gamut.depth<Math>(tile.get(at))));
      }
      std::copy_n(weights, tile.count, out.as<float>() + image * out.stride[0] + tile.start);
    };
  });
}

void gamut_counts(const Launch& launch, const Tensor& images, const Tensor& out,
                  const Tensor& gamuts) {
  for_each_tile(launch, images, [&](int64_t image) {
    return [&, totals = out.as<int64_t>() + image * gamuts.size[0]](Tile& tile) {
      if (images.dtype != DType::kUInt8) saturate(tile);
      for (int64_t g = 0; g < gamuts.size[0]; ++g) {
        const int count = count_inside(gamuts.as<Gamut>()[g], tile);
#pragma omp atomic
        totals[g] += count;
      }
    };
  });
}

void gamut_blend(const Launch& launch, const Tensor& images, const Tensor& out,
                 const Tensor& colours, const Tensor& gamuts) {
  const View replacements(colours);
  map_colours(launch, images, out, {}, [&](int64_t image) {
    return [&, image](Tile& tile) {
      Tile changed;
      changed.read(replacements, image, tile.start);
      blend_within(gamuts.as<Gamut>()[image], changed, tile);
    };
  });
}

}  // namespace hpkern::color
