// Local NCC, in the bands of cpu_bands.h.
//
// A window's moments are pooled one axis at a time, by the law of total variance: the variance of a
// group is the mean of its parts' variances, plus the variance of their means. Only differences
// from the middle part are squared. So a flat window has a variance of exactly 0 however bright it
// is, and float32 is enough.
#include "spatial/cpu_bands.h"

namespace hpkern::spatial {
namespace {

enum Moment { kMean1, kMean2, kVariance1, kVariance2, kCovariance, kMoments };

// Pools the parts that lie around `middle`. read(k, moment) loads a moment of part k, and single
// voxels have only means.
template <class V, bool AreVoxels, class Read>
HPKERN_INLINE void pool(int parts, Read read, V (&pooled)[kMoments]) {
  const V middle1 = read(parts / 2, kMean1), middle2 = read(parts / 2, kMean2);
  V sums[kMoments] = {}, inner[kMoments] = {};
  for (int k = 0; k < parts; ++k) {
    const V a = read(k, kMean1) - middle1, b = read(k, kMean2) - middle2;
    sums[kMean1] += a;
    sums[kMean2] += b;
    sums[kVariance1] += a * a;
    sums[kVariance2] += b * b;
    sums[kCovariance] += a * b;
    if constexpr (!AreVoxels) {
      for (int moment = kVariance1; moment < kMoments; ++moment) inner[moment] += read(k, moment);
    }
  }
  const simd::Lane<V> share = simd::Lane<V>(1) / parts;
  const V a = sums[kMean1] * share, b = sums[kMean2] * share;
  pooled[kMean1] = middle1 + a;
  pooled[kMean2] = middle2 + b;
  pooled[kVariance1] = (sums[kVariance1] + inner[kVariance1]) * share - a * a;
  pooled[kVariance2] = (sums[kVariance2] + inner[kVariance2]) * share - b * b;
  pooled[kCovariance] = (sums[kCovariance] + inner[kCovariance]) * share - a * b;
}

struct NccArguments {
  const Tensor &first, &second, &weight, &row_sums, &coefficients;
  double eps;
};

// Window is the side of a cubic window, for which the loops unroll, or 0 for any window.
template <class R, int Window>
class Correlator {
 public:
  Correlator(const Bands& bands, const NccArguments& arguments)
      : bands_(bands),
        arguments_(arguments),
        pitch_(bands.width + 2 * bands.radius[2]),
        ring_(side(1) * kMoments * pitch_),
        across_rows_(kMoments * pitch_),
        zeros_(kMoments * pitch_),
        scores_(bands.width),
        sources_(2 * side(0) + side(1)) {}

  void operator()(const Band& band) {
    const int radius = bands_.radius[1];
    for (int64_t h = band.first_row - radius; h < band.first_row + band.rows + radius; ++h) {
      if (h >= 0 && h < bands_.height) pool_planes(band, h);
      if (h < band.first_row + radius) continue;
      pool_rows(h - radius);
      finish_row(bands_.start(band.channel, band.d, h - radius));
    }
  }

 private:
  int side(int axis) const { return Window ? Window : 2 * bands_.radius[axis] + 1; }

  // The ring holds the last rows that were pooled across the planes.
  R* in_ring(int64_t h) { return ring_.data() + h % side(1) * kMoments * pitch_; }

  template <bool AreVoxels, class Address>
  HPKERN_INLINE void pool_into(R* out, int parts, Address address) {
    const int64_t pitch = pitch_;
    for_each_overlapping<R>(bands_.width, [&]<int N>(int64_t w) HPKERN_INLINE_LAMBDA {
      Vec<R, N> pooled[kMoments];
      const auto read = [&](int k, int moment) { return simd::load<N>(address(k, moment) + w); };
      pool<Vec<R, N>, AreVoxels>(parts, read, pooled);
      for (int moment = 0; moment < kMoments; ++moment) {
        simd::store(out + moment * pitch + w, pooled[moment]);
      }
    });
  }

  void pool_planes(const Band& band, int64_t h) {
    const R** rows = sources_.data();
    for (int k = 0; k < side(0); ++k) {
      const int64_t d = band.d + k - bands_.radius[0], start = bands_.start(band.channel, d, h);
      const bool is_inside = d >= 0 && d < bands_.depth;
      rows[2 * k] = is_inside ? arguments_.first.as<R>() + start : zeros_.data();
      rows[2 * k + 1] = is_inside ? arguments_.second.as<R>() + start : zeros_.data();
    }
    pool_into<true>(in_ring(h), side(0), [=](int k, int mean) { return rows[2 * k + mean]; });
  }

  void pool_rows(int64_t centre) {
    const R** rows = sources_.data() + 2 * side(0);
    for (int k = 0; k < side(1); ++k) {
      const int64_t h = centre + k - bands_.radius[1];
      rows[k] = h >= 0 && h < bands_.height ? in_ring(h) : zeros_.data();
    }
    pool_into<false>(across_rows_.data() + bands_.radius[2], side(1),
                     [=, pitch = pitch_](int k, int moment) { return rows[k] + moment * pitch; });
  }

