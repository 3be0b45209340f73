// Moving pixels of any dtype and layout to and from three planes of floats that stay in L1.
#pragma once

#include <algorithm>

#include "color/math.h"
#include "color/view.h"
#include "common/simd.h"

namespace hpkern::color {

using Floats = simd::Vec<float>;
using Words = simd::Vec<uint32_t>;
inline constexpr int kLanes = simd::kLanes<float>;

namespace pixels {

template <class V>
HPKERN_INLINE auto from_levels(V levels) {
  return simd::convert<float>(simd::bit_cast<int32_t>(levels)) * (1.0f / 255);
}

// The level is in the low byte of each lane; the two bytes above it are 0x4000.
template <class V>
HPKERN_INLINE auto to_levels(V colour) {
  return simd::bit_cast<uint32_t>(colour * 255.0f + kRounder);
}

template <int N, class T>
HPKERN_INLINE simd::Vec<float, N> load(const T* source) {
  if constexpr (!std::is_same_v<T, uint8_t>) {
    return simd::load<N>(source);
  } else {
    return from_levels(simd::load_bytes<N>(source));
  }
}

template <class T, class V>
HPKERN_INLINE void store(T* target, V value) {
  if constexpr (!std::is_same_v<T, uint8_t>) {
    simd::store(target, value);
  } else {
    simd::store_bytes(target, to_levels(value));
  }
}

// 3 * kLanes bytes, each three in the low bytes of a lane. The high byte is arbitrary.
HPKERN_INLINE Words load_triples(const uint8_t* source) {
#ifdef __AVX2__
  const __m128i spread = _mm_setr_epi8(0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 8, 0, 9, 10, 11, 0);
#endif
#if defined(__AVX512F__)
  const Words words = (Words)_mm512_maskz_loadu_epi32(0xfff, source);
  const Words quarters = simd::shuffle<16, [](int i) { return i - i / 4; }>(words, words);
  return (Words)_mm512_shuffle_epi8((__m512i)quarters, _mm512_maskz_broadcast_i32x4(-1, spread));
#elif defined(__AVX2__)
  const __m256i halves = _mm256_loadu2_m128i((const __m128i*)(source + 8), (const __m128i*)source);
  return (Words)_mm256_shuffle_epi8(
      halves, _mm256_setr_m128i(spread, _mm_add_epi8(spread, _mm_set1_epi8(4))));
#else
  const auto word = [&](int offset) { return simd::read<uint32_t>(source + offset); };
  return Words{word(0), word(3), word(6), word(8) >> 8};
#endif
}

HPKERN_INLINE void store_triples(uint8_t* target, Words triples) {
#ifdef __AVX2__
  using Bytes = simd::Vec<uint8_t>;
  constexpr auto within_quarter = [](int i) { return i / 16 * 16 + (i % 16 + i % 16 / 3) % 16; };
  const Words quarters =
      (Words)simd::shuffle<4 * kLanes, within_quarter>((Bytes)triples, (Bytes)triples);
  const Words packed =
      simd::shuffle<kLanes, [](int i) { return (i + i / 3) % kLanes; }>(quarters, quarters);
#endif
#if defined(__AVX512F__)
  _mm512_mask_storeu_epi32(target, 0xfff, (__m512i)packed);
#elif defined(__AVX2__)
  _mm_storeu_si128((__m128i*)target, _mm256_castsi256_si128((__m256i)packed));
  _mm_storel_epi64((__m128i*)(target + 16), _mm256_extracti128_si256((__m256i)packed, 1));
#else
  const uint32_t words[] = {triples[0], triples[1], triples[2],
                            triples[3] << 8 | (triples[2] >> 16 & 255)};
  const int offsets[] = {0, 3, 6, 8};
  for (int i = 0; i < 4; ++i) std::memcpy(target + offsets[i], &words[i], 4);
#endif
}

// Lane i comes from v[(Step * i + Start) % 3].
template <int Step, int Start>
HPKERN_INLINE Floats blend(const Floats (&v)[3]) {
  const Floats two =
      simd::shuffle<kLanes, [](int i) { return i + kLanes * ((Step * i + Start) % 3 == 1); }>(v[0],
                                                                                              v[1]);
  return simd::shuffle<kLanes, [](int i) { return i + kLanes * ((Step * i + Start) % 3 == 2); }>(
      two, v[2]);
}

// In three interleaved vectors a channel's values all have different lanes, because 3 and kLanes
// are coprime: so a blend collects them, and one permutation puts them in order.
template <int C>
HPKERN_INLINE Floats channel_of(const Floats (&interleaved)[3]) {
  const Floats mixed = blend<2 * kLanes, kLanes * C>(interleaved);
  return simd::shuffle<kLanes, [](int i) { return (3 * i + C) % kLanes; }>(mixed, mixed);
}

template <int C>
HPKERN_INLINE Floats to_interleaved_lanes(Floats channel) {
  constexpr int kThird = 11;  // 3 * 11 = 1 modulo kLanes
  return simd::shuffle<kLanes, [](int i) { return (i + kLanes - C) * kThird % kLanes; }>(channel,
                                                                                         channel);
}

// From the three low bytes of each lane.
HPKERN_INLINE Rgb<Floats> from_triples(Words rgb) {
  return {from_levels(rgb & 255), from_levels(rgb >> 8 & 255), from_levels(rgb >> 16 & 255)};
}

template <class T>
HPKERN_INLINE Rgb<Floats> load_interleaved(const T* source) {
  if constexpr (std::is_same_v<T, uint8_t>) {
    return from_triples(load_triples(source));
  } else {
    const Floats v[] = {load<kLanes>(source), load<kLanes>(source + kLanes),
                        load<kLanes>(source + 2 * kLanes)};
    return {channel_of<0>(v), channel_of<1>(v), channel_of<2>(v)};
  }
}

template <class T>
HPKERN_INLINE void store_interleaved(T* target, const Rgb<Floats>& x) {
  if constexpr (std::is_same_v<T, uint8_t>) {
    store_triples(target, (to_levels(x[0]) & 255) | to_levels(x[1]) << 8 | to_levels(x[2]) << 16);
  } else {
    const Floats v[] = {to_interleaved_lanes<0>(x[0]), to_interleaved_lanes<1>(x[1]),
                        to_interleaved_lanes<2>(x[2])};
    store(target, blend<1, 0>(v));
    store(target + kLanes, blend<1, kLanes>(v));
    store(target + 2 * kLanes, blend<1, 2 * kLanes>(v));
  }
}

}  // namespace pixels

struct Tile {
  static constexpr int kPixels = 512;  // on Zen 5 at 64x224x224, 6% faster than 256

