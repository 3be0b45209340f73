// Copying boxes of a volume to and from the layout that the products work in, where a vector holds
// consecutive channels of one voxel. A transform along the depth rides on the copy.
#pragma once

#include <algorithm>

#include "common/simd.h"

namespace hpkern::conv {

using Vec = simd::Vec<float>;
inline constexpr int kLanes = simd::kLanes<float>;
inline constexpr int kMaxBoxWidth = 80;  // a multiple of every vector's width

// Part of one sample. It may reach outside the volume, where it reads zeros and writes nothing.
struct Box {
  int64_t sample, first_channel, depth, row, column;  // its corner
  int vectors, rows, columns;                         // `vectors` counts along the channels
};

// A box in scratch memory, as [plane][vector][row][column].
struct Packed {
  Vec* data;
  int64_t plane_stride, vector_stride, row_stride;  // Rows have room for a multiple of 4 columns.

  Vec* row(int vector, int row) const { return data + vector * vector_stride + row * row_stride; }
};

namespace detail {

constexpr int low_lanes(int lane) { return lane / 4 * 4 + lane % 4 / 2 + lane % 2 * kLanes; }
constexpr int high_lanes(int lane) { return low_lanes(lane) + 2; }
constexpr int low_pairs(int lane) { return lane / 4 * 4 + lane % 2 + lane % 4 / 2 * kLanes; }
constexpr int high_pairs(int lane) { return low_pairs(lane) + 2; }

// Transposes the 4×4 matrix in each 128 bits, which needs no slow shuffle across them.
HPKERN_INLINE void transpose_quads(Vec (&v)[4]) {
  const Vec a = simd::shuffle<kLanes, low_lanes>(v[0], v[1]);
  const Vec b = simd::shuffle<kLanes, high_lanes>(v[0], v[1]);
  const Vec c = simd::shuffle<kLanes, low_lanes>(v[2], v[3]);
  const Vec d = simd::shuffle<kLanes, high_lanes>(v[2], v[3]);
  v[0] = simd::shuffle<kLanes, low_pairs>(a, c), v[1] = simd::shuffle<kLanes, high_pairs>(a, c);
  v[2] = simd::shuffle<kLanes, low_pairs>(b, d), v[3] = simd::shuffle<kLanes, high_pairs>(b, d);
}

// One row of a box for each channel of a vector.
using ChannelRows = float[kLanes][kMaxBoxWidth];

// Four values from each of every fourth row.
template <int Width = kLanes>
HPKERN_INLINE simd::Vec<float, Width> load_quads(const float* first) {
  if constexpr (Width == 4) {
    return simd::load<4>(first);
#ifdef __AVX2__
  } else if constexpr (Width == 8) {  // GCC would not insert straight from memory.
    return _mm256_loadu2_m128(first + 4 * kMaxBoxWidth, first);
#endif
  } else {
    return simd::shuffle<Width, simd::progression<0, 1>>(
        load_quads<Width / 2>(first), load_quads<Width / 2>(first + Width / 2 * kMaxBoxWidth));
  }
}

inline void rows_to_voxels(const ChannelRows& rows, int columns, Vec* voxels) {
  for (int column = 0; column < columns; column += 4) {
    Vec v[4];
    for (int i = 0; i < 4; ++i) v[i] = load_quads(&rows[i][column]);
    transpose_quads(v);
    for (int i = 0; i < 4; ++i) voxels[column + i] = v[i];
  }
}

inline void voxels_to_rows(const Vec* voxels, int columns, ChannelRows& rows) {
  for (int column = 0; column < columns; column += 4) {
    Vec v[4] = {voxels[column], voxels[column + 1], voxels[column + 2], voxels[column + 3]};
    transpose_quads(v);
    simd::unrolled<kLanes>([&]<int C>() HPKERN_INLINE_LAMBDA {
      simd::store(&rows[C][column],
                  simd::shuffle<4, simd::progression<C / 4 * 4, 1>>(v[C % 4], v[C % 4]));
    });
  }
}

// The part of a box that lies inside its volume, counted from the box's corner.
template <class T>
struct Overlap {
  int first_plane, end_plane, first_row, end_row, first_column, end_column, channels;

