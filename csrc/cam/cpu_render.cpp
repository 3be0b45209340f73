// Each thread writes a consecutive range of the result's lines, once and in order, and never reads
// them. The extrema for min-max are found first, from the few lines that can hold them.
#include <array>

#include "cam/cpu_rows.h"
#include "common/parallel.h"

namespace hpkern::cam {
namespace {

using simd::kLanes;

constexpr int kLongestJoinedLine = 4096;

// The extrema of part number `part` of a map that is split into `parts`.
template <class R>
Extrema<R> search(const R* source, const Resize& resize, Rows<R>& rows, int64_t part,
                  int64_t parts) {
  using Vector = simd::Vec<R>;
  const Vector infinity = Vector{} + kInfinity<R>;
  Vector source_low = infinity, source_high = -infinity, low = infinity, high = -infinity;

  const auto include = [&](Vector values) HPKERN_INLINE_LAMBDA {
    const Vector rectified = rectify(values, resize.relu);
    source_low = simd::min(rectified, source_low);
    source_high = simd::max(for_maximum(values, rectified, kInfinity<R>), source_high);
  };
  const int64_t size = resize.source_size(), end = size * (part + 1) / parts;
  int64_t index = size * part / parts;
  for (; index + kLanes<R> <= end; index += kLanes<R>)
    include(simd::load<kLanes<R>>(source + index));
  for (; index < end; ++index) include(Vector{} + source[index]);

  const R lowest = -simd::largest(-source_low), highest = simd::largest(source_high);
  if (resize.same_size()) return {lowest, highest, lowest, highest};

  const int64_t per_slice = resize.y.candidates(), lines = resize.z.candidates() * per_slice;
  const int64_t first = lines * part / parts, last = lines * (part + 1) / parts;
  const R unit = resize.y.unit<R>();
  for (int64_t line = first; line < last; ++line) {
    if (line == first || line % per_slice == 0) {
      rows.select(source, resize.z.candidate(line / per_slice));
    }
    const int y = resize.y.candidate(line % per_slice), cell = resize.y.cell_of(y);
    const auto [top, bottom] = rows.around(cell);
    const R weight = resize.y.weight(y, cell, unit);
    for (int x = 0; x < resize.x.target; x += kLanes<R>) {
      const Vector values =
          lerp(simd::load<kLanes<R>>(top + x), simd::load<kLanes<R>>(bottom + x), weight);
      low = simd::min(values, low);
      high = simd::max(values, high);
    }
  }
  return {lowest, highest, -simd::largest(-low), simd::largest(high)};
}

// One line of a finished map.
template <class R>
struct Line {
  int64_t map, index;  // lines count through all of a map's slices
  const R *top, *bottom;
  R weight;
  MinMax<R> min_max;

  template <int N>
  HPKERN_INLINE simd::Vec<R, N> values(int64_t x) const {
    return min_max(lerp(simd::load<N>(top + x), simd::load<N>(bottom + x), weight));
  }
};

// Each thread calls make_writer() once, and then calls that writer with each of its lines.
template <class R, class MakeWriter>
void for_each_line(const Launch& launch, const Tensor& raw, const Tensor& partials,
                   const Resize& resize, bool normalize, MakeWriter make_writer) {
  const Columns<R> columns(resize.x);
  const auto source = [&](int64_t map) { return raw.as<R>() + map * resize.source_size(); };
  const int64_t maps = raw.size[0] * raw.size[1], chunks = partials.size[1];
  const int64_t work = maps * (resize.source_size() + resize.target_size());
  const auto in_parallel = [&](int64_t count, auto body) {
    const int64_t tasks = std::min<int64_t>(launch.workers, count);
    parallel_for(launch, tasks, work, [&](int64_t task) {
      Rows<R> rows(resize, columns);
      body(rows, count * task / tasks, count * (task + 1) / tasks);
    });
  };

  // With fewer maps than threads, the threads first search each map together. Otherwise a thread
  // searches a map just before it writes it, which saves a parallel pass.
  const int64_t parts =
      maps < launch.workers ? std::min(chunks, ceil_div(launch.workers, maps)) : 0;
  if (parts) {
    in_parallel(maps * parts, [&](Rows<R>& rows, int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        partials.as<Extrema<R>>()[i] = search(source(i / parts), resize, rows, i % parts, parts);
      }
    });
  }

  const int64_t height = resize.y.target, per_map = resize.z.target * height;
  const R unit = resize.y.unit<R>();
  in_parallel(maps * per_map, [&](Rows<R>& rows, int64_t begin, int64_t end) {
    auto write = make_writer();
    for (int64_t map = begin / per_map; map * per_map < end; ++map) {
      MinMax<R> min_max;
      if (normalize) {
        Extrema<R> extrema = parts ? Extrema<R>() : search(source(map), resize, rows, 0, 1);
        for (int64_t i = 0; i < parts; ++i)
          extrema.merge(partials.as<Extrema<R>>()[map * parts + i]);
        min_max = MinMax<R>(extrema);
      }
      const int64_t first = std::max<int64_t>(begin - map * per_map, 0);
      const int64_t last = std::min(end - map * per_map, per_map);
      for (int64_t slice = first / height; slice * height < last; ++slice) {
        rows.select(source(map), slice);
        const int stop = std::min(last - slice * height, height);
        for (int y = std::max<int64_t>(first - slice * height, 0); y < stop;) {
          const int cell = resize.y.cell_of(y);
          const auto [top, bottom] = rows.around(cell);
          for (const int cell_end = std::min(resize.y.first_in(cell + 1), stop); y < cell_end;
               ++y) {
            write(Line<R>{map, slice * height + y, top, bottom, resize.y.weight(y, cell, unit),
                          min_max});
          }
        }
      }
    }
  });
}

template <class V>
HPKERN_INLINE void blend(uint8_t* target, const uint8_t* pixels, V colors, float alpha) {
  const auto below =
      simd::bit_cast<float>(simd::load_bytes<simd::kWidth<V>>(pixels) | kRoundingBiasBits);
  const auto above = simd::bit_cast<float>(colors | kRoundingBiasBits);
  simd::store_bytes(target, simd::bit_cast<uint32_t>(below + alpha * (above - below)));
}

// Colours a line and blends it with its image, in the layout of the overlays.
template <class R>
class Blender {
 public:
  Blender(const Tensor& images, const Tensor& table, const Tensor& overlays, float alpha)
      : images_(images),
        overlays_(overlays),
        alpha_(alpha),
        width_(images.size[3]),
        colors_(width_),
        interleaved_colors_(3 * width_ + 1) {
    for (int level = 0; level < 256; ++level) {
      table_[level] = packed_color(table.as<uint8_t>(), level);
    }
  }

