// A block takes consecutive pixels of one image. A thread takes groups of P neighbours, and moves
// each group in three wide accesses: one per channel if the image is planar, or one per third of
// the group if it is interleaved. Each byte is read once and written once. Arithmetic is float32.
#include <algorithm>

#include "color/kernels.h"
#include "color/view.h"
#include "common/device.cuh"

namespace hpkern::color {
namespace {

using namespace device;

constexpr int kThreads = 128;  // on an H100, at 64 to 1024 images of 224^2, 64 and 256 were level

// One special-function instruction each; libm's add several for subnormals, which do not matter
// here. The emulator takes the exact functions.
struct Math {
#ifdef __CUDA_ARCH__
#define HPKERN_APPROXIMATE(instruction, x, exact)       \
  asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x)); \
  return x
#else
#define HPKERN_APPROXIMATE(instruction, x, exact) return exact
#endif
  static __device__ float log2(float x) { HPKERN_APPROXIMATE("lg2", x, log2f(x)); }
  static __device__ float exp2(float x) { HPKERN_APPROXIMATE("ex2", x, exp2f(x)); }
  static __device__ float reciprocal(float x) { HPKERN_APPROXIMATE("rcp", x, 1 / x); }
  static __device__ float abs(float x) { return fabsf(x); }
  static __device__ float min(float a, float b) { return fminf(a, b); }
  static __device__ float max(float a, float b) { return fmaxf(a, b); }
  static __device__ float saturate(float x) { return __saturatef(x); }
};

// A block's pixels.
struct Span {
  int64_t image, begin;
  int count;

  __device__ Span(int64_t pixels, unsigned tiles, int tile)
      : image(blockIdx.x / tiles),
        begin(int64_t{blockIdx.x % tiles} * tile),
        count(min(pixels - begin, int64_t{tile})) {}
};

// P pixels as they are stored. Bytes are converted with permutations and additions, since the
// conversion instructions would share the special-function unit with the logarithms.
template <class T, int P, Layout L>
struct Group {
  static constexpr bool kBytes = std::is_same_v<T, uint8_t>;
  static constexpr int kPerCell = kBytes && P > 1 ? 4 : 1;
  static constexpr int kCells = P / kPerCell;
  using Cell = std::conditional_t<kPerCell == 4, uint32_t, T>;
  using Third = Pack<Cell, kCells>;

  Third thirds[3];

  static __device__ int position(int pixel, int channel) {
    return L == Layout::kInterleaved ? 3 * pixel + channel : P * channel + pixel;
  }

  static __device__ int64_t between_thirds(const View& view) {
    return L == Layout::kInterleaved ? P : view.channel_stride;
  }

  // The first channel of a span's pixel, in a view whose rows follow each other.
  static __device__ T* locate(const View& view, const Span& span, int pixel) {
    const int64_t stride = L == Layout::kStrided ? view.pixel_stride : L == Layout::kPlanar ? 1 : 3;
    return static_cast<T*>(view.data) + span.image * view.image_stride + span.begin * stride +
           pixel * stride;
  }

  // Groups past the span's end repeat its last one.
  template <int N>
  static __device__ __forceinline__ void read(Group (&groups)[N], const View& view,
                                              const Span& span, int first) {
    const auto read_from = [&](auto address) {
#pragma unroll
      for (int g = 0; g < N; ++g) {
        const T* source = address(min(first + g * kThreads * P, span.count - P));
#pragma unroll
        for (int k = 0; k < 3; ++k) {
          groups[g].thirds[k] =
              load<kCells>(reinterpret_cast<const Cell*>(source + k * between_thirds(view)));
        }
      }
    };
    if (view.run == view.pixels) {
      read_from([&](int pixel) { return locate(view, span, pixel); });
    } else {
      read_from([&](int pixel) { return view.at<T>(span.image, span.begin + pixel); });
    }
  }

  // Every lane of a warp calls this, with consecutive groups.
  __device__ __forceinline__ void write(const View& view, const Span& span, int pixel) const {
    T* const target = locate(view, span, pixel);
    if constexpr (L == Layout::kInterleaved) {
      // The lanes exchange thirds through shared memory, so that the stores are coalesced.
      __shared__ Third exchanged[3 * kThreads];
      const int lane = threadIdx.x % kWarp;
      __syncwarp();
#pragma unroll
      for (int k = 0; k < 3; ++k) exchanged[3 * threadIdx.x + k] = thirds[k];
      __syncwarp();
#pragma unroll
      for (int k = 0; k < 3; ++k) {
        const int ahead = k * kWarp - 2 * lane;
        if (ahead * P < 3 * (span.count - pixel))
          put(target + ahead * P, exchanged[3 * threadIdx.x + ahead]);
      }
    } else if (pixel < span.count) {
#pragma unroll
      for (int k = 0; k < 3; ++k) put(target + k * between_thirds(view), thirds[k]);
    }
  }

