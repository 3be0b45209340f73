// The forward pass reads x twice, the second time from the cache where a part fits in it, and
// writes y. cpu_blocks.h says how the work maps to threads.
//
// The statistics are float64 sums of each value less its group's first, and of the squares of
// those differences. So a large offset costs no accuracy, and no float32 value overflows.
#include <cmath>

#include "norm/cpu_blocks.h"

namespace hpkern::norm {
namespace {

template <class T, bool ChannelsLast>
void normalize(const Block& block, const Volume<T>& x, const Volume<T>& y,
               const ChannelTable<Real<T>>& table) {
  for_each_strip<ChannelsLast, simd::kLanes<Real<T>>>(
      block, [&]<class S>(S strip) HPKERN_INLINE_LAMBDA {
        const auto source = strip.in(x), target = strip.in(y);
        const auto formula = strip.formula(table);
        for (int64_t i = 0; i < strip.count; ++i) {
          simd::store(target(i), formula(simd::load<S::kWidth>(source(i))));
        }
      });
}

template <class T, bool ChannelsLast>
void sum_moments(const Block& block, const Volume<T>& x, const double* origins,
                 PartialSums<2>& moments) {
  for_each_strip<ChannelsLast, simd::kLanes<double>>(
      block, [&]<class S>(S strip) HPKERN_INLINE_LAMBDA {
        const auto source = strip.in(x);
        const auto origin = strip.constants(origins);
        strip.template sum<double, 4>(moments, [&](int64_t i, auto& sums) HPKERN_INLINE_LAMBDA {
          const auto difference = simd::widen(simd::load<S::kWidth>(source(i))) - origin;
          sums[0] += difference;
          sums[1] += difference * difference;
        });
      });
}

}  // namespace

void forward(const Launch& launch, const Tensor& x, const Tensor& y, const Parameters& parameters,
             double eps, bool channels_last) {
  const int64_t groups = parameters.mean.size[1];
  const Grid grid(x, groups, channels_last);
  const double count = grid.group_size * grid.voxels;
  std::vector<double> origins(grid.samples * grid.channels);  // the first value of each's group
  PartialSums<2> moments(grid);

  const auto write_statistics = [&](const Part& part) {
    moments.combine(part);
    for (int64_t first = part.channel_begin; first < part.channel_end; first += grid.group_size) {
      double sum = 0, squares = 0;
      for (int64_t channel = first; channel < first + grid.group_size; ++channel) {
        sum += moments.total(part.sample, 0, channel);
        squares += moments.total(part.sample, 1, channel);
      }
      const double offset = sum / count, variance = squares / count - offset * offset;
      const int64_t group = part.sample * groups + first / grid.group_size;
      parameters.mean.as<double>()[group] = origins[part.sample * grid.channels + first] + offset;
      parameters.rstd.as<double>()[group] = 1 / std::sqrt(std::max(variance, 0.0) + eps);
    }
  };

  dispatch(x.dtype, channels_last, [&]<class T, bool ChannelsLast>() {
    const Volume<T> source(x), target(y);
    ChannelTable<Real<T>> table(parameters, grid.channels);
    Steps steps;
    steps.prepare = [&](const Part& part) {
      for (int64_t first = part.channel_begin; first < part.channel_end; first += grid.group_size) {
        const double origin = simd::load<1>(source.at(part.sample, first, 0))[0];
        std::fill_n(&origins[part.sample * grid.channels + first], grid.group_size, origin);
      }
    };
    steps.sum = [&](const Block& block) {
      sum_moments<T, ChannelsLast>(block, source, &origins[block.sample * grid.channels], moments);
    };
    steps.finish = [&](const Part& part) {
      write_statistics(part);
      table.fill(part.sample, part.channel_begin, part.channel_end);
    };
    steps.map = [&](const Block& block) {
      normalize<T, ChannelsLast>(block, source, target, table);
    };
    run(launch, grid, steps);
  });
}

void apply(const Launch& launch, const Tensor& x, const Tensor& y, const Parameters& parameters,
           bool channels_last) {
  const Grid grid(x, parameters.mean.size[1], channels_last);
  dispatch(x.dtype, channels_last, [&]<class T, bool ChannelsLast>() {
    const Volume<T> source(x), target(y);
    ChannelTable<Real<T>> table(parameters, grid.channels);
    Steps steps;
    steps.prepare = [&](const Part& part) {
      table.fill(part.sample, part.channel_begin, part.channel_end);
    };
    steps.map = [&](const Block& block) {
      normalize<T, ChannelsLast>(block, source, target, table);
    };
    run(launch, grid, steps);
  });
}

}  // namespace hpkern::norm
