// Winograd's minimal filtering along one axis (Lavin and Gray, 2016). A tile of outputs is
//
//     y = Aᵀ [(G w) ⊙ (Bᵀ x)]
//
// which takes one multiplication for each element of G w, called a point. That is fewer than the
// outputs times the taps. Each filter here has the same members:
//
//   kInputs, kStep   the inputs that a tile reads, and how far the next tile's are from them
//   kTaps, kPoints, kOutputs
//   input, weights, output           Bᵀ x, G w and Aᵀ m
//   weights_adjoint, output_adjoint  Gᵀ u and A y, for the weights' gradient
#pragma once

#include <array>

#include "common/simd.h"

namespace hpkern::conv {

// F(Outputs, Taps), at stride 1. A and G evaluate a polynomial at the points, and B interpolates.
// The points are 0, some pairs ±a, and infinity, in that order. A pair shares most of its work, as
// an even part plus or minus an odd part.
template <int Outputs, int Taps>
struct Winograd {
  static constexpr int kOutputs = Outputs, kTaps = Taps, kStep = Outputs;
  static constexpr int kPoints = Outputs + Taps - 1, kInputs = kPoints;

  template <class V>
  static HPKERN_INLINE void input(const V (&x)[kInputs], V (&points)[kPoints]) {
    points[0] = interpolate<kPairs, kNone>(x);
    points[kPoints - 1] = interpolate<kPairs, kNone>(x + 1);
    simd::unrolled<kPairs>([&]<int I>() HPKERN_INLINE_LAMBDA {
      constexpr float a = node(I);
      const V odd = interpolate<kPairs - 1, I>(x + 1), even = interpolate<kPairs - 1, I>(x + 2);
      points[1 + 2 * I] = even + a * odd, points[2 + 2 * I] = even - a * odd;
    });
  }

  template <class V>
  static HPKERN_INLINE void weights(const V (&w)[kTaps], V (&points)[kPoints]) {
    evaluate(w, points);
    divide(points, points);
  }

  template <class V>
  static HPKERN_INLINE void weights_adjoint(const V (&points)[kPoints], V (&w)[kTaps]) {
    V divided[kPoints];
    divide(points, divided);
    evaluate_adjoint(divided, w);
  }

  template <class V>
  static HPKERN_INLINE void output(const V (&points)[kPoints], V (&y)[kOutputs]) {
    evaluate_adjoint(points, y);
  }

  template <class V>
  static HPKERN_INLINE void output_adjoint(const V (&y)[kOutputs], V (&points)[kPoints]) {
    evaluate(y, points);
  }

 private:
  static constexpr int kPairs = kPoints / 2 - 1, kNone = -1;

  // In 3D, 0.75 and 1.5 give a third of the rounding error of the usual 1 and 2.
  static constexpr float node(int pair) {
    constexpr float kTwo[] = {0.75f, 1.5f}, kThree[] = {0.5f, 1, 2};
    return kPairs == 2 ? kTwo[pair] : kThree[pair];
  }

  static constexpr float power(float base, int exponent) {
    return exponent == 0 ? 1 : base * power(base, exponent - 1);
  }

  // A coefficient of the product of (t - a²) over the pairs from `pair` on, but for `skipped`.
  static constexpr float product(int degree, int skipped, int pair = 0) {
    if (degree < 0) return 0;
    if (pair == kPairs) return degree == 0 ? 1 : 0;
    if (pair == skipped) return product(degree, skipped, pair + 1);
    return product(degree - 1, skipped, pair + 1) -
           power(node(pair), 2) * product(degree, skipped, pair + 1);
  }

  // The product of a finite point's distances to the others.
  static constexpr float denominator(int point) {
    if (point == 0) return product(0, kNone);
    const int own = (point - 1) / 2;
    float result = 2 * power(node(own), 2);
    for (int other = 0; other < kPairs; ++other) {
      if (other != own) result *= power(node(own), 2) - power(node(other), 2);
    }
    return result;
  }

