#include "common/bindings.h"

#include "augment/kernels.h"

void hpkern::bind_augment(pybind11::module_ module) {
  if (!augment::reorient) return;
  module.def("reorient", &augment::reorient, WithoutGil());
  module.def("warp", &augment::warp, WithoutGil());
  module.def("degrade", &augment::degrade, WithoutGil());
}
