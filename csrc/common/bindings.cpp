#include "common/bindings.h"

#include "common/memory.h"

namespace hpkern {
namespace {

// This file is compiled for the baseline, so it may ask before any wider code runs.
pybind11::list instruction_sets() {
  pybind11::list names;
  names.append("baseline");
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2")) {
    return names;
  }
  names.append("avx2");
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    names.append("avx512");
  }
#endif
  return names;
}

}  // namespace

void bind(pybind11::module_& module) {
  dlpack::connect_to_torch();
  module.def("unavailable_reason", &unavailable_reason);
  module.def("instruction_sets", &instruction_sets);
  module.def("advise_huge_pages", &advise_huge_pages);

  bind_augment(module.def_submodule("augment"));

  bind_bpca(module.def_submodule("bpca"));

  bind_cam(module.def_submodule("cam"));

  bind_color(module.def_submodule("color"));

  bind_loss(module.def_submodule("loss"));

  bind_norm(module.def_submodule("norm"));

  bind_resize(module.def_submodule("resize"));

  bind_spatial(module.def_submodule("spatial"));
  bind_conv(module.def_submodule("conv"));
}

}  // namespace hpkern
