#pragma once

#include <nanobind/nanobind.h>

namespace overspill {

void bind_config(nanobind::module_& module);
void bind_engine(nanobind::module_& module);
void bind_optimizer(nanobind::module_& module);

}  // namespace overspill
