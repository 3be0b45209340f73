// Convolution by Winograd's minimal filtering (filters.h), one block of tiles at a time (plan.h).
//
//   source ──pack──▶ planes ──input──▶ points ─┬─ × weights ─▶ points ─output─▶ planes ─▶ target
//                                              └─ᵀ × ──┐
//   partner ─pack──▶ planes ──output_adjoint──▶ points ┴──▶ grad_weight
//
// Packing transforms the depth, and gives a plane for each of its points. The rest runs plane by
// plane, so that the points stay in the L2 cache. At each point, the channels are mixed by one
// matrix product. Each volume is read or written once, and nothing of its size is allocated.
//
// Transformed in full, 3×3×3 weights would be eight times as large. So only their depth is
// transformed beforehand, and the rest a row of points at a time, just before it is used.
#include "common/parallel.h"
#include "conv/plan.h"
#include "conv/workspace.h"

namespace hpkern::conv {
namespace {

// The source channels in one product. Their panels for a row of points fit in the L1 cache.
constexpr int kProductChannels = 32;

// Rounds up to an odd number of cache lines, so that rows this far apart use different cache sets.
int64_t staggered(int64_t vectors) {
  constexpr int64_t kPerLine = 64 / sizeof(Vec);
  return (ceil_div(vectors, kPerLine) | 1) * kPerLine;
}

// One thread's memory. The partner borrows the target's, since each plane of the partner has been
// used by the time that the target's is written.
struct Scratch {
  Packed source, target;
  Points source_points, target_points;
  Vec* gradient;  // of one task's weights, packed as they are
  int64_t size = 0;

  // With null `memory`, it only works out the size.
  Scratch(const Plan& plan, bool sums_gradient, Vec* memory) {
    const auto take = [&](int64_t count) {
      size += count;
      return memory ? memory + size - count : nullptr;
    };
    const auto packed = [&](int vectors, int step, int halo) {
      const int64_t row = ceil_div(plan.max_columns * step + halo, 4) * 4;
      const int64_t vector = staggered((plan.max_rows * step + plan.max_patches * halo) * row);
      const int64_t plane = staggered(vectors * vector);
      return Packed{take(plan.depth.points * plane), plane, vector, row};
    };
    const auto points = [&](int vectors) {
      const int64_t vector = staggered(plan.max_rows * plan.max_columns);
      const int64_t point = staggered(vectors * vector);
      return Points{take(plan.plane.points * plan.plane.points * point), point, vector};
    };
    const int panels = ceil_div(plan.panels, plan.slices);
    source = packed(plan.source_vectors, plan.plane.step, plan.halo());
    target = packed(panels * kPanelVectors, plan.plane.outputs, 0);
    source_points = points(plan.source_vectors);
    target_points = points(panels * kPanelVectors);
    gradient = take(sums_gradient && plan.chunks > 1 ? staggered(plan.weight_offset(panels)) : 0);
  }
};

struct Volumes {
  const Tensor &source, &target, &partner;
  const float* bias;
};

// The work on one block, for a slice of the target's channels.
class Block {
 public:
  Block(const Plan& plan, const Volumes& volumes, const Scratch& scratch, int64_t index,
        Range panels)
      : plan_(plan),
        volumes_(volumes),
        scratch_(scratch),
        patches_(plan.patches(index)),
        panels_(panels.size()),
        vectors_{panels.begin * kPanelVectors,
                 std::min<int64_t>(panels.end * kPanelVectors, plan.target_vectors)} {
    for (const Patch& patch : patches_) tiles_ += patch.rows * patch.columns;
  }

  // `weights` and `gradient` start at the slice. `next` is the block that this thread expects next.
  void run(Vec* weights, Vec* gradient, int64_t next) {
    pack();
    plan_prefetching(next);
    for (int plane = 0; plane < plan_.depth.points; ++plane) {
      const Tiles source = {patches_, scratch_.source, plane, plan_.source_vectors};
      const Tiles target = {patches_, scratch_.target, plane, int(vectors_.size())};
      plan_.plane.input(source, scratch_.source_points);
      if (volumes_.partner) {
        plan_.plane.output_adjoint(target, scratch_.target_points);
        add_gradient(gradient, plane);
      }
      if (volumes_.target) {
        apply_weights(weights, plane);
        plan_.plane.output(target, scratch_.target_points);
      }
    }
    if (volumes_.target) unpack();
  }

 private:
  void pack() const {
    Packed source = scratch_.source, partner = scratch_.target;
    for (const Patch& patch : patches_) {
      const Box from = plan_.source_box(patch), to = plan_.target_box(patch, vectors_);
      plan_.depth.pack_source(volumes_.source, from, source);
      if (volumes_.partner) plan_.depth.pack_partner(volumes_.partner, to, partner);
      source.data += from.rows * source.row_stride, partner.data += to.rows * partner.row_stride;
    }
  }

