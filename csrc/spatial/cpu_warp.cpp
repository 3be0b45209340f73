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

template <int N, int First>
constexpr int zip(int lane) {
  return (First + lane) / 2 + (First + lane) % 2 * N;
}

// Stores a[0], b[0], a[1], b[1] and so on.
template <class V>
HPKERN_INLINE void store_in_turns(simd::Lane<V>* target, V a, V b) {
  constexpr int N = simd::kWidth<V>;
  simd::store(target, simd::shuffle<N, zip<N, 0>>(a, b));
  simd::store(target + N, simd::shuffle<N, zip<N, N>>(a, b));
}

// Adds rows of the gradient to the volume's. A cell has four edges along the last axis, and the two
// voxels of an edge are added as one short vector. Neighbouring cells share voxels, and a load that
// closely follows a store to a part of its place is slow. So this takes one edge of every third
// cell at a time.
template <class R>
class RowScatterer {
 public:
  RowScatterer(const Tensor& grad, const Tensor& total, Padding padding)
      : grad_(grad),
        total_(total),
        source_(total),
        padding_(padding),
        width_(grad.size[4]),
        offsets_(4 * width_),
        weights_(8 * width_),
        terms_(2 * width_) {}

  // Only to those voxels of the row's sample whose offsets lie in [begin, end).
  void add(const Row<R>& row, int32_t begin, int32_t end) {
    find_edges(row, begin, end);
    const int64_t channels = grad_.size[1], width = width_;
    R* terms = terms_.data();
    for (int64_t c = row.sample * channels; c < (row.sample + 1) * channels; ++c) {
      const R* upstream = grad_.as<R>() + c * row.voxels + row.start;
      R* channel = total_.as<R>() + c * source_.voxels;
      for (int edge = 0; edge < 4; ++edge) {
        const R* weights = weights_.data() + 2 * edge * width;
        const int32_t* offsets = offsets_.data() + edge * width;
        simd::for_each_vector<simd::kLanes<R>>(
            0, width, [&]<int N>(int64_t w) HPKERN_INLINE_LAMBDA {
              const auto term = [&](const R* from) HPKERN_INLINE_LAMBDA {
                const auto weight = simd::load<N>(from + w);
                return weight == 0 ? weight : weight * simd::load<N>(upstream + w);
              };
              store_in_turns(terms + 2 * w, term(weights), term(weights + width));
            });
        for (int64_t first = 0; first < kTurns; ++first) {
          if (end - begin == 1) {  // no room for an edge
            for (int64_t w = first; w < width; w += kTurns) channel[begin] += terms[2 * w + 1];
            continue;
          }
#pragma GCC unroll 4
          for (int64_t w = first; w < width; w += kTurns) {
            R* to = channel + offsets[w];
            simd::store(to, simd::load<2>(to) + simd::load<2>(terms + 2 * w));
          }
        }
      }
    }
  }

 private:
  static constexpr int kTurns = 3;

  // An edge that is not ours gets the weights 0 and the offset of one that is. Beyond a row's end
  // both ends of an edge are one voxel, and a neighbour that is ours fills in with the weight 0.
  void find_edges(const Row<R>& row, int32_t begin, int32_t end) {
    const int64_t width = width_;
    const Extent source = source_;
    int32_t* offsets = offsets_.data();
    R* weights = weights_.data();
    for_each_cells(
        row, width, source, padding_,
        [&]<class Cells>(const Cells& cells, int64_t w) HPKERN_INLINE_LAMBDA {
          using V = typename Cells::V;
          const auto where = [](auto condition, V yes, V no) HPKERN_INLINE_LAMBDA {
            return simd::convert<simd::Lane<decltype(V{} < V{})>>(condition) ? yes : no;
          };
          simd::unrolled<4>([&]<int Edge>() HPKERN_INLINE_LAMBDA {
            const auto offset = cells.offset(2 * Edge, source);
            const auto is_ours = (offset >= begin) & (offset < end);
            const auto weight = [&](int corner) HPKERN_INLINE_LAMBDA {
              const auto side = [&](int axis) HPKERN_INLINE_LAMBDA {
                return corner >> (2 - axis) & 1 ? cells.fraction[axis] : 1 - cells.fraction[axis];
              };
              const V product = cells.or_zero(side(0) * side(1) * side(2), corner);
              return where(is_ours, cells.or_outside(product, 0), V{});
            };
            const V low = weight(2 * Edge), high = weight(2 * Edge + 1);
            const auto is_single = offset == cells.offset(2 * Edge + 1, source);
            const auto is_last = offset == end - 1;
            R* to = weights + 2 * Edge * width + w;
            simd::store(offsets + Edge * width + w,
                        is_ours ? (is_last ? offset - 1 : offset) : begin);
            simd::store(to, where(is_last, V{}, where(is_single, low + high, low)));
            simd::store(to + width, where(is_last, low + high, where(is_single, V{}, high)));
          });
        });
  }

  const Tensor &grad_, &total_;
  const Extent source_;
  const Padding padding_;
  const int64_t width_;
  std::vector<int32_t> offsets_;
  std::vector<R> weights_, terms_;
};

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
      RowScatterer<R> scatterer(grad, total, Padding(padding));
      for (int64_t index = 0; index < rows; ++index) {
        if (reach[index].last < begin || reach[index].first >= end) continue;
        const Row<R> row(field, affine, target, index);
        const auto offset = [&](int64_t plane) {
          return int32_t(std::clamp<int64_t>(plane - row.sample * depth, 0, depth)) *
                 source.stride[0];
        };
        scatterer.add(row, offset(begin), offset(end));
      }
    });
  });
}

}  // namespace hpkern::spatial
