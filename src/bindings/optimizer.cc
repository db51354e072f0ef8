#include "overspill/optimizer.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "overspill/error.h"
#include "overspill/size.h"

namespace nb = nanobind;

namespace overspill {

void bind_optimizer(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("BYTE", DType::kByte)
      .value("BFLOAT16", DType::kBFloat16)
      .value("FLOAT16", DType::kFloat16)
      .value("FLOAT32", DType::kFloat32)
      .value("FLOAT64", DType::kFloat64);

  nb::enum_<Algorithm>(module, "Algorithm")
      .value("ADAMW", Algorithm::kAdamW)
      .value("ADAM", Algorithm::kAdam)
      .value("SGD", Algorithm::kSgd)
      .value("LION", Algorithm::kLion)
      .value("ADAGRAD", Algorithm::kAdagrad);

  nb::class_<UpdateRule>(module, "UpdateRule")
      .def(nb::init<>())
      .def_rw("algorithm", &UpdateRule::algorithm)
      .def_rw("step", &UpdateRule::step)
      .def_rw("gradient_scale", &UpdateRule::gradient_scale)
      .def_rw("lr", &UpdateRule::lr)
      .def_rw("weight_decay", &UpdateRule::weight_decay)
      .def_rw("maximize", &UpdateRule::maximize)
      .def_rw("beta1", &UpdateRule::beta1)
      .def_rw("beta2", &UpdateRule::beta2)
      .def_rw("eps", &UpdateRule::eps)
      .def_rw("amsgrad", &UpdateRule::amsgrad)
      .def_rw("bias_correction", &UpdateRule::bias_correction)
      .def_rw("momentum", &UpdateRule::momentum)
      .def_rw("dampening", &UpdateRule::dampening)
      .def_rw("nesterov", &UpdateRule::nesterov)
      .def_rw("lr_decay", &UpdateRule::lr_decay);

  module.def(
      "accumulate_gradient",
      [](DType type, const Memory& sum, const Memory& carry, const Memory& part, float factor) {
        if (carry.size() != sum.size() || part.size() != sum.size()) {
          throw Error("A gradient, its carry and the part to add must have the same size.");
        }
        accumulate_gradient({.type = type,
                             .count = sum.size() / sizeof(int16_t),
                             .sum = sum.data(),
                             .carry = reinterpret_cast<int16_t*>(carry.data()),
                             .part = part.data()},
                            factor);
      },
      nb::arg("dtype"), nb::arg("sum").noconvert(), nb::arg("carry").noconvert(), nb::arg("part"),
      nb::arg("factor"), ReleaseGil());
  module.def("moment_count", &moment_count, nb::arg("rule"));
  module.def("moment_type", &moment_type, nb::arg("dtype"));
  module.def("remainder_type", &remainder_type, nb::arg("dtype"));
  module.def("simd_target", &simd_target);
  module.def("simd_targets", &simd_targets);
  module.def("use_simd_target", &use_simd_target, nb::arg("name"));
  module.def("parse_size", &parse_size, nb::arg("text"));
  module.def("format_size", &format_size, nb::arg("n"));
}

}  // namespace overspill
