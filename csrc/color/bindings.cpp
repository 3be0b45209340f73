#include "common/bindings.h"

#include "color/kernels.h"

namespace pybind11::detail {

// A struct of floats, from a flat tuple.
template <class Floats>
  requires std::is_same_v<Floats, hpkern::color::StainSpace> ||
           std::is_same_v<Floats, hpkern::color::Scaling>
struct type_caster<Floats> {
  PYBIND11_TYPE_CASTER(Floats, const_name("tuple[float, ...]"));

  bool load(handle source, bool) {
    float numbers[sizeof(Floats) / sizeof(float)];
    const auto fields = source.cast<tuple>();
    if (fields.size() != std::size(numbers)) return false;
    for (size_t index = 0; index < std::size(numbers); ++index) {
      numbers[index] = PyFloat_AsDouble(PyTuple_GET_ITEM(fields.ptr(), index));
    }
    std::memcpy(&value, numbers, sizeof value);
    return true;
  }
};

}  // namespace pybind11::detail

namespace hpkern::color {
namespace {

using Arg = const Tensor&;

LogAffineBatch batch_of(Arg alpha, Arg beta, Arg matrix, const StainSpace& space) {
  return {alpha.as<float>(), beta.as<float>(), matrix.as<float>(), space};
}

// `bound` and `gamuts` are given together or not at all.
void log_affine(Launch launch, Arg images, Arg out, Arg in_range, Arg alpha, Arg beta, Arg matrix,
                Arg bound, Arg gamuts, const StainSpace& space, const Scaling& scaling) {
  const LogAffineBatch batch = batch_of(alpha, beta, matrix, space);
  const BoundedBatch bounded = {batch, bound.as<float>(), gamuts.as<Gamut>()};
  map_images(launch, images, out, in_range, bound ? AnyBatch(bounded) : batch, scaling);
}

void backward(Launch launch, Arg images, Arg grad_out, Arg grad_images, Arg partials, Arg alpha,
              Arg beta, const StainSpace& space, const Scaling& scaling, int tile) {
  log_affine_backward(launch, images, grad_out, grad_images, partials,
                      batch_of(alpha, beta, {}, space), scaling, tile);
}

void hsv(Launch launch, Arg images, Arg out, Arg in_range, Arg hue, Arg saturation,
         const Scaling& scaling) {
  const HsvBatch batch = {hue.as<float>(), saturation.as<float>()};
  map_images(launch, images, out, in_range, batch, scaling);
}

}  // namespace
}  // namespace hpkern::color

void hpkern::bind_color(pybind11::module_ module) {
  module.def("log_affine", &color::log_affine, WithoutGil());
  module.def("log_affine_backward", &color::backward, WithoutGil());
  module.def("hsv", &color::hsv, WithoutGil());
  if (!color::separate_stains) return;
  module.def("separate_stains", &color::separate_stains, WithoutGil());
  module.def("combine_stains", &color::combine_stains, WithoutGil());
  module.def("rgb_to_lab", &color::rgb_to_lab, WithoutGil());
  module.def("lab_affine", &color::lab_affine, WithoutGil());
  module.def("gamut_weights", &color::gamut_weights, WithoutGil());
  module.def("gamut_counts", &color::gamut_counts, WithoutGil());
  module.def("gamut_blend", &color::gamut_blend, WithoutGil());
  module.def("look_up", &color::look_up, WithoutGil());
  module.def("replace_colours", &color::replace_colours, WithoutGil());
}