  void finish_row(int64_t start) {
    const Tensor &weight = arguments_.weight, &coefficients = arguments_.coefficients;
    const int64_t width = bands_.width, pitch = pitch_,
                  stride = bands_.start(bands_.channels, 0, 0);
    const R eps = arguments_.eps, *moments = across_rows_.data();
    for_each_overlapping<R>(width, [&]<int N>(int64_t w) HPKERN_INLINE_LAMBDA {
      using V = Vec<R, N>;
      V pooled[kMoments];
      const auto read = [&](int k, int moment) {
        return simd::load<N>(moments + moment * pitch + w + k);
      };
      pool<V, false>(side(2), read, pooled);
      const V mean1 = pooled[kMean1], mean2 = pooled[kMean2], covariance = pooled[kCovariance];
      const V variance1 = simd::max(V{}, pooled[kVariance1]);
      const V variance2 = simd::max(V{}, pooled[kVariance2]);
      const V shrink = 1 / (1 + variance1);  // or the product of the variances could overflow
      const V r = covariance * shrink / (variance1 * shrink * variance2 + eps * shrink);
      const V share = weight ? simd::load<N>(weight.as<R>() + start + w) : V{} + 1;
      simd::store(scores_.data() + w, share * simd::min(V{} + 1, r * covariance));
      if (!coefficients) return;
      R* out = coefficients.as<R>() + start + w;
      const V cross = share * r, own1 = -cross * (r * variance2), own2 = -cross * (r * variance1);
      simd::store(out, cross);
      simd::store(out + stride, own1);
      simd::store(out + 2 * stride, cross * mean2 + own1 * mean1);
      if (coefficients.size[0] == 3) return;
      simd::store(out + 3 * stride, own2);
      simd::store(out + 4 * stride, cross * mean1 + own2 * mean2);
    });
    Vec<R> sums = {};
    int64_t w = 0;
    for (constexpr int N = simd::kLanes<R>; w + N <= width; w += N) {
      sums += simd::load<N>(scores_.data() + w);
    }
    R total = simd::sum(sums);
    for (; w < width; ++w) total += scores_[w];
    arguments_.row_sums.as<R>()[start / width] = total;
  }

  const Bands& bands_;
  const NccArguments& arguments_;
  const int64_t pitch_;  // from one moment's row to the next, with zeros on both sides
  std::vector<R> ring_, across_rows_, zeros_, scores_;
  std::vector<const R*> sources_;
};

struct GradientArguments {
  const Tensor &own, &other, &r, &s, &offset, &scale, &out;
};

template <class R>
struct Differentiator {
  const Bands& bands;
  const GradientArguments& arguments;
  Filter<R> filters[3];
  std::vector<R> sums;

  Differentiator(const Bands& bands, const GradientArguments& arguments,
                 const typename Filter<R>::Weights& ones)
      : bands(bands),
        arguments(arguments),
        filters{{bands, ones, false}, {bands, ones, false}, {bands, ones, false}},
        sums(3 * bands.width) {}

  void operator()(const Band& band) {
    filters[0].begin(arguments.r.as<R>(), band);
    filters[1].begin(arguments.s.as<R>(), band);
    filters[2].begin(arguments.offset.as<R>(), band);
    const int64_t width = bands.width;
    const R scale = arguments.scale.as<R>()[band.channel];
    for (int64_t h = band.first_row; h < band.first_row + band.rows; ++h) {
      for (int k = 0; k < 3; ++k) filters[k].row(h, sums.data() + k * width);
      const int64_t start = bands.start(band.channel, band.d, h);
      for_each_overlapping<R>(width, [&]<int N>(int64_t w) HPKERN_INLINE_LAMBDA {
        const auto sum = [&](int k) { return simd::load<N>(sums.data() + k * width + w); };
        const auto own = simd::load<N>(arguments.own.as<R>() + start + w);
        const auto other = simd::load<N>(arguments.other.as<R>() + start + w);
        simd::store(arguments.out.as<R>() + start + w,
                    scale * (other * sum(0) + own * sum(1) - sum(2)));
      });
    }
  }
};

}  // namespace

void ncc(const Launch& launch, const Tensor& first, const Tensor& second, const Tensor& weight,
         const Tensor& row_sums, const Tensor& coefficients, Triple radius, double eps) {
  const NccArguments arguments{first, second, weight, row_sums, coefficients, eps};
  const Bands bands(first, radius, 2);
  if (first.dtype == DType::kFloat64) return bands.run<Correlator<double, 0>>(launch, arguments);
  if (radius == Triple{1, 1, 1}) return bands.run<Correlator<float, 3>>(launch, arguments);
  if (radius == Triple{2, 2, 2}) return bands.run<Correlator<float, 5>>(launch, arguments);
  bands.run<Correlator<float, 0>>(launch, arguments);
}

void ncc_gradient(const Launch& launch, const Tensor& own, const Tensor& other, const Tensor& r,
                  const Tensor& s, const Tensor& offset, const Tensor& scale, const Tensor& out,
                  Triple radius) {
  const GradientArguments arguments{own, other, r, s, offset, scale, out};
  dispatch_real(own.dtype, [&]<class R>() {
    typename Filter<R>::Weights ones;
    for (int axis = 0; axis < 3; ++axis) ones[axis].assign(2 * radius[axis] + 1, 1);
    Bands(own, radius, 3).run<Differentiator<R>>(launch, arguments, ones);
  });
}

}  // namespace hpkern::spatial
