#include "common/bindings.h"

#include "bpca/kernels.h"

namespace pybind11::detail {

// A tensor or None, or (volume, then for each of its last four axes (count, kernel, step, padding,
// dilation)).
template <>
struct type_caster<hpkern::bpca::Windows> {
  PYBIND11_TYPE_CASTER(hpkern::bpca::Windows, const_name("Tensor | tuple"));

  bool load(handle source, bool) {
    if (!isinstance<tuple>(source)) {
      return source.is_none() || hpkern::dlpack::read(source.ptr(), value);
    }
    const auto fields = reinterpret_borrow<tuple>(source);
    const hpkern::Tensor& volume = value.volume = fields[0].cast<hpkern::Tensor>();
    value.is_view = false;
    value.data = volume.data, value.dtype = volume.dtype, value.dims = 8;
    value.size[0] = volume.size[0];
    value.size[5] = value.size[6] = value.size[7] = 1;
    for (int axis = 1; axis <= 4; ++axis) {
      const auto [count, kernel, step, padding, dilation] =
          fields[axis].cast<std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t>>();
      value.axes[axis - 1] = {volume.size[axis], volume.stride[axis], kernel, step, padding,
                              dilation};
      value.size[axis] = count;
      value.size[5] *= kernel;
    }
    return true;
  }
};

}  // namespace pybind11::detail

void hpkern::bind_bpca(pybind11::module_ module) {
  module.def("moments", &bpca::moments, WithoutGil());
  module.def("project", &bpca::project, WithoutGil());
  module.def("correlate", &bpca::correlate, WithoutGil());
  module.def("expand", &bpca::expand, WithoutGil());
  module.def("solve", &bpca::solve, WithoutGil());
  module.def("update", &bpca::update, WithoutGil());
  module.def("adjoint", &bpca::adjoint, WithoutGil());
}
