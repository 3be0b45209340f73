// Copying boxes between a volume and scratch memory, with the transform along the depth.
//
// In a channels-last volume a voxel's channels are a vector already. Otherwise the depth is
// transformed a row at a time, and the rows of a vector's channels are then transposed.
#include "conv/filters.h"
#include "conv/stages.h"

namespace hpkern::conv {
namespace {

using ChannelRows = float[kLanes][kMaxBoxWidth];

constexpr int low_lanes(int lane) { return lane / 4 * 4 + lane % 4 / 2 + lane % 2 * kLanes; }
constexpr int high_lanes(int lane) { return low_lanes(lane) + 2; }
constexpr int low_pairs(int lane) { return lane / 4 * 4 + lane % 2 + lane % 4 / 2 * kLanes; }
constexpr int high_pairs(int lane) { return low_pairs(lane) + 2; }

// Transposes the 4×4 matrix in each group of four lanes. Shuffles across the groups are slower, so
// the loads and stores do that part.
HPKERN_INLINE void transpose_quads(Vec (&v)[4]) {
  const Vec a = simd::shuffle<kLanes, low_lanes>(v[0], v[1]);
  const Vec b = simd::shuffle<kLanes, high_lanes>(v[0], v[1]);
  const Vec c = simd::shuffle<kLanes, low_lanes>(v[2], v[3]);
  const Vec d = simd::shuffle<kLanes, high_lanes>(v[2], v[3]);
  v[0] = simd::shuffle<kLanes, low_pairs>(a, c), v[1] = simd::shuffle<kLanes, high_pairs>(a, c);
  v[2] = simd::shuffle<kLanes, low_pairs>(b, d), v[3] = simd::shuffle<kLanes, high_pairs>(b, d);
}

// Four values from every fourth row.
template <int Width>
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

[[gnu::noinline]] void rows_to_voxels(const ChannelRows& rows, int columns, Vec* voxels) {
  for (int column = 0; column < columns; column += 4) {
    Vec v[4];
    for (int i = 0; i < 4; ++i) v[i] = load_quads<kLanes>(&rows[i][column]);
    transpose_quads(v);
    for (int i = 0; i < 4; ++i) voxels[column + i] = v[i];
  }
}

[[gnu::noinline]] void voxels_to_rows(const Vec* voxels, int columns, ChannelRows& rows) {
  for (int column = 0; column < columns; column += 4) {
    Vec v[4] = {voxels[column], voxels[column + 1], voxels[column + 2], voxels[column + 3]};
    transpose_quads(v);
    simd::unrolled<kLanes>([&]<int Lane>() HPKERN_INLINE_LAMBDA {
      constexpr auto kQuad = simd::progression<Lane / 4 * 4, 1>;
      simd::store(&rows[Lane][column], simd::shuffle<4, kQuad>(v[Lane % 4], v[Lane % 4]));
    });
  }
}

// `count` runs of `length` consecutive values, in each plane.
struct Runs {
  int count, length;
  int64_t volume_stride, scratch_stride;  // from one run to the next
  int64_t volume_plane, scratch_plane;    // from one plane to the next
};

template <class Body>
HPKERN_INLINE void for_each_vector_of(const Runs runs, Body body) {
  for (int run = 0; run < runs.count; ++run) {
    const auto at = [&]<int Width>(int64_t i)
                        HPKERN_INLINE_LAMBDA { body.template operator()<Width>(run, i); };
    // Channels-last volumes have many runs of one vector, which are quicker without the loop.
    if (runs.length == kLanes) {
      at.template operator()<kLanes>(0);
    } else {
      simd::for_each_vector<kLanes>(0, runs.length, at);
    }
  }
}

// The planes outside [first, end) count as zeros, and `volume` points at plane `first`.
template <int Read, int Planes, class Transform>
[[gnu::noinline]] void read_runs(const float* volume, float* scratch, const Runs runs, int first,
                                 int end) {
  for_each_vector_of(runs, [=]<int Width>(int run, int64_t i) HPKERN_INLINE_LAMBDA {
    simd::Vec<float, Width> values[Read] = {}, points[Planes];
    const float* const from = volume + run * runs.volume_stride + i;
    simd::unrolled<Read>([&]<int Plane>() HPKERN_INLINE_LAMBDA {
      if (first <= Plane && Plane < end) [[likely]] {
        values[Plane] = simd::load<Width>(from + (Plane - first) * runs.volume_plane);
      }
    });
    Transform{}(values, points);
    float* const to = scratch + run * runs.scratch_stride + i;
    for (int plane = 0; plane < Planes; ++plane) {
      simd::store(to + plane * runs.scratch_plane, points[plane]);
    }
  });
}

// `bias` has a value for each run if the runs are rows, and else for each value of a run.
template <int Planes, int Written, class Transform>
[[gnu::noinline]] void write_runs(const float* scratch, float* volume, const Runs runs, int end,
                                  const float* bias, bool runs_are_rows) {
  for_each_vector_of(runs, [=]<int Width>(int run, int64_t i) HPKERN_INLINE_LAMBDA {
    simd::Vec<float, Width> points[Planes], values[Written];
    const float* const from = scratch + run * runs.scratch_stride + i;
    for (int plane = 0; plane < Planes; ++plane) {
      points[plane] = simd::load<Width>(from + plane * runs.scratch_plane);
    }
    Transform{}(points, values);
    const auto shift =
        runs_are_rows ? bias[run] - simd::Vec<float, Width>{} : simd::load<Width>(bias + i);
    float* const to = volume + run * runs.volume_stride + i;
    simd::unrolled<Written>([&]<int Plane>() HPKERN_INLINE_LAMBDA {
      if (Plane < end) simd::store(to + Plane * runs.volume_plane, values[Plane] + shift);
    });
  });
}

Runs rows_of_channels(const Tensor& volume, int channels, int columns) {
  return {channels,     columns,          volume.stride[1],
          kMaxBoxWidth, volume.stride[2], kLanes * kMaxBoxWidth};
}

Runs channels_of_voxels(const Tensor& volume, const Packed& packed, int channels, int columns) {
  return {columns, channels,         volume.stride[4],
          kLanes,  volume.stride[2], packed.plane_stride * kLanes};
}

using ReadRuns = void (*)(const float*, float*, Runs, int, int);
using WriteRuns = void (*)(const float*, float*, Runs, int, const float*, bool);

void pack(const Tensor& volume, const Box& box, const Packed& packed, int planes, ReadRuns read) {
  const Overlap inside(volume, box);
  const auto clear = [&](int vector, int row, int begin, int end) {
    for (int plane = 0; plane < planes && begin < end; ++plane) {
      std::fill(packed.row(plane, vector, row) + begin, packed.row(plane, vector, row) + end,
                Vec{});
    }
  };
  for (int row = 0; row < box.rows; ++row) {
    if (inside.first_row <= row && row < inside.end_row && !inside.is_empty()) continue;
    for (int vector = 0; vector < box.vectors; ++vector) clear(vector, row, 0, box.columns);
  }
  if (inside.is_empty()) return;

  if (has_dense_rows(volume)) {
    alignas(64) ChannelRows rows[kMaxPoints];
    for (int vector = 0; vector < box.vectors; ++vector) {
      const int lanes = inside.lanes(vector);
      // The padding, and the channels beyond the last, are never written and so stay zero.
      if (vector == 0 || lanes < kLanes) std::memset(rows, 0, planes * sizeof(ChannelRows));
      for (int row = inside.first_row; row < inside.end_row; ++row) {
        read(inside.start(vector * kLanes, row), &rows[0][0][inside.first_column],
             rows_of_channels(volume, lanes, inside.columns()), inside.first_plane,
             inside.end_plane);
        for (int plane = 0; plane < planes; ++plane) {
          rows_to_voxels(rows[plane], box.columns, packed.row(plane, vector, row));
        }
      }
    }
    return;
  }
  for (int row = inside.first_row; row < inside.end_row; ++row) {
    for (int vector = 0; vector < box.vectors; ++vector) {
      const int lanes = inside.lanes(vector);
      clear(vector, row, 0, lanes < kLanes ? inside.end_column : inside.first_column);
      clear(vector, row, inside.end_column, box.columns);
      read(inside.start(vector * kLanes, row),
           reinterpret_cast<float*>(packed.row(0, vector, row) + inside.first_column),
           channels_of_voxels(volume, packed, lanes, inside.columns()), inside.first_plane,
           inside.end_plane);
    }
  }
}

// The box's corner is inside the volume.
void unpack(const Tensor& volume, const Box& box, const Packed& packed, const float* bias,
            int planes, WriteRuns write) {
  static constexpr float kNoBias[kLanes] = {};
  const Overlap inside(volume, box);
  const auto bias_of = [&](int vector) {
    return bias ? bias + box.channel + vector * kLanes : kNoBias;
  };

  if (has_dense_rows(volume)) {
    alignas(64) ChannelRows rows[kMaxPoints];
    for (int vector = 0; vector < box.vectors; ++vector) {
      for (int row = 0; row < inside.end_row; ++row) {
        for (int plane = 0; plane < planes; ++plane) {
          voxels_to_rows(packed.row(plane, vector, row), inside.columns(), rows[plane]);
        }
        write(rows[0][0], inside.start(vector * kLanes, row),
              rows_of_channels(volume, inside.lanes(vector), inside.columns()), inside.end_plane,
              bias_of(vector), true);
      }
    }
    return;
  }
  for (int row = 0; row < inside.end_row; ++row) {
    for (int vector = 0; vector < box.vectors; ++vector) {
      write(reinterpret_cast<const float*>(packed.row(0, vector, row)),
            inside.start(vector * kLanes, row),
            channels_of_voxels(volume, packed, inside.lanes(vector), inside.columns()),
            inside.end_plane, bias_of(vector), false);
    }
  }
}

template <int From, int To, class Transform>
void transform_strided(const Vec* from, int64_t from_stride, Vec* to, int64_t to_stride) {
  Vec values[From], results[To];
  for (int i = 0; i < From; ++i) values[i] = from[i * from_stride];
  Transform{}(values, results);
  for (int i = 0; i < To; ++i) to[i * to_stride] = results[i];
}

template <class F>
DepthStages stages_of() {
  return {
      Shape::of<F>(),
      [](const Tensor& source, const Box& box, const Packed& packed) {
        pack(source, box, packed, F::kPoints, read_runs<F::kInputs, F::kPoints, Input<F>>);
      },
      [](const Tensor& partner, const Box& box, const Packed& packed) {
        pack(partner, box, packed, F::kPoints,
             read_runs<F::kOutputs, F::kPoints, OutputAdjoint<F>>);
      },
      [](const Tensor& target, const Box& box, const Packed& packed, const float* bias) {
        unpack(target, box, packed, bias, F::kPoints,
               write_runs<F::kPoints, F::kOutputs, Output<F>>);
      },
      transform_strided<F::kTaps, F::kPoints, Weights<F>>,
      transform_strided<F::kPoints, F::kTaps, WeightsAdjoint<F>>,
  };
}

}  // namespace

DepthStages depth_stages(int taps, int stride, bool transposed) {
  return dispatch_filter(taps, stride, transposed, []<class F>() { return stages_of<F>(); });
}

}  // namespace hpkern::conv
