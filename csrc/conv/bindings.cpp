#include "common/bindings.h"

#include "conv/kernels.h"

namespace pybind11::detail {

// (stride, padding, transposed), the first two with three integers each.
template <>
struct type_caster<hpkern::conv::Geometry> {
  PYBIND11_TYPE_CASTER(hpkern::conv::Geometry, const_name("Geometry"));

  bool load(handle source, bool) {
    const auto fields = source.cast<tuple>();
    const auto stride = fields[0].cast<tuple>(), padding = fields[1].cast<tuple>();
    for (int axis = 0; axis < 3; ++axis) {
      value.stride[axis] = stride[axis].cast<int64_t>();
      value.padding[axis] = padding[axis].cast<int64_t>();
    }
    value.transposed = fields[2].cast<bool>();
    return true;
  }
};

}  // namespace pybind11::detail

void hpkern::bind_conv(pybind11::module_ module) {
  if (conv::convolve) module.def("convolve", &conv::convolve, WithoutGil());  // not in CUDA builds
}
