#include <cmath>

#include "spatial/cpu_bands.h"

namespace hpkern::spatial {
namespace {

template <class R>
std::vector<R> gaussian(double sigma, int radius) {
  const auto height = [=](int k) { return k ? std::exp(-0.5 * k * k / (sigma * sigma)) : 1.0; };
  double total = 0;
  for (int k = -radius; k <= radius; ++k) total += height(k);
  std::vector<R> weights;
  for (int k = -radius; k <= radius; ++k) weights.push_back(height(k) / total);
  return weights;
}

template <class R>
struct Smoother {
  const Bands& bands;
  const Tensor &volume, &out;
  Filter<R> filter;

  Smoother(const Bands& bands, const Tensor& volume, const Tensor& out,
           const typename Filter<R>::Weights& weights)
      : bands(bands), volume(volume), out(out), filter(bands, weights, true) {}

  void operator()(const Band& band) {
    filter.begin(volume.as<R>(), band);
    for (int64_t h = band.first_row; h < band.first_row + band.rows; ++h) {
      filter.row(h, out.as<R>() + bands.start(band.channel, band.d, h));
    }
  }
};

}  // namespace

void smooth(const Launch& launch, const Tensor& volume, const Tensor& out,
            std::array<double, 3> sigma, Triple radius) {
  dispatch_real(volume.dtype, [&]<class R>() {
    typename Filter<R>::Weights weights;
    for (int axis = 0; axis < 3; ++axis) weights[axis] = gaussian<R>(sigma[axis], radius[axis]);
    Bands(volume, radius, 1).run<Smoother<R>>(launch, volume, out, weights);
  });
}

}  // namespace hpkern::spatial
