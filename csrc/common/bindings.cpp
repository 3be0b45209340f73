#include "common/bindings.h"

#include "common/memory.h"

void hpkern::bind(pybind11::module_& module) {
  dlpack::connect_to_torch();
  module.def("unavailable_reason", &unavailable_reason);
  module.def("advise_huge_pages", &advise_huge_pages);

  bind_augment(module.def_submodule("augment"));
  bind_bpca(module.def_submodule("bpca"));
  bind_cam(module.def_submodule("cam"));
  bind_color(module.def_submodule("color"));
  bind_conv(module.def_submodule("conv"));
  bind_loss(module.def_submodule("loss"));
  bind_norm(module.def_submodule("norm"));
  bind_resize(module.def_submodule("resize"));
  bind_spatial(module.def_submodule("spatial"));
}
