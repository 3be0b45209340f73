#include "common/bindings.h"

#include "resize/kernels.h"

void hpkern::bind_resize(pybind11::module_ module) {
  if (!resize::find_labels) return;
  module.def("find_winners", &resize::find_winners, WithoutGil());
  module.def("find_labels", &resize::find_labels, WithoutGil());
}
