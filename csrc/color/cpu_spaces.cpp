// The changes of colour space, which only the CPU has kernels for.
#include "color/cpu_tiles.h"

namespace hpkern::color {
namespace {

// A pixel as a row, times a matrix.
HPKERN_INLINE Rgb<Floats> times(const Rgb<Floats>& x, const float (&matrix)[3][3]) {
  Rgb<Floats> y;
  for (int c = 0; c < 3; ++c) y[c] = dot(x, {matrix[0][c], matrix[1][c], matrix[2][c]});
  return y;
}

struct Mix {
  float matrix[3][3], bias[3];
};

struct Curve {
  float exponent, knee, slope;
};

void apply(const Mix mix, const Tile& source, Tile& target) {
  for (int at = 0; at < source.count; at += kLanes) {
    const Rgb<Floats> y = times(source.get(at), mix.matrix);
    target.set(at, {y[0] + mix.bias[0], y[1] + mix.bias[1], y[2] + mix.bias[2]});
  }
}

void apply(const Curve curve, float* plane, int count) {
  const Floats knee = Floats{} + curve.knee;
  Floats logs[Tile::kPixels / kLanes];
  for (int at = 0; at < count; at += kLanes) {
    logs[at / kLanes] =
        curve.exponent * Math::log2(Math::max(simd::load<kLanes>(plane + at), knee));
  }
  for (int at = 0; at < count; at += kLanes) {
    const Floats below = Math::min(simd::load<kLanes>(plane + at), knee) - knee;
    simd::store(plane + at, Math::exp2(logs[at / kLanes]) + curve.slope * below);
  }
}

void fade_in(const Tile& changed, const Fade fade, Tile& tile) {
  const float steepness = 1 / (fade.to - fade.from);
  for (int at = 0; at < tile.count; at += kLanes) {
    Rgb<Floats> x = tile.get(at);
    const Floats weight = Math::saturate((fade.to - x[1]) * steepness);
    for (int c = 0; c < 3; ++c) x[c] += weight * (Math::saturate(changed.get(at)[c]) - x[c]);
    tile.set(at, x);
  }
}

}  // namespace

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

bool chain(const Launch& launch, const Tensor& images, const Tensor& out, const Tensor& mixes,
           const Tensor& curves, const Fade& fade) {
  const int64_t steps = curves.size[0];
  return map_colours(launch, images, out, [&](int64_t image) {
    return [&, own = mixes.as<Mix>() + image * (steps + 1)](Tile& tile) {
      Tile changed;
      changed.count = tile.count;
      apply(own[0], tile, changed);
      for (int64_t step = 0; step < steps; ++step) {
        for (float* plane : changed.planes) apply(curves.as<Curve>()[step], plane, tile.count);
        apply(own[step + 1], changed, changed);
      }
      fade_in(changed, fade, tile);
    };
  });
}

bool paint(const Launch& launch, const Tensor& images, const Tensor& out, const Tensor& logits,
           const Fade& fade) {
  const View painted(logits);
  return map_colours(launch, images, out, [&](int64_t image) {
    return [&, image](Tile& tile) {
      Tile changed;
      changed.read(painted, image, tile.start);
      for (int at = 0; at < tile.count; at += kLanes) {
        Rgb<Floats> y = changed.get(at);
        for (int c = 0; c < 3; ++c) {
          y[c] = 1.0f / (1.0f + Math::exp2(Math::clamp(-2 * kLog2E * y[c], -64, 64)));
        }
        changed.set(at, y);
      }
      fade_in(changed, fade, tile);
    };
  });
}

}  // namespace hpkern::color