  // nvcc would split a plain assignment into several stores here. This stays one instruction.
  static __device__ __forceinline__ void put(T* target, Third third) {
    Word<sizeof third> word;
    memcpy(&word, &third, sizeof third);
    __stwb(reinterpret_cast<Word<sizeof third>*>(target), word);
  }

  __device__ __forceinline__ Rgb<float> get(int pixel) const {
    Rgb<float> x;
#pragma unroll
    for (int c = 0; c < 3; ++c) {
      const int index = position(pixel, c);
      const Cell cell = thirds[index / P].at[index % P / kPerCell];
      if constexpr (kBytes) {
        const float lifted =
            __uint_as_float(__byte_perm(cell, 0x4b000000, 0x7440 + index % kPerCell));
        x[c] = fmaf(lifted, 1.0f / 255, -0x1p23f * (1.0f / 255));
      } else {
        x[c] = widen(cell);
      }
    }
    return x;
  }

  __device__ __forceinline__ void set(const Rgb<float> (&pixels)[P]) {
    if constexpr (kBytes) {
      uint32_t levels[3 * P];
#pragma unroll
      for (int i = 0; i < 3 * P; ++i) {
        levels[position(i / 3, i % 3)] = __float_as_uint(pixels[i / 3][i % 3] * 255 + kRounder);
      }
#pragma unroll
      for (int i = 0; i < 3 * P; i += kPerCell) {
        uint32_t cell = levels[i];
        if constexpr (kPerCell == 4) {
          cell = __byte_perm(__byte_perm(cell, levels[i + 1], 0x40),
                             __byte_perm(levels[i + 2], levels[i + 3], 0x40), 0x5410);
        }
        thirds[i / P].at[i % P / kPerCell] = cell;
      }
    } else {
#pragma unroll
      for (int i = 0; i < 3 * P; ++i) {
        const int index = position(i / 3, i % 3);
        thirds[index / P].at[index % P] = narrow<T>(pixels[i / 3][i % 3]);
      }
    }
  }
};

// Groups that a thread loads before it needs the first.
template <class Out, int P>
constexpr int kInFlight = std::max(1, (P == 1 || sizeof(Out) > 1 ? 8 : 16) / P);

template <class In, class Out, int P, Layout L, class Batch>
__global__ void __launch_bounds__(kThreads)
    map_pixels(View images, View out, int32_t* in_range, Batch batch, Scaling scaling,
               unsigned tiles) {
  constexpr int kGroups = kInFlight<Out, P>;
  const Span span(images.pixels, tiles, kGroups * kThreads * P);
  Group<In, P, L> groups[kGroups];
  Group<In, P, L>::read(groups, images, span, threadIdx.x * P);
  const auto map = batch.of(span.image);
  bool all_in_range = true;
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
    Rgb<float> pixels[P];
#pragma unroll
    for (int p = 0; p < P; ++p) {
      Rgb<float> x = groups[g].get(p);
      if constexpr (!std::is_same_v<In, uint8_t>) {
#pragma unroll
        for (int c = 0; c < 3; ++c) all_in_range &= Math::abs(x[c] - 0.5f) <= 1;
        x = saturate<Math>(x);
      }
      pixels[p] = map.template apply<Math>(x);
      if constexpr (!std::is_same_v<Out, uint8_t>) pixels[p] = scale(pixels[p], scaling);
    }
    Group<Out, P, L> result;
    result.set(pixels);
    result.write(out, span, (g * kThreads + threadIdx.x) * P);
  }
  if (!all_in_range) *in_range = 0;
}

