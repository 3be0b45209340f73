// Runs the steps of solver.h with one thread for each group.
#include <bit>
#include <tuple>

#include "bpca/solver.h"
#include "common/parallel.h"
#include "common/simd.h"

namespace hpkern::bpca {
namespace {

struct OneThread {
  template <class Body>
  HPKERN_INLINE void each(int count, Body body) const {
    for (int item = 0; item < count; ++item) body(item);
  }
};

// These overloads take the place of solver.h's, which are laid out for a team.

void merge(OneThread, Workspace& work, const Tensor& sums, int64_t group) {
  const int64_t entries = sums.size[2];
  const double* row = sums.as<double>() + group * sums.stride[0];
  std::fill_n(work.total, entries, 0.0);
  for (int64_t index = 0; index < sums.size[1]; ++index, row += entries) {
    for (int64_t entry = 0; entry < entries; ++entry) work.total[entry] += row[entry];
  }
}

// The rounds of `diagonalise`, on whole rows: a pair's columns are exchanged by a permutation.
template <int Order>
void diagonalise_rows(Workspace& work) {
  constexpr int N = std::min(Order, simd::kLanes<double>);
  using Vector = simd::Vec<double, N>;
  const auto root = [](Vector values) HPKERN_INLINE_LAMBDA {
    for (int lane = 0; lane < N; ++lane) values[lane] = sqrt(values[lane]);
    return values;
  };
  simd::Vec<int64_t, N> lanes;
  for (int lane = 0; lane < N; ++lane) lanes[lane] = lane;
  double* const a = work.matrix;

  for (int sweep = 0; sweep < kMostSweeps; ++sweep) {
    Vector largest = {};
    for (int mask = 1; mask < Order; ++mask) {
      const int lowest = mask & -mask;
      // Index p becomes cosine[p] p + sine[p] (p ^ mask), so a pair's sines are opposite.
      double cosine[Order], sine[Order];
      for (int first = 0; first < Order; first += N) {
        Vector spread, off;
        simd::unrolled<N>([&]<int I>() HPKERN_INLINE_LAMBDA {
          const int p = (first + I) & lowest ? (first + I) ^ mask : first + I, q = p ^ mask;
          spread[I] = a[q * (Order + 1)] - a[p * (Order + 1)];
          off[I] = 2 * a[p * Order + q];
        });
        const Vector radius = root(spread * spread + off * off), sum = simd::abs(spread) + radius;
        const Vector inverse = 1 / root(2 * radius * sum);
        const auto turns = simd::abs(off) > 1e-30;
        const auto forwards = (spread < 0) == (((lanes + first) & lowest) == 0);
        simd::store(cosine + first, turns ? sum * inverse : 1.0);
        simd::store(sine + first, turns ? (forwards ? off : -off) * inverse : 0.0);
        largest = simd::max(simd::abs(off), largest);
      }

      const auto partners = lanes ^ (mask % N);
      for (int pair = 0; pair < Order / 2; ++pair) {
        const int p = pair + (pair & -lowest), q = p ^ mask;
        const double c = cosine[p], s = sine[p];
        Vector upper[Order / N], lower[Order / N];
        for (int i = 0; i < Order; i += N) {
          const auto rotate = [&](const double* rows) HPKERN_INLINE_LAMBDA {
            const Vector u = simd::load<N>(rows + p * Order + i),
                         v = simd::load<N>(rows + q * Order + i);
            return std::pair{c * u + s * v, c * v - s * u};
          };
          const auto [u, v] = rotate(work.vectors);
          simd::store(work.vectors + p * Order + i, u);
          simd::store(work.vectors + q * Order + i, v);
          std::tie(upper[i / N], lower[i / N]) = rotate(a);
        }
        for (int i = 0; i < Order; i += N) {
          const auto rotate = [&](const Vector* row) HPKERN_INLINE_LAMBDA {
            return simd::load<N>(cosine + i) * row[i / N] +
                   simd::load<N>(sine + i) * simd::permute(row[(i ^ mask) / N], partners);
          };
          simd::store(a + p * Order + i, rotate(upper));
          simd::store(a + q * Order + i, rotate(lower));
        }
      }
    }
    if (simd::largest(largest) <= kSettled) return;
  }
}

void diagonalise(OneThread, Workspace& work, int bits) {
  simd::unrolled<std::countr_zero(unsigned{kSolverTaps})>([&]<int I>() {
    if (bits == I + 1) diagonalise_rows<2 << I>(work);
  });
}

}  // namespace

template <class R, class Step>
void for_each_group(const Launch& launch, const Step& step, int64_t groups, int64_t) {
  constexpr int64_t kWorkPerGroup = 16384;  // a solve takes about as long as reading this many
  parallel_for(launch, groups, groups * kWorkPerGroup, [&](int64_t group) {
    Workspace work;
    step.template run<R>(OneThread{}, work, group);
  });
}

}  // namespace hpkern::bpca