  void unpack() const {
    Packed target = scratch_.target;
    for (const Patch& patch : patches_) {
      const Box box = plan_.target_box(patch, vectors_);
      plan_.depth.unpack_target(volumes_.target, box, target, volumes_.bias);
      target.data += box.rows * target.row_stride;
    }
  }

  void plan_prefetching(int64_t next) {
    if (next >= plan_.blocks) return;
    int64_t steps_per_panel = 0;
    if (volumes_.target) {
      for (const Patch& patch : patches_) {
        prefetcher_.add(volumes_.target, plan_.target_box(patch, vectors_));
      }
      steps_per_panel += ceil_div(plan_.channels, kProductChannels) * (tiles_ / kBlockRows);
    }
    for (const Patch& patch : plan_.patches(next)) {
      prefetcher_.add(volumes_.source, plan_.source_box(patch));
      if (volumes_.partner) prefetcher_.add(volumes_.partner, plan_.target_box(patch, vectors_));
    }
    if (volumes_.partner) steps_per_panel += plan_.channels / kBlockChannels<kPanelVectors>;
    const int points = plan_.depth.points * plan_.plane.points * plan_.plane.points;
    prefetcher_.spread_over(points * panels_ * steps_per_panel);
  }

  // Calls body(weights, the first vector of their source channels, and of their target channels)
  // for each panel, each group of source channels and each row of points.
  template <class Body>
  void for_each_weight_row(Vec* packed, int plane, Body body) const {
    constexpr int kStride = (kProductChannels + 1) * kPanelVectors;  // staggered
    Vec panels[kMaxPoints * kStride];
    for (int panel = 0; panel < panels_; ++panel) {
      const int vector = panel * kPanelVectors;
      const int vectors = std::min<int>(kPanelVectors, vectors_.size() - vector);
      for (int channel = 0; channel < plan_.channels; channel += kProductChannels) {
        const int channels = std::min(kProductChannels, plan_.channels - channel);
        Vec* const taps = packed + plan_.weight_offset(panel, plane, channel);
        for (int row = 0; row < plan_.plane.points; ++row) {
          body(WeightRow{taps, channels, vectors, row, panels, kStride}, channel / kLanes, vector);
        }
      }
    }
  }

  void apply_weights(Vec* weights, int plane) {
    for_each_weight_row(weights, plane, [&](const WeightRow& row, int from, int to) {
      plan_.plane.weights(row);
      for (int column = 0; column < plan_.plane.points; ++column) {
        const int point = row.row * plan_.plane.points + column;
        const auto product = row.vectors == 1 ? multiply<1> : multiply<kPanelVectors>;
        product(scratch_.source_points.at(point, from), tiles_, row.channels,
                row.panels + column * row.panel_stride, scratch_.target_points.at(point, to),
                /*accumulate=*/from > 0, prefetcher_);
      }
    });
  }

  void add_gradient(Vec* gradient, int plane) {
    for_each_weight_row(gradient, plane, [&](const WeightRow& row, int from, int to) {
      for (int column = 0; column < plan_.plane.points; ++column) {
        const int point = row.row * plan_.plane.points + column;
        const auto product = row.vectors == 1 ? correlate<1> : correlate<kPanelVectors>;
        product(scratch_.source_points.at(point, from), tiles_, row.channels,
                scratch_.target_points.at(point, to), row.panels + column * row.panel_stride,
                prefetcher_);
      }
      plan_.plane.add_weights_adjoint(row);
    });
  }

