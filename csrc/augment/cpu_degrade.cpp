// Threads take bands of rows, and keep the seven rows under the blur in a ring. Noise is computed
// where it is needed. The colours are read twice, once for their mean. Arithmetic is float32.
#include <vector>

#include "augment/cpu_bands.h"
#include "augment/kernels.h"
#include "color/cpu_math.h"

namespace hpkern::augment {
namespace {

using namespace color;

constexpr int kRadius = 3, kWindow = 2 * kRadius + 1;

int64_t padded(int64_t width) { return ceil_div(width, 2 * kLanes) * 2 * kLanes; }

// Threefry-2x32 with 13 rounds (Salmon et al. 2011), which turns a counter into random bits.
HPKERN_INLINE void threefry(Words& a, Words& b, uint64_t seed) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t low = seed, high = seed >> 32, keys[] = {low, high, low ^ high ^ 0x1bd11bda};
#pragma GCC unroll 13
  for (int round = 0; round < 13; ++round) {
    if (const uint32_t i = round / 4; round % 4 == 0) a += keys[i % 3], b += keys[(i + 1) % 3] + i;
    a += b;
    b = (b << kRotations[round % 8] | b >> (32 - kRotations[round % 8])) ^ a;
  }
}

// Fills padded(width) values with standard normal noise, by the method of Box and Muller. It takes
// two loops, because in one the chain of dependent instructions would be too long for the
// processor to overlap iterations.
void draw_noise(float* line, int64_t width, uint64_t seed, uint32_t line_index) {
  Words lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  for (int64_t x = 0; x < width; x += 2 * kLanes) {
    Words a = lanes + uint32_t(x / 2), b = Words{} + line_index;
    threefry(a, b, seed);
    simd::store(line + x, (Floats)a);
    simd::store(line + x + kLanes, (Floats)b);
  }
  for (int64_t x = 0; x < width; x += 2 * kLanes) {
    const Words a = (Words)simd::load<kLanes>(line + x);
    const Words b = (Words)simd::load<kLanes>(line + x + kLanes);
    const Floats uniform = simd::convert<float>(simd::bit_cast<int32_t>(a >> 1 | 1)) * 0x1p-31f;
    Floats radius = Math::abs(Math::log2(uniform)) * (2 * kLn2);
    for (int lane = 0; lane < kLanes; ++lane) radius[lane] = __builtin_sqrtf(radius[lane]);

    // An angle on the right half of the circle. The lowest bit mirrors it.
    const Floats angle = simd::convert<float>(simd::bit_cast<int32_t>(b)) * (1.5707963f * 0x1p-31f);
    const Floats square = angle * angle;
    const Floats cos = polynomial(square, {1 / 40320.f, -1 / 720.f, 1 / 24.f, -1 / 2.f, 1.f});
    const Floats sin = polynomial(square, {1 / 362880.f, -1 / 5040.f, 1 / 120.f, -1 / 6.f, 1.f});
    const Floats pair[] = {radius * (Floats)((Words)cos ^ b << 31), radius * angle * sin};
    simd::store(line + x, simd::interleave<0>(pair));
    simd::store(line + x + kLanes, simd::interleave<1>(pair));
  }
}

// The mean of a plane's clipped colours after the change of brightness.
float mean_of(const float* plane, int64_t count, float brightness) {
  constexpr int64_t kBlock = 1024;  // few enough values for a float32 sum
  double total = 0;
  for (int64_t x = 0; x < count;) {
    const int64_t end = std::min(x + kBlock, count);
    Floats sum = {};
    for (; x + kLanes <= end; x += kLanes) {
      sum += Math::saturate(brightness * simd::load<kLanes>(plane + x));
    }
    for (total += simd::sum(sum); x < end; ++x) total += std::min(brightness * plane[x], 1.0f);
  }
  return total / count;
}

struct Blur {
  float weights[kRadius + 1];  // from the centre outwards

  explicit Blur(float sigma) {
    float total = -1;
    for (int i = 0; i <= kRadius; ++i) {
      weights[i] = std::exp(std::max(-0.5f * i * i / (sigma * sigma), -25.0f));  // no subnormals
      total += 2 * weights[i];
    }
    for (float& weight : weights) weight /= total;
  }

