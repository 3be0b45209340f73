// Kernels that only move the bytes of uint8 pixels, and so never convert them to floats.
#include "color/cpu_tiles.h"

namespace hpkern::color {
namespace {

// A row of one image. The fields are copies, because a store of a byte could alias the tensor's.
struct Row {
  uint8_t* data;
  int64_t channel_stride, pixel_stride;

  Row(const Tensor& images, int64_t image, int64_t y)
      : data(images.as<uint8_t>() + image * images.stride[0] + y * images.stride[2]),
        channel_stride(images.stride[1]),
        pixel_stride(images.stride[3]) {}

  bool is_interleaved(int channels) const {
    return channel_stride == 1 && pixel_stride == channels;
  }
  uint8_t& at(int64_t x, int c) const { return data[x * pixel_stride + c * channel_stride]; }
};

// Calls body(image, y, width) for each row.
template <class Body>
void for_each_row(const Launch& launch, const Tensor& images, Body body) {
  const int64_t height = images.size[2], width = images.size[3], rows = images.size[0] * height;
  parallel_for(launch, rows, rows * width,
               [&](int64_t row) { body(row / height, row % height, width); });
}

}  // namespace

void look_up(const Launch& launch, const Tensor& images, const Tensor& out, const Tensor& table) {
  for_each_row(launch, images, [&](int64_t image, int64_t y, int64_t width) {
    const Row source(images, image, y), target(out, image, y);
    const uint8_t* const entries = table.as<uint8_t>();
    int64_t x = 0;
    if ((source.is_interleaved(3) || source.is_interleaved(4)) && target.is_interleaved(3)) {
      // Four bytes move at once. The fourth is the next pixel's, which is written after this one.
      for (; x + 1 < width; ++x) {
        const uint32_t colour = simd::read<uint32_t>(&source.at(x, 0)) & 0xffffff;
        std::memcpy(target.data + 3 * x, entries + 4 * colour, 4);
      }
    }
    for (; x < width; ++x) {
      const int colour = source.at(x, 0) | source.at(x, 1) << 8 | source.at(x, 2) << 16;
      for (int c = 0; c < 3; ++c) target.at(x, c) = entries[4 * colour + c];
    }
  });
}

void replace_colours(const Launch& launch, const Tensor& images, const Tensor& out,
                     const Tensor& colours) {
  for_each_row(launch, images, [&](int64_t image, int64_t y, int64_t width) {
    const Row source(images, image, y), changed(colours, image, y), target(out, image, y);
    int64_t x = 0;
    if (source.is_interleaved(4) && changed.is_interleaved(3) && target.is_interleaved(4)) {
      for (; x + kLanes <= width; x += kLanes) {
        const Words old = simd::read<Words>(source.data + 4 * x);
        const Words rgb = pixels::load_triples(changed.data + 3 * x);
        const Words rgba = old >> 31 != 0 ? (old & 0xff000000) | (rgb & 0xffffff) : old;
        std::memcpy(target.data + 4 * x, &rgba, sizeof rgba);
      }
    }
    for (; x < width; ++x) {
      const Row& kept = source.at(x, 3) >= 128 ? changed : source;
      for (int c = 0; c < 3; ++c) target.at(x, c) = kept.at(x, c);
      target.at(x, 3) = source.at(x, 3);
    }
  });
}

}  // namespace hpkern::color
