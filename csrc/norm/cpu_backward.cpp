// The backward pass reads x and the gradient twice, the second time from the cache where a part
// fits in it, and writes grad_x. cpu_blocks.h says how the work maps to threads. Sums are in the
// type of the arithmetic within a strip, and in float64 beyond it.
//
// With z the value before the activation, which is computed again from x, g the gradient of z,
// u = (x - mean) rstd, and E the average over a group:
//
//   grad_bias = Σ g      grad_weight = Σ g u      grad_slopes = Σ grad min(z, 0)
//   grad_x = rstd (weight g - E[weight g] - u E[weight g u])
#include "norm/cpu_blocks.h"

namespace hpkern::norm {
namespace {

enum Sum { kBias, kWeight, kSlopes, kSums };

template <class T, bool ChannelsLast>
class Backward {
  using R = Real<T>;

 public:
  Backward(const Grid& grid, const Tensor& x, const Tensor& grad, const Parameters& parameters)
      : grid_(grid),
        parameters_(parameters),
        x_(x),
        grad_(grad),
        table_(parameters, grid.channels),
        sums_(grid),
        factors_(grid.samples * grid.channels),
        offsets_(grid.samples * grid.channels) {}

  void prepare(const Part& part) { table_.fill(part.sample, part.channel_begin, part.channel_end); }

  void sum(const Block& block) {
    for_each_strip<ChannelsLast, simd::kLanes<R>>(
        block, [&]<class S>(S strip) HPKERN_INLINE_LAMBDA {
          const auto xs = strip.in(x_), grads = strip.in(grad_);
          const auto formula = strip.formula(table_);
          strip.template sum<R, 2>(sums_, [&](int64_t i, auto& sums) HPKERN_INLINE_LAMBDA {
            const auto x = simd::load<S::kWidth>(xs(i)), grad = simd::load<S::kWidth>(grads(i));
            const auto z = formula.normalize(x), g = formula.times_slope(grad, z);
            sums[kBias] += g;
            sums[kWeight] += g * (x - formula.mean);
            sums[kSlopes] += z > 0 ? decltype(z){} : grad * z;
          });
        });
  }

  // Completes the sums, and finds for each group the two constants of
  // grad_x = scale g + factor (x - the rounded mean) + offset.
  void finish(const Part& part) {
    sums_.combine(part);
    const int64_t sample = part.sample, size = grid_.group_size;
    const double count = size * grid_.voxels;
    for (int64_t first = part.channel_begin; first < part.channel_end; first += size) {
      const int64_t entry = sample * grid_.channels + first;
      const double mean = parameters_.mean.as<double>()[entry / size];
      const double rstd = parameters_.rstd.as<double>()[entry / size];
      const double lost = mean - R(mean);
      double plain = 0, weighted = 0;
      for (int64_t channel = first; channel < first + size; ++channel) {
        const double weight = parameters_.weight ? parameters_.weight.as<R>()[channel] : 1;
        const double grad_bias = sums_.total(sample, kBias, channel);
        double& grad_weight = sums_.total(sample, kWeight, channel);
        grad_weight = (grad_weight - lost * grad_bias) * rstd;
        plain += weight * grad_bias;
        weighted += weight * grad_weight;
      }
      const double factor = -rstd * rstd * weighted / count;
      std::fill_n(&factors_[entry], size, factor);
      std::fill_n(&offsets_[entry], size, -rstd * plain / count - lost * factor);
    }
  }

  void write_grad_x(const Block& block, const Volume<T>& grad_x) const {
    const int64_t entry = block.sample * grid_.channels;
    for_each_strip<ChannelsLast, simd::kLanes<R>>(
        block, [&]<class S>(S strip) HPKERN_INLINE_LAMBDA {
          const auto xs = strip.in(x_), grads = strip.in(grad_), target = strip.in(grad_x);
          const auto formula = strip.formula(table_);
          const auto factor = strip.constants(&factors_[entry]);
          const auto offset = strip.constants(&offsets_[entry]);
          for (int64_t i = 0; i < strip.count; ++i) {
            const auto x = simd::load<S::kWidth>(xs(i)), grad = simd::load<S::kWidth>(grads(i));
            const auto g = formula.times_slope(grad, formula.normalize(x));
            simd::store(target(i), g * formula.scale + ((x - formula.mean) * factor + offset));
          }
        });
  }

  // Adds a sum over the samples, and over the channels too if they share one parameter.
  void write_parameter_grad(Sum which, const Tensor& out) {
    if (!out) return;
    const int64_t sharing = grid_.channels / out.size[0];
    for (int64_t index = 0; index < out.size[0]; ++index) {
      double total = 0;
      for (int64_t channel = index * sharing; channel < (index + 1) * sharing; ++channel) {
        for (int64_t n = 0; n < grid_.samples; ++n) total += sums_.total(n, which, channel);
      }
      out.as<R>()[index] = total;
    }
  }

 private:
  const Grid& grid_;
  const Parameters& parameters_;
  Volume<T> x_, grad_;
  ChannelTable<R> table_;
  PartialSums<kSums> sums_;
  std::vector<R> factors_, offsets_;  // (N, C)
};

}  // namespace

void backward(const Launch& launch, const Tensor& x, const Tensor& grad,
              const Parameters& parameters, const Tensor& grad_x, const Tensor& grad_weight,
              const Tensor& grad_bias, const Tensor& grad_slopes, bool channels_last) {
  const Grid grid(x, parameters.mean.size[1], channels_last);
  dispatch(x.dtype, channels_last, [&]<class T, bool ChannelsLast>() {
    Backward<T, ChannelsLast> pass(grid, x, grad, parameters);
    const Volume<T> target(grad_x);
    Steps steps;
    steps.prepare = [&](const Part& part) { pass.prepare(part); };
    steps.sum = [&](const Block& block) { pass.sum(block); };
    steps.finish = [&](const Part& part) { pass.finish(part); };
    if (grad_x) steps.map = [&](const Block& block) { pass.write_grad_x(block, target); };
    run(launch, grid, steps);
    pass.write_parameter_grad(kWeight, grad_weight);
    pass.write_parameter_grad(kBias, grad_bias);
    pass.write_parameter_grad(kSlopes, grad_slopes);
  });
}

}  // namespace hpkern::norm