template <class T, int P, Layout L>
__global__ void __launch_bounds__(kThreads)
    differentiate(View images, View grad_out, View grad_images, float* partials,
                  LogAffineBatch batch, Scaling scaling, unsigned tiles, int tile) {
  const Span span(images.pixels, tiles, tile);
  const auto map = batch.of(span.image);
  float sums[6] = {};
  for (int first = 0; first < span.count; first += kThreads * P) {
    const int pixel = first + threadIdx.x * P;
    Group<T, P, L> stored[1], upstream[1], result;
    Group<T, P, L>::read(stored, images, span, pixel);
    Group<T, P, L>::read(upstream, grad_out, span, pixel);
    if (pixel >= span.count) upstream[0] = {};
    Rgb<float> grad[P];
#pragma unroll
    for (int p = 0; p < P; ++p) {
      grad[p] = log_affine_gradient<Math>(map, batch.space, scaling, stored->get(p),
                                          upstream->get(p), sums);
    }
    result.set(grad);
    if (grad_images.data) result.write(grad_images, span, pixel);
  }
  __shared__ float of_warp[kThreads / kWarp][6];
#pragma unroll
  for (int i = 0; i < 6; ++i) {
    const float sum = warp_sum(sums[i]);
    if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp][i] = sum;
  }
  __syncthreads();
  if (threadIdx.x < 6) {
    float sum = 0;
    for (int warp = 0; warp < kThreads / kWarp; ++warp) sum += of_warp[warp][threadIdx.x];
    partials[6 * int64_t{blockIdx.x} + threadIdx.x] = sum;
  }
}

// Whether groups of P pixels are aligned packs in this layout.
template <class T>
bool packs(const View& view, Layout layout, int P) {
  const int64_t between_packs = layout == Layout::kPlanar ? view.channel_stride : 0;
  return view.layout() == layout && reinterpret_cast<uintptr_t>(view.data) % (P * sizeof(T)) == 0 &&
         (view.run | view.run_stride | view.image_stride | between_packs) % P == 0;
}

// Calls body.operator()<P, Layout>() with the widest groups for which fits(layout, P).
template <int Widest, class Fits, class Body>
void dispatch_groups(Fits fits, Body body) {
  if (fits(Layout::kPlanar, Widest)) return body.template operator()<Widest, Layout::kPlanar>();
  if (fits(Layout::kInterleaved, Widest)) {
    return body.template operator()<Widest, Layout::kInterleaved>();
  }
  if constexpr (Widest > 4) {
    dispatch_groups<4>(fits, body);
  } else {
    body.template operator()<1, Layout::kStrided>();
  }
}

template <class In, class Out, class Batch>
void launch_map(const Launch& launch, int64_t count, const View& images, const View& out,
                int32_t* in_range, const Batch& batch, const Scaling& scaling) {
  const auto fits = [&](Layout layout, int P) {
    return packs<In>(images, layout, P) && packs<Out>(out, layout, P);
  };
  dispatch_groups<16 / sizeof(Out)>(fits, [&]<int P, Layout L>() {
    const unsigned tiles = ceil_div(images.pixels, kThreads * kInFlight<Out, P> * P);
    launch_kernel(map_pixels<In, Out, P, L, Batch>, count * tiles, kThreads, launch, images, out,
                  in_range, batch, scaling, tiles);
  });
}

template <class Batch>
void map_batch(const Launch& launch, const Tensor& images, const Tensor& out,
               const Tensor& in_range, const Batch& batch, const Scaling& scaling) {
  dispatch_pixels(out.dtype, [&]<class Out>() {
    auto run = launch_map<Out, Out, Batch>;
    if constexpr (!std::is_same_v<Batch, BoundedBatch>) {
      if (images.dtype == DType::kUInt8) run = launch_map<uint8_t, Out, Batch>;
    }
    run(launch, images.size[0], View(images), View(out), in_range.as<int32_t>(), batch, scaling);
  });
}

}  // namespace

void map_images(const Launch& launch, const Tensor& images, const Tensor& out,
                const Tensor& in_range, const AnyBatch& batch, const Scaling& scaling) {
  std::visit([&](const auto& each) { map_batch(launch, images, out, in_range, each, scaling); },
             batch);
}

void log_affine_backward(const Launch& launch, const Tensor& images, const Tensor& grad_out,
                         const Tensor& grad_images, const Tensor& partials,
                         const LogAffineBatch& batch, const Scaling& scaling, int tile) {
  const View source(images), upstream(grad_out), target(grad_images);
  const unsigned tiles = partials.size[1];
  dispatch_pixels(images.dtype, [&]<class T>() {
    if constexpr (!std::is_same_v<T, uint8_t>) {
      const auto fits = [&](Layout layout, int P) {
        return packs<T>(source, layout, P) && packs<T>(upstream, layout, P) &&
               (!grad_images || packs<T>(target, layout, P));
      };
      dispatch_groups<4>(fits, [&]<int P, Layout L>() {
        launch_kernel(differentiate<T, P, L>, images.size[0] * tiles, kThreads, launch, source,
                      upstream, target, partials.as<float>(), batch, scaling, tiles, tile);
      });
    }
  });
}

}  // namespace hpkern::color