  alignas(simd::kBytes) float planes[3][kPixels];
  int count;
  int64_t start;  // the first pixel that was read

  HPKERN_INLINE Rgb<Floats> get(int at) const {
    return {simd::load<kLanes>(planes[0] + at), simd::load<kLanes>(planes[1] + at),
            simd::load<kLanes>(planes[2] + at)};
  }

  HPKERN_INLINE void set(int at, const Rgb<Floats>& x) {
    for (int c = 0; c < 3; ++c) simd::store(planes[c] + at, x[c]);
  }

  // Takes the pixels from `first` on, as many as fit, and fills the last vector with zeros.
  void read(const View& view, int64_t image, int64_t first) {
    start = first;
    count = std::min<int64_t>(kPixels, view.pixels - first);
    if (count % kLanes) set(count / kLanes * kLanes, {});
    dispatch_pixels(view.dtype, [&]<class T>() {
      for (int at = 0; at < count;) {
        const int64_t pixel = first + at,
                      left = view.run - (pixel < view.run ? pixel : pixel % view.run);
        const int end = std::min<int64_t>(count, at + left);
        read_run(view, view.at<T>(image, pixel), at, end);
        at = end;
      }
    });
  }

  // `view` is dense.
  void write(const View& view, int64_t image, int64_t first) const {
    dispatch_pixels(view.dtype, [&]<class T>() { write_run(view, view.at<T>(image, first)); });
  }

 private:
  // Prefetches the same values of the next tile, which then arrive while this one is computed.
  template <int Values, class T>
  static HPKERN_INLINE void prefetch(const T* here) {
    constexpr int kLine = 64, kBytes = Values * sizeof(T), kAhead = kBytes * (kPixels / kLanes);
    const uintptr_t next = reinterpret_cast<uintptr_t>(here) + kAhead;
    for (int byte = 0; byte < kBytes; byte += kLine) __builtin_prefetch((const void*)(next + byte));
  }

  template <class T>
  void read_run(const View view, const T* source, int at, int end) {
    if (view.layout() == Layout::kPlanar) {
      for (; at + kLanes <= end; at += kLanes, source += kLanes) {
        for (int c = 0; c < 3; ++c) {
          prefetch<kLanes>(source + c * view.channel_stride);
          simd::store(planes[c] + at, pixels::load<kLanes>(source + c * view.channel_stride));
        }
      }
    } else if (view.layout() == Layout::kInterleaved) {
      for (; at + kLanes <= end; at += kLanes, source += 3 * kLanes) {
        prefetch<3 * kLanes>(source);
        set(at, pixels::load_interleaved(source));
      }
    } else if (sizeof(T) == 1 && view.pixel_stride == 4 && view.channel_stride == 1) {
      // The colours of RGBA. The last pixel is left to the next loop: it may have no fourth byte.
      for (; at + kLanes < end; at += kLanes, source += 4 * kLanes) {
        set(at, pixels::from_triples(simd::read<Words>(source)));
      }
    }
    for (; at < end; ++at, source += view.pixel_stride) {
      for (int c = 0; c < 3; ++c)
        planes[c][at] = pixels::load<1>(source + c * view.channel_stride)[0];
    }
  }

  template <class T>
  void write_run(const View view, T* target) const {
    const int end = count;
    int at = 0;
    if (view.layout() == Layout::kPlanar) {
      for (; at + kLanes <= end; at += kLanes, target += kLanes) {
        for (int c = 0; c < 3; ++c) {
          prefetch<kLanes>(target + c * view.channel_stride);
          pixels::store(target + c * view.channel_stride, get(at)[c]);
        }
      }
    } else if (view.layout() == Layout::kInterleaved) {
      for (; at + kLanes <= end; at += kLanes, target += 3 * kLanes) {
        prefetch<3 * kLanes>(target);
        pixels::store_interleaved(target, get(at));
      }
    }
    for (; at < end; ++at, target += view.pixel_stride) {
      for (int c = 0; c < 3; ++c) {
        pixels::store(target + c * view.channel_stride, simd::load<1>(planes[c] + at));
      }
    }
  }
};

}  // namespace hpkern::color