  // address(i) is where the values at the distance i are.
  template <class Address>
  HPKERN_INLINE Floats operator()(Address address) const {
    Floats sum = weights[0] * simd::load<kLanes>(address(0));
    for (int i = 1; i <= kRadius; ++i) {
      sum += weights[i] * (simd::load<kLanes>(address(-i)) + simd::load<kLanes>(address(i)));
    }
    return sum;
  }
};

// One image's parameters.
struct Parameters {
  float brightness, contrast, luma, noise;
  Blur blur;
  uint64_t seed;
};

// All steps but the blur along y. `scratch` has room for the line and the blur's reach around it.
void degrade_line(const Parameters own, const float* source, int64_t width, uint32_t line_index,
                  float* scratch, float* target) {
  draw_noise(target, width, own.seed, line_index);
  std::copy_n(source, width, scratch);
  const float shift = own.luma * (1 - own.contrast);
  for (int64_t x = 0; x < width; x += kLanes) {
    Floats value = Math::saturate(own.brightness * simd::load<kLanes>(scratch + x));
    value = Math::saturate(own.contrast * value + shift);
    simd::store(scratch + x, Math::saturate(value + own.noise * simd::load<kLanes>(target + x)));
  }
  std::fill_n(scratch - kRadius, kRadius, scratch[0]);
  std::fill_n(scratch + width, kRadius, scratch[width - 1]);
  for (int64_t x = 0; x < width; x += kLanes) {
    simd::store(target + x, own.blur([&](int i) { return scratch + x + i; }));
  }
}

void degrade_band(const Parameters own, const Tensor& colours, const View& out, int64_t image,
                  int64_t top, int64_t bottom) {
  const int64_t height = colours.size[2], width = colours.size[3], stride = padded(width);
  std::vector<Floats> storage((3 * kWindow + 1) * stride / kLanes + 2);
  float* const ring = reinterpret_cast<float*>(storage.data());
  float* const scratch = ring + 3 * kWindow * stride + kLanes;
  const auto ring_row = [&](int64_t row) {
    return ring + std::clamp<int64_t>(row, 0, height - 1) % kWindow * 3 * stride;
  };

  Tile tile;
  for (int64_t row = top, next = std::max<int64_t>(top - kRadius, 0); row < bottom; ++row) {
    for (; next <= row + kRadius && next < height; ++next) {
      for (int c = 0; c < 3; ++c) {
        const int64_t line = c * height + next;
        degrade_line(own, colours.as<float>() + (3 * height * image + line) * width, width, line,
                     scratch, ring_row(next) + c * stride);
      }
    }
    const float* rows[kWindow];
    for (int i = 0; i < kWindow; ++i) rows[i] = ring_row(row + i - kRadius);
    for (int64_t left = 0; left < width; left += Tile::kPixels) {
      tile.count = std::min<int64_t>(Tile::kPixels, width - left);
      for (int c = 0; c < 3; ++c) {
        for (int at = 0; at < tile.count; at += kLanes) {
          const auto address = [&](int i) { return rows[kRadius + i] + c * stride + left + at; };
          simd::store(tile.planes[c] + at, Math::saturate(own.blur(address)));
        }
      }
      tile.write(out, image, row * width + left);
    }
  }
}

}  // namespace

void degrade(const Launch& launch, const Tensor& colours, const Tensor& out,
             const Tensor& brightness, const Tensor& contrast, const Tensor& noise,
             const Tensor& blur, const Tensor& seeds) {
  const int64_t planes = 3 * colours.size[0], pixels = colours.size[2] * colours.size[3];
  std::vector<float> means(planes);
  if (contrast) {
    parallel_for(launch, planes, planes * pixels / 4, [&](int64_t i) {
      means[i] = mean_of(colours.as<float>() + i * pixels, pixels, brightness.as<float>()[i / 3]);
    });
  }
  for_each_band(launch, colours, 4, [&](int64_t image, int64_t top, int64_t bottom) {
    const auto of = [&](const Tensor& values) { return values ? values.as<float>()[image] : 1; };
    const float* mean = &means[3 * image];
    const float luma = 0.299f * mean[0] + 0.587f * mean[1] + 0.114f * mean[2];
    const Parameters own = {of(brightness), of(contrast),   luma,
                            of(noise),      Blur(of(blur)), seeds.as<uint64_t>()[image]};
    degrade_band(own, colours, View(out), image, top, bottom);
  });
}

}  // namespace hpkern::augment
