#include "common/bindings.h"

#include <pybind11/stl.h>

#include "loss/kernels.h"

void hpkern::bind_loss(pybind11::module_ module) {
  if (!loss::class_sums) return;
  module.def("class_sums", &loss::class_sums, WithoutGil());
  module.def("backward", &loss::backward, WithoutGil());
}
