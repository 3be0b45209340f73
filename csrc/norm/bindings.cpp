#include "norm/bindings.h"

void hpkern::bind_norm(pybind11::module_ module) {
  if (!norm::forward) return;
  module.def("forward", &norm::forward, WithoutGil());
  module.def("apply", &norm::apply, WithoutGil());
  module.def("backward", &norm::backward, WithoutGil());
}
