// Vectors of any power-of-two width over the GCC/Clang extensions. The build compiles each user
// once per instruction set.
#pragma once

#include <cstring>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "common/tensor.h"

#define HPKERN_INLINE_LAMBDA __attribute__((always_inline))

namespace hpkern::simd {

#if defined(__AVX512F__)
inline constexpr int kBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kBytes = 32;
#else
inline constexpr int kBytes = 16;
#endif

template <class T>
inline constexpr int kLanes = kBytes / sizeof(T);

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kLanes<T>>
using Vec = typename VectorOf<T, N>::type;

template <class V>
using Lane = std::remove_cvref_t<decltype(std::declval<V>()[0])>;
template <class V>
inline constexpr int kWidth = sizeof(V) / sizeof(Lane<V>);

// The first bytes of `source` as a To, padded with zeros.
template <class To, int Bytes = sizeof(To)>
HPKERN_INLINE To read(const void* source) {
  To value{};
  std::memcpy(&value, source, Bytes);
  return value;
}

template <class To, class V>
HPKERN_INLINE Vec<To, kWidth<V>> convert(V value) {
  return __builtin_convertvector(value, Vec<To, kWidth<V>>);
}

// convert<double>. GCC 12 does it in two halves unless it is given the instruction.
template <class V>
HPKERN_INLINE Vec<double, kWidth<V>> widen(V value) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float, 8>>) return _mm512_maskz_cvtps_pd(-1, value);
#endif
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, Vec<float, 4>>) return _mm256_cvtps_pd(value);
#endif
  return convert<double>(value);
}

template <int N, class T>
HPKERN_INLINE Vec<T, N> broadcast(T value) {
  return value - Vec<T, N>{};  // Adding zero would turn -0 into 0, and so cost an instruction.
}

template <class To, class V>
HPKERN_INLINE Vec<To, kWidth<V>> bit_cast(V value) {
  return reinterpret_cast<Vec<To, kWidth<V>>>(value);
}

// Lane i of the result is lane Index(i) of `a` followed by `b`.
template <int N, auto Index, class V>
HPKERN_INLINE Vec<Lane<V>, N> shuffle(V a, V b) {
  if constexpr (N == 1) {
    return Vec<Lane<V>, 1>{Index(0) < kWidth<V> ? a[Index(0) % kWidth<V>]
                                                : b[Index(0) % kWidth<V>]};
  } else {
    return [&]<int... I>(std::integer_sequence<int, I...>) HPKERN_INLINE_LAMBDA {
      return __builtin_shufflevector(a, b, Index(I)...);
    }(std::make_integer_sequence<int, N>{});
  }
}

template <int Start, int Step>
constexpr int progression(int lane) {
  return Start + Step * lane;
}

// Calls body.operator()<I>() for each I below Count.
template <int Count, class Body>
HPKERN_INLINE void unrolled(Body body) {
  [&]<int... I>(std::integer_sequence<int, I...>) HPKERN_INLINE_LAMBDA {
    (body.template operator()<I>(), ...);
  }(std::make_integer_sequence<int, Count>{});
}

template <int N, int Count, int Start>
constexpr int alternation(int lane) {
  return (Start + lane) / Count + (Start + lane) % Count * N;
}

template <int N, auto Index>
constexpr int within_pair(int lane) {
  return Index(lane) % (2 * N);
}

template <int N, auto Index, bool FromPair>
constexpr int between_pairs(int lane) {
  return Index(lane) < 2 * N ? lane : FromPair ? N + lane : Index(lane) - N;
}

// Lane i of the result is lane Index(i) of up to four vectors laid end to end.
template <auto Index, class V, int Count>
HPKERN_INLINE V pick(const V (&vectors)[Count]) {
  constexpr int N = kWidth<V>;
  V picked = shuffle<N, within_pair<N, Index>>(vectors[0], vectors[Count > 1]);
  if constexpr (Count > 2) {
    V rest = vectors[2];
    if constexpr (Count == 4) rest = shuffle<N, within_pair<N, Index>>(rest, vectors[3]);
    picked = shuffle<N, between_pairs<N, Index, Count == 4>>(picked, rest);
  }
  return picked;
}

// Vector number Part of a0 b0 ... a1 b1 ..., where a, b ... are the vectors.
template <int Part, class V, int Count>
HPKERN_INLINE V interleave(const V (&vectors)[Count]) {
  return pick<alternation<kWidth<V>, Count, Part * kWidth<V>>>(vectors);
}

