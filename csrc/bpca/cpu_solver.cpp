// Runs the steps of solver.h with one thread for each group.
#include <bit>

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

// On one thread, QR steps take a fraction of the time of Jacobi's rotations. Rows are worked on
// whole, with the zeros that pad them to `Order`.
template <int Order>
class QrSolver {
 public:
  QrSolver(Workspace& work, int size) : matrix_(work.matrix), vectors_(work.vectors), size_(size) {}

  [[gnu::noinline]] void solve() {
    for (int k = 0; k < size_; ++k) {
      reflect(k);
      diagonal_[k] = matrix_[k * (Order + 1)];
    }
    for (int last = size_ - 1, steps = 0; last > 0 && steps < kMaxSweeps * size_;) {
      int first = last;
      while (first > 0 && !(fabs(beside_[first - 1]) <= kNegligible)) --first;
      if (first == last) {
        --last;
      } else {
        chase(first, last), ++steps;
      }
    }
    for (int k = 0; k < size_; ++k) matrix_[k * (Order + 1)] = diagonal_[k];
  }

 private:
  // Beside a trace of 1. Anything less could round away in the shift, and a tie would never split.
  static constexpr double kNegligible = DBL_EPSILON;
  static constexpr int N = std::min(Order, simd::kLanes<double>);
  using Part = simd::Vec<double, N>;

  // Householder's reflection of the rows after k, which leaves row k one entry beside the diagonal.
  void reflect(int k) {
    if (k + 1 == size_) return;
    double u[Order] = {}, rest = 0;
    const double next = beside_[k] = matrix_[k * Order + k + 1];
    for (int j = k + 2; j < size_; ++j) u[j] = matrix_[k * Order + j], rest += u[j] * u[j];
    if (rest <= kNegligible * kNegligible) return;
    beside_[k] = -copysign(sqrt(next * next + rest), next);
    u[k + 1] = next - beside_[k];
    const double scale = -1 / (beside_[k] * u[k + 1]);  // 2 / |u|²

    const auto along_u = [&](const double* rows, int i) HPKERN_INLINE_LAMBDA {
      Part sum = {};
      for (int j = k + 1; j < size_; ++j) sum += u[j] * simd::load<N>(rows + j * Order + i);
      return sum * scale;
    };
    double w[Order];
    Part overlap = {};
    for (int i = 0; i < Order; i += N) {
      simd::store(w + i, along_u(matrix_, i));
      overlap += simd::load<N>(w + i) * simd::load<N>(u + i);
    }
    const double twice_counted = simd::sum(overlap) * scale / 2;
    for (int i = 0; i < Order; ++i) w[i] -= twice_counted * u[i];
    for (int i = 0; i < Order; i += N) {
      const Part us = simd::load<N>(u + i), ws = simd::load<N>(w + i), turn = along_u(vectors_, i);
      for (int j = k + 1, at = j * Order + i; j < size_; ++j, at += Order) {
        simd::store(matrix_ + at, simd::load<N>(matrix_ + at) - u[j] * ws - w[j] * us);
        simd::store(vectors_ + at, simd::load<N>(vectors_ + at) - u[j] * turn);
      }
    }
  }

  // An implicit QR step with Wilkinson's shift, on the rows from `first` to `last`.
  void chase(int first, int last) {
    const double half = (diagonal_[last - 1] - diagonal_[last]) / 2;
    const double square = beside_[last - 1] * beside_[last - 1];
    const double shift =
        diagonal_[last] - square / (half + copysign(sqrt(half * half + square), half));
    double x = diagonal_[first] - shift, bulge = beside_[first], off = bulge;
    for (int k = first; k < last; ++k) {
      if (fabs(x) + fabs(bulge) < 0x1p-500) x = 0x1p-500;  // their squares would vanish
      const double squares = x * x + bulge * bulge, length = sqrt(squares);
      const double c = x / squares * length, s = bulge / squares * length;
      if (k > first) beside_[k - 1] = length;
      const double t = s * (diagonal_[k + 1] - diagonal_[k]) + 2 * c * off;
      diagonal_[k] += s * t, diagonal_[k + 1] -= s * t;
      x = c * t - off;
      if (k + 1 < last) bulge = s * beside_[k + 1], off = c * beside_[k + 1];
      for (double *row = vectors_ + k * Order, *end = row + Order; row < end; row += N) {
        const Part upper = simd::load<N>(row), lower = simd::load<N>(row + Order);
        simd::store(row, c * upper + s * lower);
        simd::store(row + Order, c * lower - s * upper);
      }
    }
    beside_[last - 1] = x;
  }

  double *const matrix_, *const vectors_;
  const int size_;
  double diagonal_[Order] = {}, beside_[Order] = {};  // of the tridiagonal form
};

void diagonalise(OneThread, Workspace& work, int taps, int bits) {
  simd::unrolled<std::countr_zero(unsigned{kSolverTaps})>([&]<int I>() {
    if (bits == I + 1) QrSolver<2 << I>(work, taps).solve();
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
