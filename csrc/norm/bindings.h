// Converts the norm's parameters, for every operation that takes them.
#pragma once

#include "common/bindings.h"

#include "norm/kernels.h"

namespace pybind11::detail {

// The tuple (mean, rstd, weight, bias, slopes, slope).
template <>
struct type_caster<hpkern::norm::Parameters> {
  PYBIND11_TYPE_CASTER(hpkern::norm::Parameters, const_name("Parameters"));

  bool load(handle source, bool) {
    const auto fields = source.cast<tuple>();
    const auto tensor = [&](int index) { return fields[index].cast<hpkern::Tensor>(); };
    value = {tensor(0), tensor(1), tensor(2), tensor(3), tensor(4), fields[5].cast<double>()};
    return true;
  }
};

}  // namespace pybind11::detail
