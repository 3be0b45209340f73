#include "common/bindings.h"

#include "bpca/kernels.h"

namespace pybind11::detail {

// A tensor or None, or (volume, tiles, averages, four axes, adds_remainder), where an axis is (the
// volume's dimension, count, kernel, step, padding, dilation).
template <>
struct type_caster<hpkern::bpca::Windows> {
  PYBIND11_TYPE_CASTER(hpkern::bpca::Windows, const_name("Tensor | tuple"));

  bool load(handle source, bool) {
    if (!isinstance<tuple>(source)) {
      return source.is_none() || hpkern::dlpack::read(source.ptr(), value);
    }
    const auto fields = reinterpret_borrow<tuple>(source);
    const auto volume = fields[0].cast<hpkern::Tensor>();
    const auto axes = fields[3].cast<tuple>();
    value.tiles = fields[1].cast<bool>(), value.averages = fields[2].cast<bool>();
    value.adds_remainder = value.tiles && fields[4].cast<bool>();
    value.data = volume.data, value.dtype = volume.dtype, value.dims = 8;
    value.size[0] = volume.size[0], value.stride[0] = volume.stride[0];
    value.size[5] = value.size[6] = value.size[7] = 1;
    for (int axis = 0; axis < 4; ++axis) {
      const auto numbers = axes[axis].cast<tuple>();
      const auto number = [&](int index) {
        return PyLong_AsLongLong(PyTuple_GetItem(numbers.ptr(), index));
      };
      const int64_t dim = number(0), count = number(1), kernel = number(2), size = volume.size[dim];
      value.axes[axis] = {size,     size > 1 ? volume.stride[dim] : 1, kernel, number(3), number(4),
                          number(5)};
      value.size[1 + axis] = count;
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
  module.def("solve_backward", &bpca::solve_backward, WithoutGil());
}
