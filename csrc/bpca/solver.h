// The small-matrix steps for one group, in float64. A Team is one CPU thread or one CUDA block:
// `team.each(n, body)` shares out body(0) ... body(n - 1) and waits for all of them.
#pragma once

#include <float.h>
#include <math.h>

#include "bpca/kernels.h"
#include "bpca/math.h"

namespace hpkern::bpca {

#ifdef __CUDACC__
inline constexpr int kSolverTaps = 32;  // the workspace must fit in shared memory
#else
inline constexpr int kSolverTaps = 64;
#endif
inline constexpr int kLargestTeam = 1024;
inline constexpr int kMaxSweeps = 30;
inline constexpr double kSettled =
    1e-10;  // convergence is quadratic: one sweep takes this to rounding

struct Workspace {
  double slices[kLargestTeam];
  double total[MomentRow{kSolverTaps}.entries()];
  double matrix[kSolverTaps * kSolverTaps], vectors[kSolverTaps * kSolverTaps];
  double cosine[kSolverTaps / 2], sine[kSolverTaps / 2], weight[kSolverTaps];
  int unsettled_sweep[kSolverTaps / 2], place[kSolverTaps];
};

inline void check_solver_taps(int64_t taps) {
  if (taps > kSolverTaps) throw std::invalid_argument("the window is too wide for the solver");
}

// Adds the rows of sums[group] into work.total.
template <class Team>
HPKERN_INLINE void merge(Team team, Workspace& work, const Tensor& sums, int64_t group) {
  const int entries = static_cast<int>(sums.size[2]);
  const int slices = team.size() > entries ? team.size() / entries : 1;
  const double* rows = sums.as<double>() + group * sums.stride[0];
  const int64_t end = sums.size[1] * entries, step = slices * entries;
  team.each(slices * entries, [&](int first) {
    constexpr int kInFlight = 8;
    double total = 0;
    for (int64_t at = first; at < end; at += kInFlight * step) {
      double terms[kInFlight];
      for (int i = 0; i < kInFlight; ++i) terms[i] = at + i * step < end ? rows[at + i * step] : 0;
      for (int i = 0; i < kInFlight; ++i) total += terms[i];
    }
    work.slices[first] = total;
  });
  team.each(entries, [&](int entry) {
    double total = 0;
    for (int slice = 0; slice < slices; ++slice) total += work.slices[slice * entries + entry];
    work.total[entry] = total;
  });
}

// The mean and covariance that a row of moments stands for.
struct Moments {
  const double* row;
  MomentRow at;

