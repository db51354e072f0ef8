#include "bindings/bindings.h"
#include "overspill/error.h"

namespace nb = nanobind;

NB_MODULE(_core, module) {
  // Tensors that a program still holds at exit are not leaks worth a page of warnings.
  nb::set_leak_warnings(false);

  // The translator registered last is tried first, so the base class comes first.
  const nb::exception<overspill::Error> error(module, "Error", PyExc_RuntimeError);
  const nb::exception<overspill::ConfigError> config(module, "ConfigError", error);
  const nb::exception<overspill::StorageError> storage(module, "StorageError", error);
  const nb::exception<overspill::CheckpointError> checkpoint(module, "CheckpointError", error);

  overspill::bind_optimizer(module);
  overspill::bind_engine(module);
  overspill::bind_config(module);
}