  // The sum of product(k, Skipped) x[2k], whose last coefficient is 1.
  template <int Degree, int Skipped, class V>
  static HPKERN_INLINE V interpolate(const V* x) {
    V total = x[2 * Degree];
    simd::unrolled<Degree>([&]<int K>() HPKERN_INLINE_LAMBDA {
      constexpr float coefficient = product(K, Skipped);
      total += coefficient * x[2 * K];
    });
    return total;
  }

  // The interpolation's denominators go with the weights, which leaves Bᵀ's coefficients exact.
  template <class V>
  static HPKERN_INLINE void divide(const V (&points)[kPoints], V (&divided)[kPoints]) {
    simd::unrolled<kPoints - 1>([&]<int I>() HPKERN_INLINE_LAMBDA {
      constexpr float reciprocal = 1 / denominator(I);
      divided[I] = reciprocal * points[I];
    });
    divided[kPoints - 1] = points[kPoints - 1];
  }

  template <class V, int Count>
  static HPKERN_INLINE void evaluate(const V (&terms)[Count], V (&points)[kPoints]) {
    points[0] = terms[0], points[kPoints - 1] = terms[Count - 1];
    simd::unrolled<kPairs>([&]<int I>() HPKERN_INLINE_LAMBDA {
      constexpr float a = node(I);
      V parts[2] = {terms[0], terms[1]};  // the even one, and the odd one divided by a
      simd::unrolled<Count - 2>([&]<int K>() HPKERN_INLINE_LAMBDA {
        constexpr float factor = power(a, 2 + K / 2 * 2);
        parts[K % 2] += factor * terms[2 + K];
      });
      points[1 + 2 * I] = parts[0] + a * parts[1], points[2 + 2 * I] = parts[0] - a * parts[1];
    });
  }

  template <class V, int Count>
  static HPKERN_INLINE void evaluate_adjoint(const V (&points)[kPoints], V (&terms)[Count]) {
    simd::unrolled<Count>([&]<int K>() HPKERN_INLINE_LAMBDA {
      // The compiler may drop an addition of -0, but not of 0.
      V total = K == 0 ? points[0] : K == Count - 1 ? points[kPoints - 1] : -V{};
      simd::unrolled<kPairs>([&]<int I>() HPKERN_INLINE_LAMBDA {
        constexpr float factor = power(node(I), K);
        const V plus = points[1 + 2 * I], minus = points[2 + 2 * I];
        total += factor * (K % 2 == 0 ? plus + minus : plus - minus);
      });
      terms[K] = total;
    });
  }
};

// A filter whose matrices are written out, each with a row for every point.
template <class Table>
struct Tabulated {
  static constexpr int kStep = Table::kStep, kPoints = std::size(Table::kG);
  static constexpr int kInputs = std::size(Table::kB[0]), kTaps = std::size(Table::kG[0]);
  static constexpr int kOutputs = std::size(Table::kA[0]);

  template <class V>
  static HPKERN_INLINE void input(const V (&x)[kInputs], V (&points)[kPoints]) {
    multiply<Table::kB, false>(x, points);
  }
  template <class V>
  static HPKERN_INLINE void weights(const V (&w)[kTaps], V (&points)[kPoints]) {
    multiply<Table::kG, false>(w, points);
  }
  template <class V>
  static HPKERN_INLINE void weights_adjoint(const V (&points)[kPoints], V (&w)[kTaps]) {
    multiply<Table::kG, true>(points, w);
  }
  template <class V>
  static HPKERN_INLINE void output(const V (&points)[kPoints], V (&y)[kOutputs]) {
    multiply<Table::kA, true>(points, y);
  }
  template <class V>
  static HPKERN_INLINE void output_adjoint(const V (&y)[kOutputs], V (&points)[kPoints]) {
    multiply<Table::kA, false>(y, points);
  }