  void operator()(const Line<R> line) {
    const int64_t width = width_, plane = images_.size[2] * width, *stride = images_.stride;
    const float alpha = line.min_max.is_finite() ? alpha_ : 0;
    uint32_t* colors = colors_.data();
    simd::for_each_vector<kLanes<R>>(0, width, [&]<int N>(int64_t x) HPKERN_INLINE_LAMBDA {
      const auto levels = 255 * simd::convert<float>(line.template values<N>(x)) + kRoundingBias;
      simd::store(colors + x, simd::bit_cast<uint32_t>(levels) & 255);
    });

    const bool interleaved = overlays_.stride[2] == 1;
    const uint8_t* source =
        images_.as<uint8_t>() + line.map / overlays_.size[1] * stride[0] + line.index * stride[2];
    uint8_t* target =
        overlays_.as<uint8_t>() + 3 * line.map * plane + line.index * width * (interleaved ? 3 : 1);
    int64_t channel_stride = stride[1];
    if (interleaved ? stride[1] != 1 || stride[3] != 3 : stride[3] != 1) {
      // Any other layout is copied into place and blended there.
      for (int64_t x = 0; x < width; ++x) {
        for (int c = 0; c < 3; ++c) {
          target[interleaved ? 3 * x + c : x + c * plane] = source[x * stride[3] + c * stride[1]];
        }
      }
      source = target;
      channel_stride = plane;
    }

    if (interleaved) {
      uint8_t* bytes = interleaved_colors_.data();
#pragma GCC unroll 4
      for (int64_t x = 0; x < width; ++x) std::memcpy(bytes + 3 * x, &table_[colors[x]], 4);
      simd::for_each_vector<kLanes<float>>(
          0, 3 * width, [&]<int N>(int64_t i) HPKERN_INLINE_LAMBDA {
            blend(target + i, source + i, simd::load_bytes<N>(bytes + i), alpha);
          });
      return;
    }
#pragma GCC unroll 4
    for (int64_t x = 0; x < width; ++x) colors[x] = table_[colors[x]];
    simd::for_each_vector<kLanes<float>>(0, width, [&]<int N>(int64_t x) HPKERN_INLINE_LAMBDA {
      const auto packed = simd::read<simd::Vec<uint32_t, N>>(colors + x);
      for (int c = 0; c < 3; ++c) {
        blend(target + c * plane + x, source + c * channel_stride + x, packed >> 8 * c & 255,
              alpha);
      }
    });
  }

 private:
  const Tensor &images_, &overlays_;
  const float alpha_;
  const int64_t width_;
  std::array<uint32_t, 256> table_;
  std::vector<uint32_t> colors_;  // a line's levels, then its colours
  std::vector<uint8_t> interleaved_colors_;
};

}  // namespace

void render(const Launch& launch, const Tensor& raw, const Tensor& partials, const Tensor& maps,
            const Tensor& blank, bool relu, bool normalize) {
  Resize resize(raw, maps, relu);
  // Every line has a fixed cost, so a small map that is not resized is treated as a single line.
  if (const int size = resize.source_size(); resize.same_size() && size <= kLongestJoinedLine) {
    resize.z = resize.y = {1, 1}, resize.x = {size, size};
  }
  dispatch_real(raw.dtype, [&]<class R>() {
    const auto write = [width = resize.x.target, size = resize.target_size(), result = maps.as<R>(),
                        flags = blank.as<bool>()](const Line<R> line) HPKERN_INLINE_LAMBDA {
      if (flags && line.index == 0) flags[line.map] = line.min_max.is_blank();
      R* target = result + line.map * size + line.index * width;
      simd::for_each_vector<kLanes<R>>(0, width, [&]<int N>(int64_t x) HPKERN_INLINE_LAMBDA {
        simd::store(target + x, line.template values<N>(x));
      });
    };
    for_each_line<R>(launch, raw, partials, resize, normalize, [&] { return write; });
  });
}

void overlay(const Launch& launch, const Tensor& raw, const Tensor& partials, const Tensor& images,
             const Tensor& table, const Tensor& overlays, float alpha) {
  dispatch_real(raw.dtype, [&]<class R>() {
    for_each_line<R>(launch, raw, partials, Resize(raw, overlays, true), true,
                     [&] { return Blender<R>(images, table, overlays, alpha); });
  });
}

}  // namespace hpkern::cam
