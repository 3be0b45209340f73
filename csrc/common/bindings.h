// Converts the arguments that hpkern/_runtime/native.py passes.
#pragma once

#include <pybind11/pybind11.h>

#include "common/dlpack.h"
#include "common/tensor.h"

namespace hpkern {

void bind(pybind11::module_& module);

// One per operation, each in its own folder's bindings.cpp.
void bind_augment(pybind11::module_ module);
void bind_bpca(pybind11::module_ module);
void bind_cam(pybind11::module_ module);
void bind_color(pybind11::module_ module);
void bind_conv(pybind11::module_ module);
void bind_loss(pybind11::module_ module);
void bind_norm(pybind11::module_ module);
void bind_resize(pybind11::module_ module);
void bind_spatial(pybind11::module_ module);

using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

}  // namespace hpkern

namespace pybind11::detail {

// A torch.Tensor, or None.
template <>
struct type_caster<hpkern::Tensor> {
  PYBIND11_TYPE_CASTER(hpkern::Tensor, const_name("Tensor"));

  bool load(handle source, bool) {
    return source.is_none() || hpkern::dlpack::read(source.ptr(), value);
  }
};

// (workers, stream address).
template <>
struct type_caster<hpkern::Launch> {
  PYBIND11_TYPE_CASTER(hpkern::Launch, const_name("Launch"));

  bool load(handle source, bool) {
    const auto fields = source.cast<tuple>();
    value = {fields[0].cast<int>(), reinterpret_cast<void*>(fields[1].cast<uintptr_t>())};
    return true;
  }
};

}  // namespace pybind11::detail