 private:
  template <const auto& Matrix, bool Transposed, class V, int From, int To>
  static HPKERN_INLINE void multiply(const V (&from)[From], V (&to)[To]) {
    simd::unrolled<To>([&]<int Row>() HPKERN_INLINE_LAMBDA {
      to[Row] = -V{};
      simd::unrolled<From>([&]<int Column>() HPKERN_INLINE_LAMBDA {
        constexpr int entry = Matrix[Transposed ? Column : Row][Transposed ? Row : Column];
        if constexpr (entry == 1) to[Row] += from[Column];
        if constexpr (entry == -1) to[Row] -= from[Column];
      });
    });
  }
};

// One tap, as along the depth of a 2D convolution.
struct OneTap {
  static constexpr int kStep = 1, kB[1][1] = {{1}}, kG[1][1] = {{1}}, kA[1][1] = {{1}};
};

// Two taps at stride 2, and their transpose. No product can be shared.
struct TwoTapsDown {
  static constexpr int kStep = 2;
  static constexpr int kB[2][2] = {{1, 0}, {0, 1}}, kG[2][2] = {{1, 0}, {0, 1}};
  static constexpr int kA[2][1] = {{1}, {1}};
};
struct TwoTapsUp {
  static constexpr int kStep = 1;
  static constexpr int kB[2][1] = {{1}, {1}}, kG[2][2] = {{1, 0}, {0, 1}};
  static constexpr int kA[2][2] = {{0, 1}, {1, 0}};
};

// Three taps at stride 2. The outer taps are F(2, 2) on the even inputs, which saves one product of
// six, and the middle tap takes the odd inputs.
struct ThreeTapsDown {
  static constexpr int kStep = 4;
  static constexpr int kB[5][5] = {
      {1, 0, -1, 0, 0}, {0, 0, 1, 0, 0}, {0, 0, -1, 0, 1}, {0, 1, 0, 0, 0}, {0, 0, 0, 1, 0}};
  static constexpr int kG[5][3] = {{1, 0, 0}, {1, 0, 1}, {0, 0, 1}, {0, 1, 0}, {0, 1, 0}};
  static constexpr int kA[5][2] = {{1, 0}, {1, 1}, {0, 1}, {1, 0}, {0, 1}};
};
// Its transpose, with a padding of 1: the outer taps give the odd outputs.
struct ThreeTapsUp {
  static constexpr int kStep = 2;
  static constexpr int kB[5][3] = {{1, -1, 0}, {0, 1, 0}, {0, -1, 1}, {1, 0, 0}, {0, 1, 0}};
  static constexpr int kG[5][3] = {{1, 0, 0}, {1, 0, 1}, {0, 0, 1}, {0, 1, 0}, {0, 1, 0}};
  static constexpr int kA[5][4] = {
      {0, 1, 0, 0}, {0, 1, 0, 1}, {0, 0, 0, 1}, {1, 0, 0, 0}, {0, 0, 1, 0}};
};

// Calls body.operator()<Filter>() for one axis of a convolution. A transposed one takes the taps
// in reverse order.
template <class Body>
auto dispatch_filter(int taps, int stride, bool transposed, Body body) {
  if (stride == 1 && taps == 1) return body.template operator()<Tabulated<OneTap>>();
  if (stride == 1 && taps == 3) return body.template operator()<Winograd<4, 3>>();
  if (stride == 1 && taps == 5) return body.template operator()<Winograd<2, 5>>();
  if (stride == 2 && taps == 2) {
    if (transposed) return body.template operator()<Tabulated<TwoTapsUp>>();
    return body.template operator()<Tabulated<TwoTapsDown>>();
  }
  if (stride == 2 && taps == 3) {
    if (transposed) return body.template operator()<Tabulated<ThreeTapsUp>>();
    return body.template operator()<Tabulated<ThreeTapsDown>>();
  }
  throw std::invalid_argument("no filter has this kernel size and stride");
}

// A filter's transforms as types, so that they can be template arguments.
#define HPKERN_DEFINE_TRANSFORM(Name, function)                       \
  template <class Filter>                                             \
  struct Name {                                                       \
    HPKERN_INLINE void operator()(const auto& from, auto& to) const { \
      Filter::function(from, to);                                     \
    }                                                                 \
  }
HPKERN_DEFINE_TRANSFORM(Input, input);
HPKERN_DEFINE_TRANSFORM(Weights, weights);
HPKERN_DEFINE_TRANSFORM(WeightsAdjoint, weights_adjoint);
HPKERN_DEFINE_TRANSFORM(Output, output);
HPKERN_DEFINE_TRANSFORM(OutputAdjoint, output_adjoint);
#undef HPKERN_DEFINE_TRANSFORM

}  // namespace hpkern::conv
