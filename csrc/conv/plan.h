// How a convolution is cut up: tiles, blocks of tiles, and tasks.
//
//           strip 0     strip 1
//         ┌─┬─┬─┬─┬─┬─┬─┬─┬─┬─┬─┐   The target is covered by tiles. A wide plane of tiles is cut
//         │0│0│0│0│0│1│1│1│1│1│1│   into strips. The rows of all strips, planes and samples, taken
//         │0│0│0│0│0│2│2│2│2│2│2│   in order, are dealt into blocks of about the same size. Each
//         │0│0│0│0│0│2│2│2│2│2│2│   rectangle of a block is a patch: here block 1 has two.
//         │1│1│1│1│1│2│2│2│2│2│2│
//         │1│1│1│1│1│3│3│3│3│3│3│   A chunk is some consecutive blocks. A task is a chunk with a
//         └─┴─┴─┴─┴─┴─┴─┴─┴─┴─┴─┘   slice of the target's channels: all, unless chunks are few.
//
// Only the slices depend on the number of threads. They reorder no sum, so the bits stay the same.
#pragma once

#include <vector>

#include "conv/kernels.h"
#include "conv/products.h"
#include "conv/stages.h"

namespace hpkern::conv {

struct Range {
  int64_t begin, end;

  // Part `index` of `total` things in `parts` nearly equal parts.
  static Range part(int64_t index, int64_t parts, int64_t total) {
    return {index * total / parts, (index + 1) * total / parts};
  }
  int64_t size() const { return end - begin; }
};

class Plan {
 public:
  // `grid` is the target or the partner.
  Plan(const Tensor& source, const Tensor& weight, const Tensor& grid, const Geometry& geometry,
       bool sums_gradient, int workers)
      : depth(depth_stages(weight.size[2], geometry.stride[0], geometry.transposed)),
        plane(choose_plane_stages(weight, grid, geometry)),
        channels(ceil_div(source.size[1], kChannelStep) * kChannelStep),
        source_vectors(ceil_div(channels, kLanes)),
        target_vectors(ceil_div(grid.size[1], kLanes)),
        panels(ceil_div(target_vectors, kPanelVectors)) {
    for (int axis = 0; axis < 3; ++axis) {
      const Shape& filter = axis == 0 ? Shape(depth) : Shape(plane);
      tiles_[axis] = ceil_div(grid.size[2 + axis], filter.outputs);
      const int64_t padding = geometry.padding[axis];
      // The filters that double the size have their padding built in.
      const int64_t transposed = geometry.stride[axis] == 1 ? filter.taps - 1 - padding : 0;
      padding_[axis] = geometry.transposed ? transposed : padding;
    }
    const int widest = (kMaxBoxWidth - halo()) / std::max(plane.step, plane.outputs);
    strips_ = ceil_div(tiles_[2], widest);
    max_columns = ceil_div(tiles_[2], strips_);
    rows_ = grid.size[0] * tiles_[0] * strips_ * tiles_[1];

    // More tiles spread the cost of transforming the weights, but their points should stay in L2.
    const int tiles = std::clamp(kBlockPoints / (plane.points * plane.points), 48, 256);
    const int rows = std::max(tiles / max_columns, 1);
    blocks = std::max<int64_t>((rows_ + rows / 2) / rows, 1);
    max_rows = ceil_div(rows_, blocks);
    max_patches = std::min<int64_t>(max_rows, ceil_div(max_rows, tiles_[1]) + 1);
    chunks = sums_gradient ? std::min(blocks, kMaxChunks) : blocks;
    slices = choose_slices(workers);
  }

  std::vector<Patch> patches(int64_t block) const {
    std::vector<Patch> result;
    const Range rows = Range::part(block, blocks, rows_);
    for (int64_t index = rows.begin; index < rows.end; index += result.back().rows) {
      const int64_t row = index % tiles_[1], slab = index / tiles_[1] / strips_;
      const Range columns = Range::part(index / tiles_[1] % strips_, strips_, tiles_[2]);
      const int count = std::min(rows.end - index, tiles_[1] - row);
      result.push_back(
          {slab / tiles_[0], slab % tiles_[0], row, columns.begin, count, int(columns.size())});
    }
    return result;
  }

  Box source_box(const Patch& patch) const {
    return {patch.sample,
            0,
            patch.plane * depth.step - padding_[0],
            patch.row * plane.step - padding_[1],
            patch.column * plane.step - padding_[2],
            source_vectors,
            depth.inputs,
            patch.rows * plane.step + halo(),
            patch.columns * plane.step + halo()};
  }

  Box target_box(const Patch& patch, Range vectors) const {
    return {patch.sample,
            vectors.begin * kLanes,
            patch.plane * depth.outputs,
            patch.row * plane.outputs,
            patch.column * plane.outputs,
            int(vectors.size()),
            depth.outputs,
            patch.rows * plane.outputs,
            patch.columns * plane.outputs};
  }

  // How many inputs neighbouring tiles share.
  int halo() const { return plane.inputs - plane.step; }

  // Packed weights are [panel][depth point][source channel][vector][tap row][tap column].
  int filter_size() const { return plane.taps * plane.taps; }
  int64_t weight_offset(int64_t panel, int point = 0, int channel = 0) const {
    return ((panel * depth.points + point) * channels + channel) * kPanelVectors * filter_size();
  }

  const DepthStages depth;
  const PlaneStages plane;
  const int channels, source_vectors, target_vectors, panels;
  int max_rows, max_columns, max_patches;  // of a block
  int64_t blocks, chunks;
  int slices;

 private:
  static constexpr int kBlockPoints = 72 * 36;  // 32 to 96 tiles of 36 points ran alike on a Zen 3
  static constexpr int64_t kMaxChunks = 256;    // Their gradients are added one after another.

  // Larger tiles need fewer products, but waste more at the edges, and round too much for 3D.
  static PlaneStages choose_plane_stages(const Tensor& weight, const Tensor& grid,
                                         const Geometry& geometry) {
    const PlaneStages usual = plane_stages(weight.size[3], geometry.stride[1], geometry.transposed);
    if (weight.size[2] != 1 || weight.size[3] != 3 || geometry.stride[1] != 1) return usual;
    const auto cost = [&](const Shape& filter) {
      constexpr int kWeightsCost = 4;  // Transforming the weights costs as much as this many tiles.
      const int64_t tiles = grid.size[0] * grid.size[2] * ceil_div(grid.size[3], filter.outputs) *
                            ceil_div(grid.size[4], filter.outputs);
      return (tiles + kWeightsCost) * filter.points * filter.points;
    };
    const PlaneStages large = large_tile_stages();
    return 8 * cost(large) < 7 * cost(usual) ? large : usual;
  }

  // Slices keep more threads busy, but each transforms the source again, for half a panel's cost.
  int choose_slices(int workers) const {
    const auto cost = [&](int64_t count) {
      return ceil_div(chunks * count, workers) * (1 + 2 * ceil_div(panels, count));
    };
    int best = 1;
    for (int count = 2; count <= std::min(panels, 4 * workers); ++count) {
      if (cost(count) < cost(best)) best = count;
    }
    return best;
  }

  Triple tiles_, padding_;
  int64_t strips_, rows_;
};

}  // namespace hpkern::conv