// Lane i of the result is values[lanes[i]].
template <class V, class Indices>
HPKERN_INLINE V permute(V values, Indices lanes) {
#if (defined(__AVX2__) || defined(__aarch64__)) && !defined(__clang__)
  return __builtin_shuffle(values, lanes);
#else
  // Clang does not find these instructions in the loop below.
  [[maybe_unused]] constexpr int kSize = sizeof(V) == sizeof(Indices) ? sizeof(V) : 0,
                                 N = kWidth<V>;
#ifdef __AVX512F__
  if constexpr (kSize == 64 && N == 16)
    return (V)_mm512_permutexvar_ps((__m512i)lanes, (__m512)values);
  if constexpr (kSize == 64 && N == 8)
    return (V)_mm512_permutexvar_pd((__m512i)lanes, (__m512d)values);
#endif
#ifdef __AVX2__
  if constexpr (kSize == 32 && N == 8)
    return (V)_mm256_permutevar8x32_ps((__m256)values, (__m256i)lanes);
#endif
  V picked;
  for (int lane = 0; lane < kWidth<V>; ++lane) picked[lane] = values[lanes[lane]];
  return picked;
#endif
}

template <class V, class Combine>
HPKERN_INLINE Lane<V> reduce(V value, Combine combine) {
  if constexpr (constexpr int half = kWidth<V> / 2; half == 0) {
    return value[0];
  } else {
    return reduce(combine(shuffle<half, progression<0, 1>>(value, value),
                          shuffle<half, progression<half, 1>>(value, value)),
                  combine);
  }
}

// Where either argument is NaN these return `b`, as the x86 instructions do.
template <class V>
HPKERN_INLINE V max(V a, V b) {
  return a > b ? a : b;
}
template <class V>
HPKERN_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <class V>
HPKERN_INLINE V abs(V value) {
  using Bits = decltype(value < value);
  return reinterpret_cast<V>(reinterpret_cast<Bits>(value) & ~reinterpret_cast<Bits>(-V{}));
}

template <class V>
HPKERN_INLINE Lane<V> sum(V value) {
  return reduce(value, [](auto a, auto b) HPKERN_INLINE_LAMBDA { return a + b; });
}
template <class V>
HPKERN_INLINE Lane<V> largest(V value) {
  return reduce(value, [](auto a, auto b) HPKERN_INLINE_LAMBDA { return max(a, b); });
}

// load<N>(p) reads N unaligned values as Real<T>; store(p, v) rounds to nearest and writes them.
// The return type is deduced, since Clang 14 would form it before looking at the constraint.
template <int N, class T>
  requires std::is_floating_point_v<T>
HPKERN_INLINE auto load(const T* source) {
  return read<Vec<T, N>>(source);
}

template <class T, class V>
  requires std::is_same_v<T, Lane<V>>
HPKERN_INLINE void store(T* target, V value) {
  typedef V Unaligned __attribute__((aligned(sizeof(T))));  // unlike memcpy, aliases only T
  *reinterpret_cast<Unaligned*>(target) = value;
}

// GCC 12 widens and narrows in several steps unless it is given the instruction.
template <int N>
HPKERN_INLINE Vec<uint32_t, N> load_bits(const void* source) {
#ifdef __AVX512F__
  if constexpr (N == 16)
    return (Vec<uint32_t, N>)_mm512_maskz_cvtepu16_epi32(-1, read<__m256i>(source));
#endif
#ifdef __AVX2__
  if constexpr (N == 8) return (Vec<uint32_t, N>)_mm256_cvtepu16_epi32(read<__m128i>(source));
  if constexpr (N == 4)
    return (Vec<uint32_t, N>)_mm_cvtepu16_epi32(_mm_loadl_epi64((const __m128i*)source));
#endif
  return convert<uint32_t>(read<Vec<uint16_t, N>>(source));
}

template <class V>
HPKERN_INLINE void store_bits(void* target, V bits) {
#ifdef __AVX512F__
  if constexpr (kWidth<V> == 16) {
    return _mm256_storeu_si256((__m256i*)target, _mm512_maskz_cvtepi32_epi16(-1, (__m512i)bits));
  }
#endif
#ifdef __AVX2__
  if constexpr (kWidth<V> == 8) {
    const __m256i low = _mm256_shuffle_epi8((__m256i)bits, _mm256_set1_epi64x(0x0d0c090805040100));
    const __m256i both = _mm256_permute4x64_epi64(low, 0b1000);
    return _mm_storeu_si128((__m128i*)target, _mm256_castsi256_si128(both));
  }
#endif
  const auto narrow = convert<uint16_t>(bits);
  std::memcpy(target, &narrow, sizeof narrow);
}

template <int N>
HPKERN_INLINE Vec<uint32_t, N> load_bytes(const uint8_t* source) {
#ifdef __AVX512F__
  if constexpr (N == 16)
    return (Vec<uint32_t, N>)_mm512_maskz_cvtepu8_epi32(-1, read<__m128i>(source));
#endif
#ifdef __AVX2__
  if constexpr (N == 8)
    return (Vec<uint32_t, N>)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)source));
#endif
  return convert<uint32_t>(convert<uint16_t>(read<Vec<uint8_t, N>>(source)));
}

