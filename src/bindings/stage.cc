// What the stage shares with the engine: the allocator, the order of use and the sizes.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "engine/use_order.h"
#include "store/budget.h"
#include "store/range_allocator.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace overspill {

void bind_stage(nb::module_& module) {
  module.def("least_stage_bytes", &least_stage_bytes, "largest_tensor_bytes"_a);

  nb::class_<RangeAllocator>(module, "RangeAllocator")
      .def(nb::init<>())
      .def_prop_ro("used_bytes", &RangeAllocator::used_bytes)
      .def("allocate", &RangeAllocator::allocate, "size_bytes"_a)
      .def("release", &RangeAllocator::release, "offset"_a, "size_bytes"_a)
      .def("resize", &RangeAllocator::resize, "capacity_bytes"_a);

  nb::class_<UseOrder>(module, "UseOrder")
      .def(nb::init<>())
      .def(
          "record",
          [](UseOrder& self, uint64_t key, uint64_t size_bytes) {
            self.record({.key = key, .window_bytes = size_bytes});
          },
          "key"_a, "size_bytes"_a)
      .def("expected_keys", &UseOrder::expected_keys, "limit_bytes"_a, "stop_key"_a);
}

}  // namespace overspill
