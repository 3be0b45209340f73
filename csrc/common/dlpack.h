// Reading a torch.Tensor through DLPack's C exchange API (version 1), which needs no libtorch and
// takes a small fraction of the time of asking Python for the address, type, sizes and strides.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>

#include "common/tensor.h"

namespace hpkern::dlpack {

// The layout of DLTensor.
struct Description {
  void* data;
  int32_t device_type, device_id, dims;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  int64_t *sizes, *strides;
  uint64_t byte_offset;
};

// The layout of DLPackExchangeAPI, as far as the one function that is used.
struct Exchange {
  uint32_t major_version, minor_version;
  void *older_version, *allocate, *export_owned, *import_owned;
  int (*describe)(void* object, Description* description);
};

inline PyTypeObject* tensor_type;
inline const Exchange* exchange;

inline void connect_to_torch() {
  pybind11::object type = pybind11::module_::import("torch").attr("Tensor");
  exchange = pybind11::capsule(type.attr("__dlpack_c_exchange_api__")).get_pointer<Exchange>();
  if (exchange->major_version != 1 || !exchange->describe) {
    throw pybind11::import_error("this PyTorch does not offer version 1 of DLPack's exchange API");
  }
  tensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

inline DType dtype_of(const Description& description) {
  enum Code { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6 };
  const int code = description.type_code, bits = description.type_bits;
  if (code == kFloat && bits == 32) return DType::kFloat32;
  if (code == kFloat && bits == 64) return DType::kFloat64;
  if (code == kFloat && bits == 16) return DType::kFloat16;
  if (code == kBFloat && bits == 16) return DType::kBFloat16;
  if (code == kUInt && bits == 8) return DType::kUInt8;
  if (code == kInt && bits == 16) return DType::kInt16;
  if (code == kInt && bits == 32) return DType::kInt32;
  if (code == kInt && bits == 64) return DType::kInt64;
  if (code == kBool) return DType::kBool;
  throw pybind11::type_error("the kernels do not take tensors of this dtype");
}

// Returns false if `object` is no tensor that a kernel can take.
inline bool read(PyObject* object, Tensor& tensor) {
  if (!PyObject_TypeCheck(object, tensor_type)) return false;
  Description description;
  if (exchange->describe(object, &description)) throw pybind11::error_already_set();
  if (description.dims > Tensor::kMaxDims) return false;
  tensor.data = static_cast<char*>(description.data) + description.byte_offset;
  tensor.dtype = dtype_of(description);
  tensor.dims = description.dims;
  std::copy_n(description.sizes, tensor.dims, tensor.size);
  std::copy_n(description.strides, tensor.dims, tensor.stride);
  return true;
}

}  // namespace hpkern::dlpack