  HPKERN_INLINE double mean(int i) const { return row[at.anchor(i)] + row[at.sum(i)] / row[0]; }
  HPKERN_INLINE double covariance(int i, int j) const {
    const double product = row[i < j ? at.product(j, i) : at.product(i, j)];
    return (product - row[at.sum(i)] * row[at.sum(j)] / row[0]) / row[0];
  }
};

// Cyclic Jacobi on work.matrix, of trace 1 and order 2^bits. Round m rotates every pair (p, p ^ m)
// at once. The eigenvalues end on the diagonal and their vectors in the rows of work.vectors.
template <class Team>
HPKERN_INLINE void diagonalise(Team team, Workspace& work, int /*taps*/, int bits) {
  const int order = 1 << bits, pairs = order / 2;
  double* const a = work.matrix;
  const auto rotate = [&](int pair, double& p, double& q) {
    const double c = work.cosine[pair], s = work.sine[pair], old = p;
    p = c * old - s * q;
    q = s * old + c * q;
  };

  team.each(pairs, [&](int pair) { work.unsettled_sweep[pair] = -1; });
  for (int sweep = 0; sweep < kMaxSweeps; ++sweep) {
    for (int mask = 1; mask < order; ++mask) {
      const int below = (mask & -mask) - 1;
      const auto first_of = [=](int pair) { return (pair & below) | (pair & ~below) << 1; };
      team.each(pairs, [&](int pair) {
        const int p = first_of(pair), q = p ^ mask;
        const double spread = a[q * order + q] - a[p * order + p], off = 2 * a[p * order + q];
        double cosine = 1, sine = 0;
        if (fabs(off) > 1e-30) {
          const double inverse = Team::rsqrt(spread * spread + off * off);
          const double squared = 0.5 + 0.5 * fabs(spread) * inverse, secant = Team::rsqrt(squared);
          cosine = squared * secant;
          sine = (spread < 0 ? -0.5 : 0.5) * off * inverse * secant;
        }
        work.cosine[pair] = cosine;
        work.sine[pair] = sine;
        if (fabs(off) > kSettled) work.unsettled_sweep[pair] = sweep;
      });
      team.each(pairs * pairs, [&](int item) {
        const int rows = item >> (bits - 1), columns = item & (pairs - 1);
        const int p = first_of(rows), r = first_of(columns);
        const int at[4] = {p * order + r, p * order + (r ^ mask), (p ^ mask) * order + r,
                           (p ^ mask) * order + (r ^ mask)};
        double m[4], v[4];
        for (int i = 0; i < 4; ++i) m[i] = a[at[i]], v[i] = work.vectors[at[i]];
        rotate(rows, m[0], m[2]), rotate(rows, m[1], m[3]);
        rotate(rows, v[0], v[2]), rotate(rows, v[1], v[3]);
        rotate(columns, m[0], m[1]), rotate(columns, m[2], m[3]);
        for (int i = 0; i < 4; ++i) a[at[i]] = m[i], work.vectors[at[i]] = v[i];
      });
    }
    bool settled = true;
    for (int pair = 0; pair < pairs; ++pair) settled &= work.unsettled_sweep[pair] < sweep;
    if (settled) return;
    team.wait();  // all have read the flags before the next sweep raises them
  }
}

HPKERN_INLINE double sign_of(const double* vector, int taps) {
  double weighted_sum = 0, first_large = 0;
  for (int i = taps - 1; i >= 0; --i) {
    weighted_sum += vector[i] / (i + 1);
    if (fabs(vector[i]) > 1e-3) first_large = vector[i];
  }
  return (fabs(weighted_sum) > 1e-6 ? weighted_sum : first_large) < 0 ? -1 : 1;
}

// Writes the first `rank` components and, unless it is null, the whole spectrum.
template <class Team, class Covariance, class R>
HPKERN_INLINE void decompose(Team team, Workspace& work, int taps, Covariance covariance,
                             R* components, int rank, double* spectrum) {
  int bits = 0;
  while (1 << bits < taps) ++bits;
  const int order = 1 << bits;
  team.each(taps, [&](int i) { work.weight[i] = covariance(i, i); });
  double trace = 0;
  for (int i = 0; i < taps; ++i) trace += work.weight[i];
  const bool finite = isfinite(trace), varies = finite && trace > 0;
  team.each(order * order, [&](int item) {
    const int i = item >> bits, j = item & (order - 1);
    work.matrix[item] = varies && i < taps && j < taps ? covariance(i, j) / trace : 0;
    work.vectors[item] = i == j;
  });
  if (varies) diagonalise(team, work, taps, bits);

  team.each(taps, [&](int i) {
    const double value = work.matrix[i * (order + 1)];
    int place = 0;
    for (int j = 0; j < taps; ++j) {
      const double other = work.matrix[j * (order + 1)];
      place += other > value || (other == value && j < i);
    }
    work.place[i] = place;
    work.weight[i] = sign_of(work.vectors + i * order, taps);
    if (spectrum) spectrum[place] = value * trace;
  });
  team.each(taps * order, [&](int item) {
    const int i = item >> bits, tap = item & (order - 1), place = work.place[i];
    if (tap >= taps) return;
    double entry = work.weight[i] * work.vectors[item];
    if (!varies) entry = finite ? 1 / sqrt(static_cast<double>(taps)) : NAN;
    if (place < rank) components[place * taps + tap] = static_cast<R>(entry);
    if (spectrum) spectrum[(1 + place) * taps + tap] = entry;
  });
}

// The steps below are the bodies of the primitives of the same names.

struct Solve {
  Tensor sums, mean, components, spectrum;

  template <class R, class Team>
  HPKERN_INLINE void run(Team team, Workspace& work, int64_t group) const {
    const int taps = static_cast<int>(mean.size[1]), rank = static_cast<int>(components.size[1]);
    merge(team, work, sums, group);
    const Moments moments{work.total, {taps}};
    team.each(taps,
              [&](int i) { mean.as<R>()[group * taps + i] = static_cast<R>(moments.mean(i)); });
    decompose(
        team, work, taps, [&](int i, int j) { return moments.covariance(i, j); },
        components.as<R>() + group * rank * taps, rank,
        spectrum.as<double>() + group * (1 + taps) * taps);
  }
};

struct Update {
  Tensor row, mean, components, covariance, steps;
  double momentum;