  Overlap(const Tensor& volume, const Box& box, int planes) : volume_(volume), box_(box) {
    const auto inside = [](int64_t position, int size) -> int {
      return std::clamp<int64_t>(position, 0, size);
    };
    first_plane = inside(-box.depth, planes);
    end_plane = inside(volume.size[2] - box.depth, planes);
    first_row = inside(-box.row, box.rows);
    end_row = inside(volume.size[3] - box.row, box.rows);
    first_column = inside(-box.column, box.columns);
    end_column = inside(volume.size[4] - box.column, box.columns);
    channels = inside(volume.size[1] - box.first_channel, box.vectors * kLanes);
  }

  bool has_plane(int plane) const { return first_plane <= plane && plane < end_plane; }
  bool has_row(int row) const { return first_row <= row && row < end_row; }
  int lanes(int vector) const { return std::clamp(channels - vector * kLanes, 0, kLanes); }

  // The first voxel inside the volume, on a row of the first plane that is inside.
  T* start(int channel, int row) const {
    const int64_t* stride = volume_.stride;
    return volume_.as<T>() +
           (box_.sample * stride[0] + (box_.first_channel + channel) * stride[1] +
            (box_.depth + first_plane) * stride[2] + (box_.row + row) * stride[3] +
            (box_.column + first_column) * stride[4]);
  }

