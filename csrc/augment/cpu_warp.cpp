// Threads take bands of the result's rows. The field and the coordinates exist only for a tile at a
// time, and the images are read in place. Arithmetic is float32.
#include <numbers>
#include <vector>

#include "augment/cpu_bands.h"
#include "augment/kernels.h"
#include "color/cpu_math.h"

namespace hpkern::augment {
namespace {

using namespace color;

// The elastic displacements: normal noise at every eighth pixel (the knots), smoothed with a
// Gaussian. The constructor smooths along x for all of a band's knots, and `at` smooths along y.
class Field {
  static constexpr int kSpacing = 8, kMargin = 40;
  static constexpr int kTaps = 12;  // further knots would move a pixel by less than 1e-4

 public:
  Field(const Tensor& knots, int64_t image, float strength, float sigma, int64_t top,
        int64_t bottom, int64_t width)
      : first_(top / kSpacing),
        rows_((bottom - 1) / kSpacing + kTaps - first_),
        stride_(ceil_div(width, 16) * 16),
        smoothed_(2 * rows_ * stride_) {
    for (int tap = 0; tap < kTaps; ++tap) {
      for (int phase = 0; phase < kSpacing; ++phase) {
        const float distance = (phase + kMargin - kSpacing * tap) / sigma;
        weights_[tap][phase] = std::exp(-0.5f * distance * distance);
      }
    }
    using namespace std::numbers;
    const float amplitude = strength * kSpacing / (sqrt3 * 2 * pi * sigma * sigma);
    for (int component = 0; component < 2; ++component) {
      for (int64_t row = 0; row < std::min(rows_, knots.size[2] - first_); ++row) {
        const float* noise = knots.as<float>() + image * knots.stride[0] +
                             component * knots.stride[1] + (first_ + row) * knots.stride[2];
        for (int64_t cell = 0; cell * kSpacing < width; ++cell) {
          simd::Vec<float, kSpacing> sum = {};
          for (int tap = 0; tap < std::min<int64_t>(kTaps, knots.size[3] - cell); ++tap) {
            sum += noise[cell + tap] * simd::load<kSpacing>(weights_[tap]);
          }
          simd::store(&smoothed_[index(component, row, cell * kSpacing)], amplitude * sum);
        }
      }
    }
  }

  HPKERN_INLINE Floats at(int component, int64_t y, int64_t x) const {
    const float* column = &smoothed_[index(component, y / kSpacing - first_, x)];
    Floats sums[2] = {};
    for (int tap = 0; tap < kTaps; ++tap) {
      sums[tap % 2] += weights_[tap][y % kSpacing] * simd::load<kLanes>(column + tap * stride_);
    }
    return sums[0] + sums[1];
  }

 private:
  HPKERN_INLINE int64_t index(int component, int64_t row, int64_t x) const {
    return (component * rows_ + row) * stride_ + x;
  }

  const int64_t first_, rows_, stride_;
  std::vector<float> smoothed_;
  float weights_[kTaps][kSpacing];
};

// Linear interpolation along one axis of the source, for each pixel of a tile: the index of the
// lower sample, and the weight of the upper one. Coordinates are reflected at the borders.
struct Taps {
  alignas(simd::kBytes) int32_t lower[Tile::kPixels];
  alignas(simd::kBytes) float fraction[Tile::kPixels];

  HPKERN_INLINE void set(int at, Floats from_centre, float length) {
    const Floats from_edge = from_centre + 0.5f * length;
    const Floats periods = from_edge * (0.5f / length) + kRounder - kRounder;
    const Floats place =
        Math::clamp(Math::abs(from_edge - 2 * length * periods) - 0.5f, 0, length - 1);
    const auto whole = simd::convert<int32_t>(Math::clamp(place, 0, std::max(length - 2, 0.0f)));
    simd::store(lower + at, whole);
    simd::store(fraction + at, place - simd::convert<float>(whole));
  }

