// What a kernel knows of its arguments. The extensions do not link libtorch: Python checks and
// allocates, and they see only addresses, sizes and strides.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <type_traits>

#ifdef __CUDACC__
#define HPKERN_INLINE __host__ __device__ __forceinline__
#else
#define HPKERN_INLINE inline __attribute__((always_inline))
#endif

namespace hpkern {

// Storage only: kernels convert on load and store.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// The type in which values stored as T are computed.
template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

enum class DType { kFloat32, kFloat64, kFloat16, kBFloat16, kUInt8, kInt16, kInt32, kInt64, kBool };

struct Tensor {
  static constexpr int kMaxDims = 8;

  void* data = nullptr;  // null where Python passed None
  DType dtype = DType::kFloat32;
  int dims = 0;
  int64_t size[kMaxDims] = {};
  int64_t stride[kMaxDims] = {};  // in elements

  template <class T>
  HPKERN_INLINE T* as() const {
    return static_cast<T*>(data);
  }
  HPKERN_INLINE explicit operator bool() const { return data != nullptr; }
};

// Where a kernel runs. `workers` counts CPU threads, or a GPU's multiprocessors.
struct Launch {
  int workers;
  void* stream;
};

// Calls body.operator()<T>() with the storage type of a floating-point dtype.
template <class Body>
void dispatch_float(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat32:
      return body.template operator()<float>();
    case DType::kFloat64:
      return body.template operator()<double>();
    case DType::kFloat16:
      return body.template operator()<Half>();
    case DType::kBFloat16:
      return body.template operator()<BFloat16>();
    default:
      throw std::invalid_argument("expected a floating-point tensor");
  }
}

// Calls body.operator()<R>() with the type in which that dtype is computed.
template <class Body>
void dispatch_real(DType dtype, Body body) {
  if (dtype == DType::kFloat64) return body.template operator()<double>();
  body.template operator()<float>();
}

HPKERN_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Why this extension's kernels cannot run here, or "".
const char* unavailable_reason();

}  // namespace hpkern
