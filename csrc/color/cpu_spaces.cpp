// Conversions to and from stain amounts and CIELAB.
#include "color/cpu_tiles.h"

namespace hpkern::color {
namespace {

// A pixel as a row, times a matrix.
HPKERN_INLINE Rgb<Floats> times(const Rgb<Floats>& x, const float (&matrix)[3][3]) {
  Rgb<Floats> y;
  for (int c = 0; c < 3; ++c) y[c] = dot(x, {matrix[0][c], matrix[1][c], matrix[2][c]});
  return y;
}

// Replaces each pixel x of the tile with function(x).
template <class Function>
HPKERN_INLINE void transform(Tile& tile, Function function) {
  for (int at = 0; at < tile.count; at += kLanes) tile.set(at, function(tile.get(at)));
}

// Above the knee y = scale * (x + offset)^exponent + bias. Below it y follows a straight line.
// The transfer functions of sRGB and of CIELAB both have this form.
struct Curve {
  float knee, slope, exponent, offset = 0, scale = 1, bias = 0;
};

constexpr float kLabKnee = 6.0f / 29, kLabSlope = 3 * kLabKnee * kLabKnee;
constexpr Curve kCubeRoot = {kLabKnee * kLabKnee * kLabKnee, 1 / kLabSlope, 1.0f / 3};
constexpr Curve kDecodeSrgb = {0.04045f, 1 / 12.92f, 2.4f, 0.055f, 0.879415461f};  // 1.055^-2.4
constexpr Curve kEncodeSrgb = {0.04045f / 12.92f, 12.92f, 1 / 2.4f, 0, 1.055f, -0.055f};

// Between linear sRGB and X, Y and Z, each divided by its value for white.
constexpr float kToXyz[3][3] = {{0.4124f / 0.9505f, 0.2126f, 0.0193f / 1.089f},
                                {0.3576f / 0.9505f, 0.7152f, 0.1192f / 1.089f},
                                {0.1805f / 0.9505f, 0.0722f, 0.9505f / 1.089f}};
constexpr float kFromXyz[3][3] = {{3.08021452f, -0.920968644f, 0.0529524695f},
                                  {-1.53720797f, 1.87575606f, -0.204021051f},
                                  {-0.543006544f, 0.0452125835f, 1.15106858f}};

// Two loops, for the reason that take_logs gives.
HPKERN_INLINE void apply(const Curve curve, Tile& tile) {
  const Floats knee = Floats{} + curve.knee;
  Floats logs[Tile::kPixels / kLanes];
  for (float* plane : tile.planes) {
    for (int at = 0; at < tile.count; at += kLanes) {
      const Floats above = Math::max(simd::load<kLanes>(plane + at), knee);
      logs[at / kLanes] = curve.exponent * Math::log2(above + curve.offset);
    }
    for (int at = 0; at < tile.count; at += kLanes) {
      const Floats below = Math::min(simd::load<kLanes>(plane + at), knee) - knee;
      const Floats power = curve.scale * Math::exp2(logs[at / kLanes]) + curve.bias;
      simd::store(plane + at, power + curve.slope * below);
    }
  }
}

// From sRGB to the cube roots of X, Y and Z, of which L*, a* and b* are differences.
void to_roots(Tile& tile) {
  apply(kDecodeSrgb, tile);
  transform(tile, [](Rgb<Floats> x) { return times(x, kToXyz); });
  apply(kCubeRoot, tile);
}

HPKERN_INLINE Rgb<Floats> roots_to_lab(const Rgb<Floats>& root) {
  return {116.0f * root[1] - 16.0f, 500.0f * (root[0] - root[1]), 200.0f * (root[1] - root[2])};
}

HPKERN_INLINE Rgb<Floats> lab_to_linear(const Rgb<Floats>& lab) {
  const Floats y = (lab[0] + 16.0f) * (1.0f / 116);
  Rgb<Floats> xyz = {y + lab[1] * (1.0f / 500), y, y - lab[2] * (1.0f / 200)};
  for (int c = 0; c < 3; ++c) {
    const Floats above = Math::max(xyz[c], Floats{} + kLabKnee);
    xyz[c] = above * above * above + kLabSlope * (xyz[c] - above);
  }
  return times(xyz, kFromXyz);
}

}  // namespace

void separate_stains(const Launch& launch, const Tensor& images, const Tensor& out,
                     const Tensor& in_range, const StainSpace& space) {
  const auto change = [space](Tile& tile) {
    take_logs(tile, space.offset, tile);
    transform(tile, [space](Rgb<Floats> log) {
      for (int c = 0; c < 3; ++c) log[c] = (space.log2_white - log[c]) * kLn2;
      return times(log, space.unmix);
    });
  };
  map_colours(launch, images, out, in_range, [&](int64_t) { return change; });
}

void combine_stains(const Launch& launch, const Tensor& amounts, const Tensor& out,
                    const StainSpace& space) {
  const View target(out);
  for_each_tile(launch, amounts, [&](int64_t image) {
    return [&, image](Tile& tile) {
      transform(tile, [space](Rgb<Floats> amount) {
        Rgb<Floats> y = times(amount, space.mix);
        for (int c = 0; c < 3; ++c) {
          const Floats exponent = Math::clamp(space.log2_white - kLog2E * y[c], -64, 64);
          const auto is_number = y[c] == y[c];
          y[c] = is_number ? Math::saturate(Math::exp2(exponent) - space.offset) : y[c];
        }
        return y;
      });
      tile.write(target, image, tile.start);
    };
  });
}

void rgb_to_lab(const Launch& launch, const Tensor& images, const Tensor& out) {
  map_colours(launch, images, out, {}, [](int64_t) {
    return [](Tile& tile) {
      to_roots(tile);
      transform(tile, [](Rgb<Floats> root) { return roots_to_lab(root); });
    };
  });
}

void lab_affine(const Launch& launch, const Tensor& images, const Tensor& out, const Tensor& gain,
                const Tensor& shift, const Tensor& gamuts) {
  map_colours(launch, images, out, {}, [&](int64_t image) {
    return [&, image](Tile& tile) {
      const auto gains = gain.as<Rgb<float>>()[image], shifts = shift.as<Rgb<float>>()[image];
      Tile changed = tile;
      to_roots(changed);
      transform(changed, [gains, shifts](Rgb<Floats> root) {
        Rgb<Floats> lab = roots_to_lab(root);
        for (int c = 0; c < 3; ++c) lab[c] = lab[c] * gains[c] + shifts[c];
        return lab_to_linear(lab);
      });
      apply(kEncodeSrgb, changed);
      blend_within(gamuts.as<Gamut>()[image], changed, tile);
    };
  });
}

}  // namespace hpkern::color
