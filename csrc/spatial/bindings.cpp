#include "common/bindings.h"

#include <pybind11/stl.h>

#include "spatial/kernels.h"

void hpkern::bind_spatial(pybind11::module_ module) {
  if (!spatial::sample) return;
  module.def("sample", &spatial::sample, WithoutGil());
  module.def("sample_nearest", &spatial::sample_nearest, WithoutGil());
  module.def("position_gradient", &spatial::position_gradient, WithoutGil());
  module.def("scatter", &spatial::scatter, WithoutGil());
  module.def("smooth", &spatial::smooth, WithoutGil());
  module.def("ncc", &spatial::ncc, WithoutGil());
  module.def("ncc_gradient", &spatial::ncc_gradient, WithoutGil());
  module.def("histogram", &spatial::histogram, WithoutGil());
  module.def("histogram_gradient", &spatial::histogram_gradient, WithoutGil());
}