  int64_t nearest(int at) const { return lower[at] + (fraction[at] > 0.5f); }
};

// Values are fetched one by one, as they are stored, and converted as vectors afterwards.
template <class T>
void sample(const Tensor& images, int64_t image, const Taps& x, const Taps& y, Tile& tile) {
  const int64_t next = images.stride[1], row = images.stride[2], column = images.stride[3];
  const int64_t below = images.size[2] > 1 ? row : 0, right = images.size[3] > 1 ? column : 0;
  const int count = ceil_div(tile.count, kLanes) * kLanes;
  int64_t offsets[Tile::kPixels];
  for (int at = 0; at < count; ++at) offsets[at] = y.lower[at] * row + x.lower[at] * column;

  alignas(simd::kBytes) T corners[3][4][Tile::kPixels];
  for (int c = 0; c < 3; ++c) {
    const T* first = images.as<T>() + image * images.stride[0] + c * next;
    const T* const sources[] = {first, first + right, first + below, first + below + right};
    for (int at = 0; at < count; ++at) {
      for (int i = 0; i < 4; ++i) corners[c][i][at] = sources[i][offsets[at]];
    }
  }
  const auto lerp = [](Floats a, Floats b, const float* fraction)
                        HPKERN_INLINE_LAMBDA { return a + (b - a) * simd::load<kLanes>(fraction); };
  for (int c = 0; c < 3; ++c) {
    for (int at = 0; at < count; at += kLanes) {
      Floats v[4];
      for (int i = 0; i < 4; ++i) v[i] = Math::saturate(pixels::load<kLanes>(corners[c][i] + at));
      simd::store(tile.planes[c] + at, lerp(lerp(v[0], v[1], x.fraction + at),
                                            lerp(v[2], v[3], x.fraction + at), y.fraction + at));
    }
  }
}

}  // namespace

void warp(const Launch& launch, const Tensor& images, const Tensor& colours, const Tensor& nearest,
          const Tensor& orientations, const Tensor& zoom, const Tensor& knots,
          const Tensor& strength, const Tensor& sigma) {
  const View target(colours);
  const int64_t height = colours.size[2], width = colours.size[3];
  Floats lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;

  for_each_band(launch, colours, 4, [&](int64_t image, int64_t top, int64_t bottom) {
    const Field field(knots, image, strength.as<float>()[image], sigma.as<float>()[image], top,
                      bottom, width);
    const Orientation orientation = orientations.as<Orientation>()[image];
    const bool transpose = orientation.transpose && height == width;
    const float step_y = (orientation.flip_rows ? -1 : 1) / zoom.as<float>()[image];
    const float step_x = (orientation.flip_columns ? -1 : 1) / zoom.as<float>()[image];
    Taps x, y;
    Tile tile;
    for (int64_t row = top; row < bottom; ++row) {
      const Floats down = Floats{} + (row - 0.5f * (height - 1));
      for (int64_t left = 0; left < width; left += Tile::kPixels) {
        tile.count = std::min<int64_t>(Tile::kPixels, width - left);
        for (int at = 0; at < tile.count; at += kLanes) {
          const Floats across = lanes + (left + at - 0.5f * (width - 1));
          x.set(at, step_x * (field.at(0, row, left + at) + (transpose ? down : across)),
                images.size[3]);
          y.set(at, step_y * (field.at(1, row, left + at) + (transpose ? across : down)),
                images.size[2]);
        }
        dispatch_pixels(images.dtype, [&]<class T>() { sample<T>(images, image, x, y, tile); });
        tile.write(target, image, row * width + left);
        if (!nearest) continue;
        int64_t* indices = nearest.as<int64_t>() + (image * height + row) * width + left;
        for (int at = 0, end = tile.count; at < end; ++at) {
          indices[at] = y.nearest(at) * images.size[3] + x.nearest(at);
        }
      }
    }
  });
}

}  // namespace hpkern::augment