  const Plan& plan_;
  const Volumes& volumes_;
  const Scratch& scratch_;
  const std::vector<Patch> patches_;
  const int panels_;
  const Range vectors_;
  int tiles_ = 0;
  Prefetcher prefetcher_;
};

// Copies between a weight tensor and its packed form, transforming the depth on the way.
template <bool Packs>
void copy_weights(const Launch& launch, const Plan& plan, const Tensor& weight, bool reversed,
                  Vec* packed) {
  constexpr int kMaxFilter = kMaxTaps * kMaxTaps * kMaxTaps;
  const int width = plan.plane.taps, area = plan.filter_size(), taps = plan.depth.taps * area;
  int64_t offsets[kMaxFilter];
  for (int tap = 0; tap < taps; ++tap) {
    offsets[reversed ? taps - 1 - tap : tap] = tap / area * weight.stride[2] +
                                               tap / width % width * weight.stride[3] +
                                               tap % width * weight.stride[4];
  }
  const int64_t tasks = int64_t{plan.panels} * plan.channels,
                plane_stride = plan.weight_offset(0, 1);
  parallel_for(launch, tasks, plan.weight_offset(plan.panels) * kLanes, [&](int64_t task) {
    const int64_t panel = task / plan.channels, channel = task % plan.channels;
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      const int64_t first = (panel * kPanelVectors + vector) * kLanes;
      const int lanes =
          channel < weight.size[1] ? std::clamp<int64_t>(weight.size[0] - first, 0, kLanes) : 0;
      Vec filter[kMaxFilter];
      const auto for_each_value = [&](auto body) {
        for (int lane = 0; lane < lanes; ++lane) {
          float* const values =
              weight.as<float>() + (first + lane) * weight.stride[0] + channel * weight.stride[1];
          float* const lane_values = reinterpret_cast<float*>(filter) + lane;
          for (int tap = 0; tap < taps; ++tap)
            body(values[offsets[tap]], lane_values[tap * kLanes]);
        }
      };
      Vec* const points = packed + plan.weight_offset(panel, 0, channel) + vector * area;
      if constexpr (Packs) {
        if (lanes < kLanes) std::fill_n(filter, taps, Vec{});
        for_each_value([](float stored, float& value) { value = stored; });
        for (int i = 0; i < area; ++i)
          plan.depth.weights(filter + i, area, points + i, plane_stride);
      } else {
        for (int i = 0; i < area; ++i) {
          plan.depth.weights_adjoint(points + i, plane_stride, filter + i, area);
        }
        for_each_value([](float& stored, float value) { stored = value; });
      }
    }
  });
}

}  // namespace

void convolve(Launch launch, Tensor source, Tensor weight, Tensor bias, Tensor target,
              Tensor partner, Tensor grad_weight, Geometry geometry) {
  const bool sums_gradient = bool(grad_weight);
  if (!sums_gradient) partner = {};
  const Plan plan(source, weight, target ? target : partner, geometry, sums_gradient,
                  launch.workers);
  const Volumes volumes = {source, target, partner, bias.as<float>()};
  const int64_t tasks = plan.chunks * plan.slices;
  const int workers = std::min<int64_t>(launch.workers, tasks);

  const int64_t packed_size = staggered(plan.weight_offset(plan.panels));
  const int64_t weights_size = target ? packed_size : 0;
  const int64_t shared_size = weights_size + (sums_gradient ? packed_size : 0);
  const int64_t scratch_size = Scratch(plan, sums_gradient, nullptr).size;
  const Workspace workspace(shared_size + workers * scratch_size);
  Vec* const memory = workspace.data();
  Vec *const weights = memory, *const gradient = memory + weights_size;
  const auto scratch_of = [&](int worker) {
    return Scratch(plan, sums_gradient, memory + shared_size + worker * scratch_size);
  };
  const auto blocks_of = [&](int64_t task) {
    return Range::part(task / plan.slices, plan.chunks, plan.blocks);
  };
  const auto panels_of = [&](int64_t task) {
    return Range::part(task % plan.slices, plan.slices, plan.panels);
  };

  const auto run_task = [&](int worker, int64_t task) {
    const Scratch scratch = scratch_of(worker);
    const Range blocks = blocks_of(task), panels = panels_of(task);
    const int64_t slice = plan.weight_offset(panels.begin);
    Vec* sums = nullptr;
    if (sums_gradient) {  // The first chunk sums in place, and the others are added to it.
      sums = blocks.begin == 0 ? gradient + slice : scratch.gradient;
      std::fill_n(sums, plan.weight_offset(panels.size()), Vec{});
    }
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const int64_t next = block + 1 < blocks.end ? block + 1 : blocks_of(task + workers).begin;
      Block(plan, volumes, scratch, block, panels).run(weights + slice, sums, next);
    }
  };
  const auto merge_gradient = [&](int worker, int64_t task) {
    if (blocks_of(task).begin == 0) return;
    const Range panels = panels_of(task);
    const Vec* const sums = scratch_of(worker).gradient;
    Vec* const total = gradient + plan.weight_offset(panels.begin);
    for (int64_t i = 0, end = plan.weight_offset(panels.size()); i < end; ++i) total[i] += sums[i];
  };

  if (target) copy_weights<true>(launch, plan, weight, geometry.transposed, weights);
  if (!sums_gradient) return parallel_tasks(launch, workers, tasks, run_task);
  parallel_tasks(launch, workers, tasks, run_task, merge_gradient);
  copy_weights<false>(launch, plan, grad_weight, geometry.transposed, gradient);
}

}  // namespace hpkern::conv