 private:
  const Tensor& volume_;
  const Box& box_;
};

inline bool has_dense_rows(const Tensor& volume) {
  return volume.stride[4] == 1 || (volume.size[4] == 1 && volume.stride[1] != 1);
}

template <class T, int Read, int Planes, class Transform>
void pack(const Tensor& volume, const Box& box, const Packed& packed, Transform transform) {
  const Overlap<const T> inside(volume, box, Read);
  const int columns = inside.end_column - inside.first_column;
  const int64_t depth_stride = volume.stride[2], column_stride = volume.stride[4];
  const int first_plane = inside.first_plane, end_plane = inside.end_plane;
  const bool is_empty = columns <= 0 || first_plane >= end_plane;

  // Transforms `count` consecutive values of each plane.
  const auto convert = [=](const T* from, int count, float* to,
                           int64_t plane_stride) HPKERN_INLINE_LAMBDA {
    simd::for_each_vector<kLanes>(0, count, [&]<int Width>(int64_t i) HPKERN_INLINE_LAMBDA {
      simd::Vec<float, Width> values[Read], planes[Planes];
      for (int plane = 0; plane < Read; ++plane) {
        values[plane] = first_plane <= plane && plane < end_plane
                            ? simd::load<Width>(from + (plane - first_plane) * depth_stride + i)
                            : simd::Vec<float, Width>{};
      }
      transform(values, planes);
      for (int plane = 0; plane < Planes; ++plane) {
        simd::store(to + plane * plane_stride + i, planes[plane]);
      }
    });
  };
  const auto clear = [&](Vec* voxels, int begin, int end) {
    for (int plane = 0; plane < Planes; ++plane) {
      for (int i = begin; i < end; ++i) voxels[plane * packed.plane_stride + i] = Vec{};
    }
  };

  for (int row = 0; row < box.rows; ++row) {
    if (inside.has_row(row) && !is_empty) continue;
    for (int vector = 0; vector < box.vectors; ++vector) {
      clear(packed.row(vector, row), 0, box.columns);
    }
  }
  if (is_empty) return;

  if (has_dense_rows(volume)) {
    alignas(64) ChannelRows rows[Planes] = {};
    for (int vector = 0; vector < box.vectors; ++vector) {
      const int lanes = inside.lanes(vector);
      if (vector > 0 && lanes < kLanes) std::memset(rows, 0, sizeof rows);
      for (int row = inside.first_row; row < inside.end_row; ++row) {
        for (int lane = 0; lane < lanes; ++lane) {
          convert(inside.start(vector * kLanes + lane, row), columns,
                  &rows[0][lane][inside.first_column], kLanes * kMaxBoxWidth);
        }
        for (int plane = 0; plane < Planes; ++plane) {
          rows_to_voxels(rows[plane], box.columns,
                         packed.row(vector, row) + plane * packed.plane_stride);
        }
      }
    }
    return;
  }
  for (int row = inside.first_row; row < inside.end_row; ++row) {
    for (int vector = 0; vector < box.vectors; ++vector) {
      const int lanes = inside.lanes(vector);
      const T* const from = inside.start(vector * kLanes, row);
      Vec* const voxels = packed.row(vector, row);
      clear(voxels, 0, lanes < kLanes ? inside.end_column : inside.first_column);
      clear(voxels, inside.end_column, box.columns);
      const auto copy = [&](int count) HPKERN_INLINE_LAMBDA {
        for (int i = 0; i < columns; ++i) {
          convert(from + i * column_stride, count,
                  reinterpret_cast<float*>(voxels + inside.first_column + i),
                  packed.plane_stride * kLanes);
        }
      };
      lanes == kLanes ? copy(kLanes) : copy(lanes);  // The constant lets the loop be unrolled.
    }
  }
}

template <class T, int Planes, int Written, class Transform>
void unpack(const Packed& packed, const float* bias, const Tensor& volume, const Box& box,
            Transform transform) {
  const Overlap<T> inside(volume, box, Written);
  const int columns = inside.end_column, end_plane = inside.end_plane;
  const int64_t depth_stride = volume.stride[2], column_stride = volume.stride[4];

  const auto convert = [=](const float* from, int64_t plane_stride, int count, auto bias_at,
                           T* to) HPKERN_INLINE_LAMBDA {
    simd::for_each_vector<kLanes>(0, count, [&]<int Width>(int64_t i) HPKERN_INLINE_LAMBDA {
      simd::Vec<float, Width> planes[Planes], values[Written];
      for (int plane = 0; plane < Planes; ++plane) {
        planes[plane] = simd::load<Width>(from + plane * plane_stride + i);
      }
      transform(planes, values);
      const auto shift = bias_at.template operator()<Width>(i);
      for (int plane = 0; plane < Written; ++plane) {
        if (plane < end_plane) simd::store(to + plane * depth_stride + i, values[plane] + shift);
      }
    });
  };

  if (has_dense_rows(volume)) {
    alignas(64) ChannelRows rows[Planes];
    for (int vector = 0; vector < box.vectors; ++vector) {
      for (int row = 0; row < inside.end_row; ++row) {
        for (int plane = 0; plane < Planes; ++plane) {
          voxels_to_rows(packed.row(vector, row) + plane * packed.plane_stride, columns,
                         rows[plane]);
        }
        for (int lane = 0; lane < inside.lanes(vector); ++lane) {
          const int channel = vector * kLanes + lane;
          const float shift = bias ? bias[box.first_channel + channel] : 0;
          convert(
              rows[0][lane], kLanes * kMaxBoxWidth, columns,
              [=]<int>(int64_t) HPKERN_INLINE_LAMBDA { return shift; }, inside.start(channel, row));
        }
      }
    }
    return;
  }
  for (int row = 0; row < inside.end_row; ++row) {
    for (int vector = 0; vector < box.vectors; ++vector) {
      const int lanes = inside.lanes(vector);
      float shifts[kLanes] = {};
      if (bias) std::copy_n(bias + box.first_channel + vector * kLanes, lanes, shifts);
      T* const to = inside.start(vector * kLanes, row);
      const Vec* const voxels = packed.row(vector, row);
      const auto copy = [&](int count) HPKERN_INLINE_LAMBDA {
        for (int i = 0; i < columns; ++i) {
          convert(
              reinterpret_cast<const float*>(voxels + i), packed.plane_stride * kLanes, count,
              [&]<int Width>(int64_t lane)
                  HPKERN_INLINE_LAMBDA { return simd::load<Width>(shifts + lane); },
              to + i * column_stride);
        }
      };
      lanes == kLanes ? copy(kLanes) : copy(lanes);
    }
  }
}

template <class Body>
void dispatch_storage(DType dtype, Body body) {
  if (dtype == DType::kFloat16) return body.template operator()<Half>();
  if (dtype == DType::kBFloat16) return body.template operator()<BFloat16>();
  body.template operator()<float>();
}

}  // namespace detail

// Reads `Read` planes of a box. transform(those, results) turns them into `Planes` packed ones.
template <int Read, int Planes, class Transform>
void pack(const Tensor& volume, const Box& box, const Packed& packed, Transform transform) {
  detail::dispatch_storage(volume.dtype, [&]<class T>() {
    detail::pack<T, Read, Planes>(volume, box, packed, transform);
  });
}

// The reverse, for a box whose corner is inside the volume. It adds each channel's bias, if any.
template <int Planes, int Written, class Transform>
void unpack(const Packed& packed, const float* bias, const Tensor& volume, const Box& box,
            Transform transform) {
  detail::dispatch_storage(volume.dtype, [&]<class T>() {
    detail::unpack<T, Planes, Written>(packed, bias, volume, box, transform);
  });
}

}  // namespace hpkern::conv
