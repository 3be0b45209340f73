#include "common/bindings.h"

#include "color/kernels.h"

namespace pybind11::detail {

// A struct of floats, from a flat tuple.
template <class Floats>
  requires std::is_same_v<Floats, hpkern::color::StainSpace> ||
           std::is_same_v<Floats, hpkern::color::Scaling> ||
           std::is_same_v<Floats, hpkern::color::Fade>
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

bool log_affine(Launch launch, Arg images, Arg out, Arg alpha, Arg beta, Arg matrix, Arg bound,
                const StainSpace& space, const Scaling& scaling) {
  const LogAffineBatch batch = batch_of(alpha, beta, matrix, space);
  return map_images(launch, images, out,
                    bound ? AnyBatch(BoundedBatch{batch, bound.as<float>()}) : batch, scaling);
}

void backward(Launch launch, Arg images, Arg grad_out, Arg grad_images, Arg partials, Arg alpha,
              Arg beta, const StainSpace& space, const Scaling& scaling, int tile) {
  log_affine_backward(launch, images, grad_out, grad_images, partials,
                      batch_of(alpha, beta, {}, space), scaling, tile);
}

bool hsv(Launch launch, Arg images, Arg out, Arg hue, Arg saturation, const Scaling& scaling) {
  return map_images(launch, images, out, HsvBatch{hue.as<float>(), saturation.as<float>()},
                    scaling);
}

}  // namespace
}  // namespace hpkern::color

void hpkern::bind_color(pybind11::module_ module) {
  module.def("log_affine", &color::log_affine, WithoutGil());
  module.def("log_affine_backward", &color::backward, WithoutGil());
  module.def("hsv", &color::hsv, WithoutGil());
  if (!color::separate) return;
  module.def("separate", &color::separate, WithoutGil());
  module.def("combine", &color::combine, WithoutGil());
  module.def("chain", &color::chain, WithoutGil());
  module.def("paint", &color::paint, WithoutGil());
}
