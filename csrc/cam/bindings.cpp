#include "common/bindings.h"

#include "cam/kernels.h"

// Each entry takes features all the way to its result: on a GPU, a second call from Python would
// cost more than the kernels.
void hpkern::bind_cam(pybind11::module_ module) {
  using Arg = const Tensor&;
  module.def("weighted_sum", &cam::weighted_sum, WithoutGil());
  module.def(
      "maps",
      [](Launch launch, Arg features, Arg weights, Arg raw, Arg partials, Arg maps, Arg blank,
         bool relu, bool normalize) {
        cam::weighted_sum(launch, features, weights, raw);
        cam::render(launch, raw, partials, maps, blank, relu, normalize);
      },
      WithoutGil());
  module.def(
      "overlays",
      [](Launch launch, Arg features, Arg weights, Arg raw, Arg partials, Arg images, Arg table,
         Arg overlays, float alpha) {
        cam::weighted_sum(launch, features, weights, raw);
        cam::overlay(launch, raw, partials, images, table, overlays, alpha);
      },
      WithoutGil());
}
