// y = act((x - mean) (rstd weight) + bias), on vectors. Every kernel that computes y does it
// through this header, so that all of them get the same bits:
//
//   ChannelTable<float> table(parameters, channels);
//   table.fill(sample, 0, channels);
//   y = table.along_channels<8>(sample, channel)(x);
#pragma once

#include <memory>

#include "common/simd.h"
#include "norm/kernels.h"

namespace hpkern::norm {

// The formula's constants, for each lane of the vector type V.
template <class V>
struct Formula {
  V mean, scale, shift, slope;
  bool is_relu;

  // The value before the activation.
  HPKERN_INLINE V normalize(V x) const { return (x - mean) * scale + shift; }

  // `value` times the activation's slope at z. The comparisons treat NaN as PyTorch's do.
  HPKERN_INLINE V times_slope(V value, V z) const {
    if (is_relu) return z <= 0 ? V{} : value;
    return z > 0 ? value : value * slope;
  }

  HPKERN_INLINE V operator()(V x) const {
    const V z = normalize(x);
    return times_slope(z, z);
  }
};

// The constants of every sample's channels, in the type R of the arithmetic.
template <class R>
class ChannelTable {
 public:
  ChannelTable(const Parameters& parameters, int64_t channels)
      : parameters_(parameters),
        channels_(channels),
        entries_(parameters.mean.size[0] * channels),
        values_(new R[4 * entries_]) {}

  // Computes the channels [begin, end) of a sample, whose statistics must be known by now.
  void fill(int64_t sample, int64_t begin, int64_t end) {
    const auto& [means, rstds, weight, bias, slopes, slope] = parameters_;
    const int64_t groups = means.size[1], group_size = channels_ / groups;
    for (int64_t channel = begin; channel < end; ++channel) {
      const int64_t group = sample * groups + channel / group_size;
      const double mean = means.as<double>()[group];
      const double scale = rstds.as<double>()[group] * (weight ? weight.as<R>()[channel] : 1);
      // What rounding takes from a large mean goes into the shift.
      const double lost = mean - R(mean);
      R* entry = values_.get() + sample * channels_ + channel;
      entry[0] = mean;
      entry[entries_] = scale;
      entry[2 * entries_] = (bias ? bias.as<R>()[channel] : 0) - lost * scale;
      entry[3 * entries_] = slopes ? slopes.as<R>()[slopes.size[0] > 1 ? channel : 0] : slope;
    }
  }

  // For a vector of N channels, from `channel` on.
  template <int N>
  HPKERN_INLINE auto along_channels(int64_t sample, int64_t channel) const {
    return formula(sample, channel,
                   [](const R* entry) HPKERN_INLINE_LAMBDA { return simd::load<N>(entry); });
  }

  // For a vector of N voxels of one channel.
  template <int N>
  HPKERN_INLINE auto along_voxels(int64_t sample, int64_t channel) const {
    return formula(sample, channel,
                   [](const R* entry) HPKERN_INLINE_LAMBDA { return simd::broadcast<N>(*entry); });
  }

 private:
  template <class Load>
  HPKERN_INLINE auto formula(int64_t sample, int64_t channel, Load load) const {
    const R* entry = values_.get() + sample * channels_ + channel;
    return Formula<decltype(load(entry))>{load(entry), load(entry + entries_),
                                          load(entry + 2 * entries_), load(entry + 3 * entries_),
                                          parameters_.is_relu()};
  }

  const Parameters& parameters_;
  int64_t channels_, entries_;
  std::unique_ptr<R[]> values_;  // (4, N, C): mean, scale, shift and slope
};

}  // namespace hpkern::norm