// Writes the low byte of each lane.
template <class V>
HPKERN_INLINE void store_bytes(uint8_t* target, V bits) {
#ifdef __AVX512F__
  if constexpr (kWidth<V> == 16) {
    return _mm_storeu_si128((__m128i*)target, _mm512_maskz_cvtepi32_epi8(-1, (__m512i)bits));
  }
#endif
#ifdef __AVX2__
  if constexpr (kWidth<V> == 8) {
    const __m256i low = _mm256_shuffle_epi8((__m256i)bits, _mm256_set1_epi32(0x0c080400));
    const __m128i both =
        _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    return _mm_storel_epi64((__m128i*)target, both);
  }
#endif
  const auto narrow = convert<uint8_t>(convert<uint16_t>(bits));
  std::memcpy(target, &narrow, sizeof narrow);
}

template <int N>
HPKERN_INLINE Vec<float, N> load(const BFloat16* source) {
  return bit_cast<float>(load_bits<N>(source) << 16);
}

template <class V>
HPKERN_INLINE void store(BFloat16* target, V value) {
  const auto bits = bit_cast<uint32_t>(value);
  const auto rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_bits(target, value == value ? rounded : 0x7fc0);
}

template <int N>
HPKERN_INLINE Vec<float, N> load(const Half* source) {
#ifdef __F16C__
  if constexpr (N == 16) {
    return _mm512_maskz_cvtph_ps(-1, read<__m256i>(source));
  } else if constexpr (N == 8) {
    return _mm256_cvtph_ps(read<__m128i>(source));
  } else {
    const __m128 wide = _mm_cvtph_ps(_mm_cvtsi64_si128(read<int64_t, 2 * N>(source)));
    return read<Vec<float, N>>(&wide);
  }
#else
  // Moving the bits into place and scaling by 2^112 rebiases normals and subnormals alike.
  const auto bits = load_bits<N>(source);
  const auto moved = (bits & 0x7fff) << 13;
  const auto finite = bit_cast<uint32_t>(bit_cast<float>(moved) * 0x1p112f);
  return bit_cast<float>((moved >= 0x0f800000 ? moved | 0x7f800000 : finite) | (bits >> 15 << 31));
#endif
}

template <class V>
HPKERN_INLINE void store(Half* target, V value) {
#ifdef __F16C__
  const auto narrow = [&]() HPKERN_INLINE_LAMBDA {
    if constexpr (kWidth<V> == 16) {
      return _mm512_maskz_cvtps_ph(-1, value, _MM_FROUND_TO_NEAREST_INT);
    } else if constexpr (kWidth<V> == 8) {
      return _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
    } else {
      return _mm_cvtps_ph((read<Vec<float, 4>, sizeof value>(&value)), _MM_FROUND_TO_NEAREST_INT);
    }
  }();
  std::memcpy(target, &narrow, 2 * kWidth<V>);
#else
  const auto bits = bit_cast<uint32_t>(value);
  const auto size = bits & 0x7fffffff;
  const auto normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
  // Next to 0.5, float32 has the spacing of float16's subnormals, so the addition rounds.
  const auto subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - 0x3f000000;
  const auto finite = size < 0x38800000 ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
  store_bits(target, (value == value ? finite : 0x7e00) | (bits >> 31 << 15));
#endif
}

// Covers [begin, end) with body.operator()<Width>(index): whole vectors of N lanes, then at most
// one of each narrower width. No access passes the end of a row, and none needs a mask.
template <int N, class Body>
HPKERN_INLINE void for_each_vector(int64_t begin, int64_t end, Body body) {
  for (; begin + N <= end; begin += N) body.template operator()<N>(begin);
  [&]<int... Shift>(std::integer_sequence<int, Shift...>) HPKERN_INLINE_LAMBDA {
    [[maybe_unused]] const auto step = [&]<int Width>() HPKERN_INLINE_LAMBDA {
      if ((end - begin) & Width) {
        body.template operator()<Width>(begin);
        begin += Width;
      }
    };
    if (begin < end) (step.template operator()<(N >> (Shift + 1))>(), ...);
  }(std::make_integer_sequence<int, __builtin_ctz(N)>{});
}

// Calls body(a function that stores the first `count` lanes of a whole vector as T).
template <class T, int Width = kLanes<Real<T>>, class Body>
HPKERN_INLINE void storing_first(int count, Body body) {
#ifndef __AVX512BW__
  if constexpr (Width > 1) {
    if (count < Width) return storing_first<T, Width / 2>(count, body);
  }
#endif
  body([count](T* target, Vec<Real<T>> value) HPKERN_INLINE_LAMBDA {
    T lanes[kLanes<Real<T>>];
    store(lanes, value);
#ifdef __AVX512BW__
    const unsigned mask = _bzhi_u32(-1, count);
    if constexpr (sizeof(T) == 2) _mm256_mask_storeu_epi16(target, mask, read<__m256i>(lanes));
    if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(target, mask, read<__m512>(lanes));
    if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(target, mask, read<__m512d>(lanes));
#else
    if constexpr (Width == kLanes<Real<T>>) return store(target, value);
    std::memcpy(target, lanes, Width * sizeof(T));  // the two may overlap
    std::memcpy(target + count - Width, lanes + count - Width, Width * sizeof(T));
#endif
  });
}

}  // namespace hpkern::simd
