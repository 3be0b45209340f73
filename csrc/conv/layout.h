// How values lie in scratch memory. Throughout, a vector holds consecutive channels of one place.
#pragma once

#include <algorithm>

#include "common/simd.h"

namespace hpkern::conv {

using Vec = simd::Vec<float>;
inline constexpr int kLanes = simd::kLanes<float>;
inline constexpr int kMaxBoxWidth = 80;  // a multiple of every vector's width

// Weights come in panels, which have this many vectors of target channels for each source channel.
inline constexpr int kPanelVectors = 2;

// Part of one sample. It may reach outside the volume, where it reads zeros and writes nothing.
struct Box {
  int64_t sample, channel, plane, row, column;  // its corner
  int vectors, planes, rows, columns;           // `vectors` counts along the channels
};

// The part of a box that lies inside a volume, counted from the box's corner.
class Overlap {
 public:
  int first_plane, end_plane, first_row, end_row, first_column, end_column, channels;

  Overlap(const Tensor& volume, const Box& box) : volume_(volume), box_(box) {
    const auto clamp = [](int64_t index, int size) -> int {
      return std::clamp<int64_t>(index, 0, size);
    };
    first_plane = clamp(-box.plane, box.planes);
    end_plane = clamp(volume.size[2] - box.plane, box.planes);
    first_row = clamp(-box.row, box.rows);
    end_row = clamp(volume.size[3] - box.row, box.rows);
    first_column = clamp(-box.column, box.columns);
    end_column = clamp(volume.size[4] - box.column, box.columns);
    channels = clamp(volume.size[1] - box.channel, box.vectors * kLanes);
  }

  int columns() const { return end_column - first_column; }
  int lanes(int vector) const { return std::clamp(channels - vector * kLanes, 0, kLanes); }
  bool is_empty() const { return first_plane == end_plane || first_row == end_row || !columns(); }

  // Where one of the box's rows enters the volume, on the first plane that is inside.
  float* start(int channel, int row) const {
    const int64_t* stride = volume_.stride;
    return volume_.as<float>() +
           (box_.sample * stride[0] + (box_.channel + channel) * stride[1] +
            (box_.plane + first_plane) * stride[2] + (box_.row + row) * stride[3] +
            (box_.column + first_column) * stride[4]);
  }

 private:
  const Tensor& volume_;
  const Box& box_;
};

// Whether a row's values are consecutive. If not, a voxel's channels are.
inline bool has_dense_rows(const Tensor& volume) {
  return volume.stride[4] == 1 || (volume.size[4] == 1 && volume.stride[1] != 1);
}

// A box as [plane][vector][row][column]. Each row has room for a multiple of four columns.
struct Packed {
  Vec* data;
  int64_t plane_stride, vector_stride, row_stride;

  Vec* row(int plane, int vector, int row) const {
    return data + plane * plane_stride + vector * vector_stride + row * row_stride;
  }
};

// A row for each tile and a column for each channel, as [vector][tile].
struct Matrix {
  Vec* data;
  int64_t vector_stride;

  Vec* vector(int64_t index) const { return data + index * vector_stride; }
  Matrix from_row(int64_t row) const { return {data + row, vector_stride}; }
};

// A matrix for each point of a plane's tiles.
struct Points {
  Vec* data;
  int64_t point_stride, vector_stride;

  Matrix at(int point, int first_vector) const {
    return {data + point * point_stride + first_vector * vector_stride, vector_stride};
  }
};

}  // namespace hpkern::conv
