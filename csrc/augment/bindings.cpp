#include "common/bindings.h"

#include "augment/kernels.h"

void hpkern::bind_augment(pybind11::module_ module) {
  if (!augment::turn) return;
  module.def("turn", &augment::turn, WithoutGil());
  module.def("warp", &augment::warp, WithoutGil());
  module.def("degrade", &augment::degrade, WithoutGil());
  module.def("normal", &augment::normal, WithoutGil());
}
