// The transforms along the height and width, between a packed plane and its tiles' points.
#include "conv/filters.h"
#include "conv/stages.h"

namespace hpkern::conv {
namespace {

// A square of vectors.
struct Square {
  Vec* data;
  int64_t row_stride, column_stride;

  Vec& operator()(int row, int column) const {
    return data[row * row_stride + column * column_stride];
  }
};

// Transforms each row, and then each column.
template <int From, int To, class Transform>
HPKERN_INLINE void transform_square(const Square from, const Square to) {
  Vec middle[From][To];
  // Unrolled, these loops would need more addresses and values than there are registers.
#pragma GCC unroll 1
  for (int row = 0; row < From; ++row) {
    Vec values[From];
    for (int i = 0; i < From; ++i) values[i] = from(row, i);
    Transform{}(values, middle[row]);
  }
#pragma GCC unroll 1
  for (int column = 0; column < To; ++column) {
    Vec values[From], results[To];
    for (int i = 0; i < From; ++i) values[i] = middle[i][column];
    Transform{}(values, results);
    for (int i = 0; i < To; ++i) to(i, column) = results[i];
  }
}

// Calls body(a tile's voxels, its points) for tiles of Size × Size voxels that lie Step apart.
template <class F, int Size, int Step, class Body>
HPKERN_INLINE void for_each_tile(const Tiles& tiles, const Points points, Body body) {
  const int64_t row_stride = tiles.packed.row_stride;
  for (int vector = 0; vector < tiles.vectors; ++vector) {
    Vec* voxels = tiles.packed.row(tiles.plane, vector, 0);
    Vec* tile = points.at(0, vector).data;
    for (const Patch patch : tiles.patches) {
      for (int row = 0; row < patch.rows; ++row, voxels += Step * row_stride) {
        for (int column = 0; column < patch.columns; ++column, ++tile) {
          body(Square{voxels + column * Step, row_stride, 1},
               Square{tile, F::kPoints * points.point_stride, points.point_stride});
        }
      }
      voxels += (Size - Step) * row_stride;
    }
  }
}

template <class F>
void transform_input(const Tiles& tiles, const Points& points) {
  for_each_tile<F, F::kInputs, F::kStep>(
      tiles, points, [](Square voxels, Square tile) HPKERN_INLINE_LAMBDA {
        transform_square<F::kInputs, F::kPoints, Input<F>>(voxels, tile);
      });
}

template <class F>
void transform_output(const Tiles& tiles, const Points& points) {
  for_each_tile<F, F::kOutputs, F::kOutputs>(
      tiles, points, [](Square voxels, Square tile) HPKERN_INLINE_LAMBDA {
        transform_square<F::kPoints, F::kOutputs, Output<F>>(tile, voxels);
      });
}

template <class F>
void transform_output_adjoint(const Tiles& tiles, const Points& points) {
  for_each_tile<F, F::kOutputs, F::kOutputs>(
      tiles, points, [](Square voxels, Square tile) HPKERN_INLINE_LAMBDA {
        transform_square<F::kOutputs, F::kPoints, OutputAdjoint<F>>(voxels, tile);
      });
}

// Calls body(one filter's taps, its place in the first panel, G's row), for each vector of filters.
template <class F, class Body>
HPKERN_INLINE void for_each_filter(const WeightRow& weights, Body body) {
  float row_of_g[F::kTaps];
  for (int tap = 0; tap < F::kTaps; ++tap) {
    float unit[F::kTaps] = {}, column[F::kPoints];
    unit[tap] = 1;
    F::weights(unit, column);
    row_of_g[tap] = column[weights.row];
  }
  const int end = weights.channels * kPanelVectors, step = kPanelVectors / weights.vectors;
  Vec *const taps = weights.taps, *const panels = weights.panels;
  for (int i = 0; i < end; i += step) body(taps + i * F::kTaps * F::kTaps, panels + i, row_of_g);
}

template <class F>
void transform_weights(const WeightRow& weights) {
  const int64_t stride = weights.panel_stride;
  for_each_filter<F>(weights, [=](Vec* taps, Vec* panel, const float* g) HPKERN_INLINE_LAMBDA {
    Vec row[F::kTaps], points[F::kPoints];
    for (int column = 0; column < F::kTaps; ++column) {
      row[column] = g[0] * taps[column];
      for (int i = 1; i < F::kTaps; ++i) row[column] += g[i] * taps[i * F::kTaps + column];
    }
    F::weights(row, points);
    for (int point = 0; point < F::kPoints; ++point) panel[point * stride] = points[point];
  });
}

template <class F>
void add_weights_adjoint(const WeightRow& weights) {
  const int64_t stride = weights.panel_stride;
  for_each_filter<F>(weights, [=](Vec* taps, Vec* panel, const float* g) HPKERN_INLINE_LAMBDA {
    Vec points[F::kPoints], row[F::kTaps];
    for (int point = 0; point < F::kPoints; ++point) points[point] = panel[point * stride];
    F::weights_adjoint(points, row);
    for (int i = 0; i < F::kTaps; ++i) {
      for (int column = 0; column < F::kTaps; ++column) {
        taps[i * F::kTaps + column] += g[i] * row[column];
      }
    }
  });
}

template <class F>
PlaneStages stages_of() {
  return {Shape::of<F>(),       transform_input<F>,
          transform_output<F>,  transform_output_adjoint<F>,
          transform_weights<F>, add_weights_adjoint<F>};
}

}  // namespace

PlaneStages plane_stages(int taps, int stride, bool transposed) {
  return dispatch_filter(taps, stride, transposed, []<class F>() { return stages_of<F>(); });
}

PlaneStages large_tile_stages() { return stages_of<Winograd<6, 3>>(); }

}  // namespace hpkern::conv