  template <class R, class Team>
  HPKERN_INLINE void run(Team team, Workspace& work, int64_t) const {
    const int taps = static_cast<int>(components.size[1]);
    const Moments moments{row.as<double>(), {taps}};
    bool usable = moments.row[0] > 0;
    for (int i = 0; i < taps; ++i) usable &= isfinite(moments.row[moments.at.product(i, i)]);
    if (!usable) return;

    const bool first = *steps.as<int64_t>() == 0;
    const auto move = [&](double& running, double step) {
      running = first ? step : running + momentum * (step - running);
    };
    double* const running = covariance.as<double>();
    team.each(taps * taps, [&](int item) {
      const int i = item / taps, j = item % taps;
      move(running[item], moments.covariance(i, j));
      if (j == 0) move(mean.as<double>()[i], moments.mean(i));
    });
    team.each(1, [&](int) { ++*steps.as<int64_t>(); });
    decompose(
        team, work, taps, [&](int i, int j) { return running[i * taps + j]; },
        components.as<double>(), static_cast<int>(components.size[0]), nullptr);
  }
};

struct Adjoint {
  Tensor sums, spectrum;
  int component;
  int64_t count;
  Coefficients grad_mean, grad_vector;
  Tensor eigvec_grad, offset;

  template <class R, class Team>
  HPKERN_INLINE void run(Team team, Workspace& work, int64_t group) const {
    constexpr double kNoise = sizeof(R) == 8 ? 1e-6 : 1e-4;  // gaps below this are damped
    constexpr double kLargest = sizeof(R) == 8 ? DBL_MAX : FLT_MAX;
    const int taps = static_cast<int>(eigvec_grad.size[1]);
    const double* const values = work.matrix;
    const double* const vectors = work.vectors;
    team.each((1 + taps) * taps, [&](int item) {
      (item < taps ? work.matrix[item] : work.vectors[item - taps]) =
          spectrum.as<double>()[group * (1 + taps) * taps + item];
    });
    merge(team, work, sums, group);
    team.each(taps, [&](int i) {
      double grad = 0;
      for (int tap = 0; tap < taps; ++tap) {
        grad += vectors[i * taps + tap] * (work.total[tap] + grad_vector.at<R>(group, tap));
      }
      const double top = values[0] != 0 ? values[0] : 1,
                   gap = (values[component] - values[i]) / top;
      work.weight[i] = grad * gap / (gap * gap + kNoise * kNoise) / top;
    });
    team.each(taps, [&](int tap) {
      double turn = 0;
      for (int i = 0; i < taps; ++i) turn += work.weight[i] * vectors[i * taps + tap];
      const double shift =
          grad_mean.at<R>(group, tap) - work.total[2 * taps] * vectors[component * taps + tap];
      turn /= count;  // it goes as 1 / x, so it can overflow where the gradient does not
      eigvec_grad.as<R>()[group * taps + tap] =
          static_cast<R>(fabs(turn) > kLargest ? copysign(kLargest, turn) : turn);
      offset.as<R>()[group * taps + tap] = static_cast<R>(shift / count);
    });
  }
};

// Defined by each back end: calls step.run<R> once for each group.
template <class R, class Step>
void for_each_group(const Launch& launch, const Step& step, int64_t groups, int64_t rows);

template <class Step>
void run_step(const Launch& launch, const Step& step, const Tensor& result, int64_t rows) {
  check_solver_taps(result.size[1]);
  dispatch_real(result.dtype,
                [&]<class R>() { for_each_group<R>(launch, step, result.size[0], rows); });
}

// Each extension includes this header in one file.

void solve(Launch launch, Tensor sums, Tensor mean, Tensor components, Tensor spectrum) {
  run_step(launch, Solve{sums, mean, components, spectrum}, mean, sums.size[1]);
}

void update(Launch launch, Tensor moments, Tensor mean, Tensor components, Tensor covariance,
            Tensor steps, double momentum) {
  check_solver_taps(components.size[1]);
  for_each_group<double>(launch, Update{moments, mean, components, covariance, steps, momentum}, 1,
                         1);
}

void solve_backward(Launch launch, Tensor sums, Tensor spectrum, int j, int64_t count,
                    Tensor grad_mean, Tensor grad_vector, Tensor eigvec_grad, Tensor offset) {
  run_step(launch, Adjoint{sums, spectrum, j, count, grad_mean, grad_vector, eigvec_grad, offset},
           eigvec_grad, sums.size[1]);
}

}  // namespace hpkern::bpca
