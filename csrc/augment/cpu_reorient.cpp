// Threads take bands of the result's rows. Each byte is read once and written once.
#include <cstring>

#include "augment/cpu_bands.h"
#include "augment/kernels.h"

namespace hpkern::augment {
namespace {

// One channel of an image. Its strides are in bytes.
struct Plane {
  char* data;
  int64_t down, across;
};

int64_t size_of(DType dtype) {
  if (dtype == DType::kUInt8 || dtype == DType::kBool) return 1;
  if (dtype == DType::kFloat16 || dtype == DType::kBFloat16 || dtype == DType::kInt16) return 2;
  return dtype == DType::kFloat64 || dtype == DType::kInt64 ? 8 : 4;
}

template <int Bytes>
void copy(const Plane from, const Plane to, int64_t height, int64_t width) {
  const auto copy_rows = [&](int64_t left, int64_t right, auto from_step, auto to_step) {
    for (int64_t y = 0; y < height; ++y) {
      const char* __restrict source = from.data + y * from.down;
      char* __restrict target = to.data + y * to.down;
#pragma GCC unroll 4
      for (int64_t x = left; x < right; ++x) {
        std::memcpy(target + x * to_step, source + x * from_step, Bytes);
      }
    }
  };
  // With constant steps the compiler vectorises the rows.
  constexpr std::integral_constant<int, Bytes> kForwards;
  constexpr std::integral_constant<int, -Bytes> kBackwards;
  if (to.across == Bytes && from.across == Bytes) return copy_rows(0, width, kForwards, kForwards);
  if (to.across == Bytes && from.across == -Bytes)
    return copy_rows(0, width, kBackwards, kForwards);

  constexpr int64_t kStrip = 32;  // columns, whose rows of the source then stay in L1
  for (int64_t left = 0; left < width; left += kStrip) {
    copy_rows(left, std::min(left + kStrip, width), from.across, to.across);
  }
}

using Copy = void (*)(Plane, Plane, int64_t, int64_t);

// Indexed by the number of bytes that move together: one value, or three interleaved ones.
constexpr Copy kCopies[] = {nullptr, copy<1>, copy<2>, copy<3>, copy<4>, nullptr, copy<6>,
                            nullptr, copy<8>, nullptr, nullptr, nullptr, copy<12>};

}  // namespace

void reorient(const Launch& launch, const Tensor& source, const Tensor& out,
              const Tensor& orientations) {
  const int64_t size = size_of(out.dtype), channels = out.size[1];
  const bool interleaved = channels == 3 && size < 8 && source.stride[1] == 1 && out.stride[1] == 1;
  const int64_t together = interleaved ? 3 : 1;
  const auto plane = [&](const Tensor& tensor, int64_t image, int64_t channel) {
    return Plane{tensor.as<char>() + size * (image * tensor.stride[0] + channel * tensor.stride[1]),
                 size * tensor.stride[2], size * tensor.stride[3]};
  };
  for_each_band(launch, out, 1, [&](int64_t image, int64_t top, int64_t bottom) {
    const Orientation orientation = orientations.as<Orientation>()[image];
    for (int64_t channel = 0; channel < channels; channel += together) {
      Plane from = plane(source, image, channel), to = plane(out, image, channel);
      if (orientation.flip_rows) {
        from.data += (source.size[2] - 1) * from.down;
        from.down = -from.down;
      }
      if (orientation.flip_columns) {
        from.data += (source.size[3] - 1) * from.across;
        from.across = -from.across;
      }
      if (orientation.transpose && out.size[2] == out.size[3]) std::swap(from.down, from.across);
      from.data += top * from.down, to.data += top * to.down;
      kCopies[together * size](from, to, bottom - top, out.size[3]);
    }
  });
}

}  // namespace hpkern::augment
