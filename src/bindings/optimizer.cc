#include "overspill/optimizer.h"

#include <fmt/format.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "overspill/decode.h"
#include "overspill/error.h"
#include "overspill/format.h"
#include "overspill/size.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace overspill {
namespace {

// A float, a bool or a pair of floats.
nb::object to_python(const Hyperparameter& declared, OptionValue value) {
  if (declared.kind == Hyperparameter::Kind::kAmount) return nb::float_(value.first);
  if (declared.kind == Hyperparameter::Kind::kBetas)
    return nb::make_tuple(value.first, value.second);
  return nb::bool_(value.first != 0);
}

nb::dict settings_of(const UpdateRule& rule) {
  nb::dict settings;
  for (const Hyperparameter& each : find_kernel(rule.algorithm).hyperparameters) {
    const bool is_field =
        each.name == "lr" || each.name == "weight_decay" || each.name == "maximize";
    if (is_field || rule.options.contains(each.name)) {
      settings[nb::cast(each.name)] = to_python(each, rule.get(each.name));
    }
  }
  return settings;
}

std::vector<std::pair<std::string_view, double>> state_of(const UpdateRule& rule) {
  std::vector<std::pair<std::string_view, double>> state;
  for (const StateOperand& each : state_operands(rule)) {
    state.emplace_back(each.name, each.starts_at.empty() ? 0 : rule.number(each.starts_at));
  }
  return state;
}

std::optional<std::string> conflict_of(const UpdateRule& rule) {
  const auto find = find_kernel(rule.algorithm).find_conflict;
  const auto conflict = find != nullptr ? find(rule) : std::nullopt;
  if (!conflict) return std::nullopt;
  return fmt::format("{} {}", conflict->hyperparameter, conflict->text);
}

void bind_kernels(nb::module_& module) {
  nb::class_<Hyperparameter>(module, "Hyperparameter")
      .def_ro("name", &Hyperparameter::name)
      .def_prop_ro("default",
                   [](const Hyperparameter& self) { return to_python(self, self.default_value); })
      .def_prop_ro("is_fixed", [](const Hyperparameter& self) {
        return self.kind == Hyperparameter::Kind::kFixedFlag;
      });

  nb::class_<StateOperand>(module, "StateOperand")
      .def_ro("name", &StateOperand::name)
      .def_ro("only_with", &StateOperand::only_with);

  nb::class_<Kernel>(module, "Kernel")
      .def_ro("name", &Kernel::name)
      .def_ro("family", &Kernel::family)
      .def_ro("summary", &Kernel::summary)
      .def_ro("hyperparameters", &Kernel::hyperparameters, nb::rv_policy::copy)
      .def_ro("state", &Kernel::state, nb::rv_policy::copy)
      .def_ro("counts_steps", &Kernel::counts_steps);
  module.def("kernels", [] {
    std::vector<Kernel> copies;
    for (const Kernel* kernel : kernels()) copies.push_back(*kernel);
    return copies;
  });

  nb::class_<UpdateRule>(module, "UpdateRule")
      .def(nb::init<>())
      .def_rw("algorithm", &UpdateRule::algorithm)
      .def_rw("step", &UpdateRule::step)
      .def_rw("gradient_scale", &UpdateRule::gradient_scale)
      .def_rw("lr", &UpdateRule::lr)
      .def_rw("weight_decay", &UpdateRule::weight_decay)
      .def(
          "set",
          [](UpdateRule& self, std::string_view name, double first, double second) {
            self.set(name, {first, second});
          },
          "name"_a, "first"_a, "second"_a = 0)
      .def_prop_ro("kernel", [](const UpdateRule& self) { return find_kernel(self.algorithm); })
      .def_prop_ro("settings", &settings_of, "The hyperparameters that have been set, by name.")
      .def_prop_ro("state", &state_of, "The name and the first value of each state operand.")
      .def_prop_ro("conflict", &conflict_of);
}

using Extents = std::pair<size_t, size_t>;

void decode_blocks(const Memory& codes, const Memory& table, const Memory& scales,
                   const Memory& out, DType type, Extents shape, Extents block,
                   bool is_high_first) {
  const auto floats = [](const Memory& bytes) {
    return std::span(reinterpret_cast<const float*>(bytes.data()), bytes.size() / sizeof(float));
  };
  decode({std::span(codes.data(), codes.size()), floats(table), floats(scales), shape.first,
          shape.second, block.first, block.second, is_high_first},
         type, span_of(out));
}

}  // namespace

void bind_optimizer(nb::module_& module) {
  bind_kernels(module);
  nb::enum_<DType>(module, "DType")
      .value("BYTE", DType::kByte)
      .value("BFLOAT16", DType::kBFloat16)
      .value("FLOAT16", DType::kFloat16)
      .value("FLOAT32", DType::kFloat32)
      .value("FLOAT64", DType::kFloat64);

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
      "dtype"_a, "sum"_a.noconvert(), "carry"_a.noconvert(), "part"_a, "factor"_a, ReleaseGil());
  module.def("decode_blocks", &decode_blocks, "codes"_a.noconvert(), "table"_a.noconvert(),
             "scales"_a.noconvert(), "out"_a.noconvert(), "dtype"_a, "shape"_a, "block"_a,
             "is_high_first"_a, ReleaseGil());
  nb::class_<Format>(module, "Format")
      .def_ro("name", &Format::name)
      .def_ro("block_elements", &Format::block_elements)
      .def_ro("block_bytes", &Format::block_bytes)
      .def("size_bytes", &Format::size_bytes, "count"_a);
  module.def("find_format", &find_format, "name"_a, nb::rv_policy::reference);
  module.def("moment_count", &moment_count, "rule"_a);
  module.def("moment_type", &moment_type, "dtype"_a);
  module.def("remainder_type", &remainder_type, "dtype"_a);
  module.def("simd_target", &simd_target);
  module.def("simd_targets", &simd_targets);
  module.def("use_simd_target", &use_simd_target, "name"_a);
  module.def("parse_size", &parse_size, "text"_a);
  module.def("format_size", &format_size, "n"_a);
}

}  // namespace overspill
