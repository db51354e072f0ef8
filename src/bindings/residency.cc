// The device cache's instance of Residency, and the sizes of that cache. The GIL is the lock.
#include "store/residency.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "store/budget.h"
#include "store/device_budget.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace overspill {
namespace {

using Sizes = std::pair<uint64_t, uint64_t>;  // of the window and of the resident area

// Python may destroy a slot at any time, so the calls below return offsets and keys, never slots.
struct PythonSlot : PlainTenant {
  PythonSlot(Residency& owner, uint64_t room, Role tensor_role, uint64_t order_key)
      : PlainTenant(room, tensor_role, order_key), residency(owner) {
    if (key != 0) residency.add(*this);
  }
  ~PythonSlot() override {
    residency.evict(*this);
    residency.remove(*this);
  }

  Residency& residency;
};

std::vector<uint64_t> offsets_of(const std::vector<Tenant*>& tenants) {
  std::vector<uint64_t> offsets;
  offsets.reserve(tenants.size());
  for (const Tenant* tenant : tenants) offsets.push_back(tenant->offset_bytes());
  return offsets;
}

std::optional<std::pair<uint64_t, std::vector<uint64_t>>> find_vacancy(const Residency& self,
                                                                       uint64_t size_bytes,
                                                                       Need need) {
  const auto vacancy = self.find_vacancy(size_bytes, need);
  if (!vacancy) return std::nullopt;
  return std::pair(vacancy->offset_bytes, offsets_of(vacancy->occupants));
}

}  // namespace

void bind_residency(nb::module_& module) {
  module.def("least_cache_bytes", &least_cache_bytes, "largest_tensor_bytes"_a);
  module.def(
      "divide_device_budget",
      [](uint64_t budget_bytes, uint64_t largest_bytes, uint64_t operand_bytes) {
        const Areas areas = divide_device_budget(budget_bytes, largest_bytes, operand_bytes);
        return Sizes(areas.window_bytes, areas.resident_bytes);
      },
      "budget_bytes"_a, "largest_tensor_bytes"_a, "operand_bytes"_a = 0);

  module.def("share_device", &share_device, "resident_bytes"_a, "needs"_a);
  nb::enum_<Kind>(module, "Kind", nb::is_arithmetic())
      .value("FROZEN", Kind::kFrozen)
      .value("TRAINED", Kind::kTrained)
      .value("GRADIENT", Kind::kGradient)
      .value("STATE", Kind::kState)
      .value("CARRY", Kind::kCarry);

  module.attr("GRADIENT_KEY_BIT") = kGradientKeyBit;
  nb::enum_<Role>(module, "Role")
      .value("WEIGHT", Role::kWeight)
      .value("GRADIENT", Role::kGradient)
      .value("STATE", Role::kState);
  nb::enum_<Contents>(module, "Contents")
      .value("INCOMPLETE", Contents::kIncomplete)
      .value("CLEAN", Contents::kClean)
      .value("DIRTY", Contents::kDirty);
  nb::enum_<Need>(module, "Need").value("CHEAP", Need::kCheap).value("CERTAIN", Need::kCertain);

  nb::class_<Residency> residency(module, "Residency");
  nb::class_<Tenant>(module, "Tenant")
      .def_ro("room_bytes", &Tenant::room_bytes)
      .def_rw("pins", &Tenant::pins)
      .def_prop_ro("is_placed", &Tenant::placed)
      .def_prop_ro("is_held", &Tenant::held)
      .def_prop_ro("is_resident", &Tenant::resident)
      .def_prop_ro("offset", &Tenant::offset_bytes);
  nb::class_<PythonSlot, Tenant>(module, "Slot")
      .def(nb::init<Residency&, uint64_t, Role, uint64_t>(), "residency"_a, "room_bytes"_a,
           "role"_a, "key"_a = 0, nb::keep_alive<1, 2>())
      .def_rw("contents", &PythonSlot::state);
  residency.def("__init__", [](Residency* self) { new (self) Residency(kDevicePolicy); })
      .def_prop_ro("resident_bytes", &Residency::resident_bytes)
      .def("displaced_by",
           [](const Residency& self, Sizes sizes) {
             return offsets_of(self.displaced_by({sizes.first, sizes.second}));
           })
      .def("resize", [](Residency& self, Sizes sizes) { self.resize({sizes.first, sizes.second}); })
      .def("make_resident", &Residency::make_resident)
      .def("find_vacancy", &find_vacancy, "Its offset, and the offsets of the slots to evict.")
      .def("place", &Residency::place)
      .def("evict", &Residency::evict)
      .def("hand_over", &Residency::hand_over)
      .def("tick", &Residency::tick)
      .def("touch", &Residency::touch)
      .def("record", &Residency::record, "tenant"_a, "first_chunk"_a = 0, "end_chunk"_a = 0)
      .def("begin_hold", &Residency::begin_hold)
      .def("hold", &Residency::hold)
      .def("end_hold", [](Residency& self) { self.end_hold(); })
      .def("record_step", &Residency::record_step)
      .def("look_ahead", &Residency::look_ahead)
      .def("lacking_keys", &Residency::lacking_keys)
      .def("expected_keys", &Residency::expected_keys);
}

}  // namespace overspill
