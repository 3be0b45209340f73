// The transforms, as functions that are chosen at run time. A convolution has one filter along its
// depth and another along its height and width, and this way no pair needs code of its own.
#pragma once

#include <span>

#include "conv/layout.h"

namespace hpkern::conv {

inline constexpr int kMaxTaps = 5, kMaxPoints = 8;

// The sizes of a filter (see filters.h).
struct Shape {
  int inputs, step, taps, points, outputs;

  template <class Filter>
  static Shape of() {
    return {Filter::kInputs, Filter::kStep, Filter::kTaps, Filter::kPoints, Filter::kOutputs};
  }
};

// Along the depth, the transforms ride on the copies between a volume and its packed box, which
// has a plane for each point.
struct DepthStages : Shape {
  void (*pack_source)(const Tensor& source, const Box&, const Packed&);
  void (*pack_partner)(const Tensor& partner, const Box&, const Packed&);
  void (*unpack_target)(const Tensor& target, const Box&, const Packed&, const float* bias);
  void (*weights)(const Vec* taps, int64_t tap_stride, Vec* points, int64_t point_stride);
  void (*weights_adjoint)(const Vec* points, int64_t point_stride, Vec* taps, int64_t tap_stride);
};

// Neighbouring tiles of one sample, at one depth. All of it counts tiles.
struct Patch {
  int64_t sample, plane, row, column;
  int rows, columns;
};

// One packed plane of several patches, which lie one below the other.
struct Tiles {
  std::span<const Patch> patches;
  Packed packed;
  int plane, vectors;
};

// Weights for one plane, as [source channel][vector of the panel][tap row][tap column], and the
// panels that they give at one row of points.
struct WeightRow {
  Vec* taps;
  int channels, vectors, row;
  Vec* panels;
  int64_t panel_stride;
};

// Along the height and width.
struct PlaneStages : Shape {
  void (*input)(const Tiles&, const Points&);
  void (*output)(const Tiles&, const Points&);
  void (*output_adjoint)(const Tiles&, const Points&);
  void (*weights)(const WeightRow&);
  void (*add_weights_adjoint)(const WeightRow&);
};

DepthStages depth_stages(int taps, int stride, bool transposed);
PlaneStages plane_stages(int taps, int stride, bool transposed);
PlaneStages large_tile_stages();  // F(6, 3)

}  // namespace hpkern::conv
