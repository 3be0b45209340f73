// Threads share the output's rows, and a vector holds neighbouring voxels of a row. Only `scatter`
// writes elsewhere: there each thread owns some planes of the volume, and needs no atomics.
#include <vector>

#include "common/parallel.h"
#include "spatial/cpu_cells.h"

namespace hpkern::spatial {
namespace {

constexpr int64_t kWorkPerVoxel = 8;  // its corners

template <class V>
HPKERN_INLINE V lerp(V low, V high, V fraction) {
  return low + fraction * (high - low);
}

// Calls body(row) for every row of `out`.
template <class R, class Body>
void for_each_row(const Launch& launch, const Tensor& field, const Tensor& affine,
                  const Tensor& out, Body body) {
  const Extent target(out);
  const int64_t rows = out.size[0] * out.size[2] * out.size[3];
  parallel_for(launch, rows, rows * out.size[4] * kWorkPerVoxel,
               [&](int64_t row) { body(Row<R>(field, affine, target, row)); });
}

template <class R, class Element>
void copy_nearest(const Launch& launch, const Tensor& volume, const Tensor& field,
                  const Tensor& affine, const Tensor& out, Padding padding, Element fill) {
  const Extent source(volume);
  const int64_t channels = volume.size[1];
  for_each_row<R>(launch, field, affine, out, [&](const Row<R>& row) {
    simd::for_each_vector<simd::kLanes<R>>(0, out.size[4], [&]<int N>(int64_t w) {
      using V = Vec<R, N>;
      V position[3];
      row.template positions<N>(w, position);
      Ints<N> offset = {};
      auto inside = within(position, source, R(0.5));
      for (int axis = 0; axis < 3; ++axis) {
        const V last = V{} + R(source.size[axis] - 1);
        const V clamped = simd::min(simd::max(position[axis], V{}), last);
        const V nearest = simd::min(clamped + R(0.5), last);
        offset += simd::convert<int32_t>(nearest) * source.stride[axis];
        if (padding == Padding::kZeros) inside &= clamped == position[axis];
      }
      for (int64_t c = 0; c < channels; ++c) {
        const Element* from =
            volume.as<Element>() + row.sample * volume.stride[0] + c * source.voxels;
        Element* to = out.as<Element>() + (row.sample * channels + c) * row.voxels + row.start + w;
        for (int lane = 0; lane < N; ++lane) {
          to[lane] = padding == Padding::kBorder || inside[lane] ? from[offset[lane]] : fill;
        }
      }
    });
  });
}

// The first and the last plane of the volume that a row reads, counted through all samples.
struct Planes {
  int64_t first, last;
};

template <class R>
Planes planes_read(const Row<R>& row, int64_t width, const Extent& source) {
  const R last = source.size[0] - 1;
  R least = last, most = 0;
  simd::for_each_vector<simd::kLanes<R>>(0, width, [&]<int N>(int64_t w) {
    using V = Vec<R, N>;
    V position[3];
    row.template positions<N>(w, position);
    const V clamped = simd::min(simd::max(position[0], V{}), V{} + last);
    least = std::min(least, -simd::largest(-clamped));
    most = std::max(most, simd::largest(clamped));
  });
  // One more on each side, since the compiler may round the positions differently in `scatter`.
  const int64_t base = row.sample * source.size[0];
  return {base + int64_t(std::max<R>(least - 1, 0)), base + int64_t(std::min<R>(most + 2, last))};
}

// How much of each position's gradient goes to a corner.
template <class V>
HPKERN_INLINE V corner_weight(const V (&fraction)[3], int corner) {
  const auto side = [&](int axis) HPKERN_INLINE_LAMBDA {
    return corner >> (2 - axis) & 1 ? fraction[axis] : 1 - fraction[axis];
  };
  return side(0) * side(1) * side(2);
}

// Adds a row's gradient to those voxels of its sample whose offsets lie in [begin, end).
template <class R>
void scatter_row(const Row<R>& row, const Tensor& grad, const Tensor& total, const Extent& source,
                 Padding padding, int32_t begin, int32_t end) {
  const int64_t channels = grad.size[1];
  const int32_t plane = source.stride[0], line = source.stride[1];
  const R* from = grad.as<R>() + row.sample * channels * row.voxels + row.start;
  R* to = total.as<R>() + row.sample * channels * source.voxels;
  simd::for_each_vector<simd::kLanes<R>>(0, grad.size[4], [&]<int N>(int64_t w) {
    using V = Vec<R, N>;
    V position[3];
    row.template positions<N>(w, position);
    // Calls add(channel, corner, terms), with the terms in memory, where single lanes are cheap.
    const auto spread = [&](const V(&fraction)[3], auto add) HPKERN_INLINE_LAMBDA {
      for (int64_t c = 0; c < channels; ++c) {
        const V upstream = simd::load<N>(from + c * row.voxels + w);
        R terms[8][N];
        for (int corner = 0; corner < 8; ++corner) {
          simd::store(terms[corner], upstream * corner_weight(fraction, corner));
        }
        const auto* stored = opaque(terms);
        simd::unrolled<8>([&]<int Corner>() HPKERN_INLINE_LAMBDA {
          add(to + c * source.voxels, Corner, stored[Corner]);
        });
      }
    };
    if (all(within(position, source, R(0)))) {
      const InnerCells<R, N> cells(position, source);
      const auto first = simd::read<Ints<N>>(cells.first);
      if (all((first >= begin) & (first < end - plane))) {
        return spread(cells.fraction, [&](R* channel, int corner, const R* terms) {
          R* base = opaque(channel + (corner >> 2) * plane + (corner >> 1 & 1) * line + corner % 2);
          for (int lane = 0; lane < N; ++lane) base[cells.first[lane]] += terms[lane];
        });
      }
    }
    const OuterCells<R, N> cells(position, source, padding);
    spread(cells.fraction, [&](R* channel, int corner, const R* terms) HPKERN_INLINE_LAMBDA {
      const Ints<N> offsets = cells.offset(corner);
      const auto counted = cells.is_counted(corner) & cells.inside;
      const auto chosen = (offsets >= begin) & (offsets < end) & simd::convert<int32_t>(counted);
      for (int lane = 0; lane < N; ++lane) {
        if (chosen[lane]) channel[offsets[lane]] += terms[lane];
      }
    });
  });
}

}  // namespace

void sample(const Launch& launch, const Tensor& volume, const Tensor& field, const Tensor& affine,
            const Tensor& out, int padding, double fill, bool add_field) {
  const Extent source(volume);
  const int64_t channels = volume.size[1], width = out.size[4];
  dispatch_real(volume.dtype, [&]<class R>() {
    for_each_row<R>(launch, field, affine, out, [&](const Row<R>& row) {
      const R* from = volume.as<R>() + row.sample * volume.stride[0];
      R* to = out.as<R>() + row.sample * channels * row.voxels + row.start;
      const auto blend = [&]<class Cells>(const Cells& cells, int64_t w) HPKERN_INLINE_LAMBDA {
        using V = typename Cells::V;
        const auto& [fd, fh, fw] = cells.fraction;
        for (int64_t c = 0; c < channels; ++c) {
          V v[8];
          cells.read(from + c * source.voxels, source, v);
          const V near = lerp(lerp(v[0], v[1], fw), lerp(v[2], v[3], fw), fh);
          const V far = lerp(lerp(v[4], v[5], fw), lerp(v[6], v[7], fw), fh);
          V value = cells.or_outside(lerp(near, far, fd), R(fill));
          if (add_field) value += simd::load<simd::kWidth<V>>(row.field + c * row.voxels + w);
          simd::store(to + c * row.voxels + w, value);
        }
      };
      for_each_cells(row, width, source, Padding(padding), blend);
    });
  });
}

void sample_nearest(const Launch& launch, const Tensor& volume, const Tensor& field,
                    const Tensor& affine, const Tensor& out, int padding, const Tensor& fill) {
  dispatch_real((field ? field : affine).dtype, [&]<class R>() {
    const auto copy = [&]<class Element>() {
      copy_nearest<R>(launch, volume, field, affine, out, Padding(padding), *fill.as<Element>());
    };
    switch (volume.dtype) {
      case DType::kUInt8:
      case DType::kBool:
        return copy.template operator()<uint8_t>();
      case DType::kFloat16:
      case DType::kBFloat16:
        return copy.template operator()<uint16_t>();
      case DType::kFloat32:
      case DType::kInt32:
        return copy.template operator()<uint32_t>();
      default:
        return copy.template operator()<uint64_t>();
    }
  });
}

void position_gradient(const Launch& launch, const Tensor& grad, const Tensor& volume,
                       const Tensor& field, const Tensor& affine, const Tensor& out, int padding,
                       bool add_field) {
  const Extent source(volume);
  const int64_t channels = volume.size[1], width = out.size[4];
  dispatch_real(volume.dtype, [&]<class R>() {
    for_each_row<R>(launch, field, affine, out, [&](const Row<R>& row) {
      const R* from = volume.as<R>() + row.sample * volume.stride[0];
      const R* upstream = grad.as<R>() + row.sample * channels * row.voxels + row.start;
      R* to = out.as<R>() + row.sample * 3 * row.voxels + row.start;
      const auto slopes = [&]<class Cells>(const Cells& cells, int64_t w) HPKERN_INLINE_LAMBDA {
        using V = typename Cells::V;
        constexpr int N = simd::kWidth<V>;
        const auto& [fd, fh, fw] = cells.fraction;
        V total[3] = {};
        for (int64_t c = 0; c < channels; ++c) {
          V v[8], step[4], edge[4];  // along w: the change, and the value at the position
          cells.read(from + c * source.voxels, source, v);
          for (int pair = 0; pair < 4; ++pair) {
            step[pair] = v[2 * pair + 1] - v[2 * pair];
            edge[pair] = v[2 * pair] + fw * step[pair];
          }
          const V g = simd::load<N>(upstream + c * row.voxels + w);
          total[0] += g * (lerp(edge[2], edge[3], fh) - lerp(edge[0], edge[1], fh));
          total[1] += g * lerp(edge[1] - edge[0], edge[3] - edge[2], fd);
          total[2] += g * lerp(lerp(step[0], step[1], fh), lerp(step[2], step[3], fh), fd);
        }
        for (int axis = 0; axis < 3; ++axis) {
          V value = cells.or_outside(total[axis], 0);
          if (add_field) value += simd::load<N>(upstream + axis * row.voxels + w);
          simd::store(to + axis * row.voxels + w, value);
        }
      };
      for_each_cells(row, width, source, Padding(padding), slopes);
    });
  });
}

// Each thread visits, in order, the rows that reach its planes. So every voxel adds its terms in
// the order of a single thread.
void scatter(const Launch& launch, const Tensor& grad, const Tensor& field, const Tensor& affine,
             const Tensor& total, int padding) {
  const Extent source(total), target(grad);
  const int64_t rows = grad.size[0] * grad.size[2] * grad.size[3], width = grad.size[4];
  const int64_t depth = source.size[0], work = rows * width * kWorkPerVoxel;
  dispatch_real(grad.dtype, [&]<class R>() {
    std::vector<Planes> reach(rows);
    parallel_for(launch, rows, work, [&](int64_t row) {
      reach[row] = planes_read(Row<R>(field, affine, target, row), width, source);
    });
    parallel_ranges(launch, total.size[0] * depth, work, [&](int64_t begin, int64_t end) {
      for (int64_t index = 0; index < rows; ++index) {
        if (reach[index].last < begin || reach[index].first >= end) continue;
        const Row<R> row(field, affine, target, index);
        const auto offset = [&](int64_t plane) {
          return int32_t(std::clamp<int64_t>(plane - row.sample * depth, 0, depth)) *
                 source.stride[0];
        };
        scatter_row(row, grad, total, source, Padding(padding), offset(begin), offset(end));
      }
    });
  });
}

}  // namespace hpkern::spatial
