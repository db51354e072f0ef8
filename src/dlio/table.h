#pragma once

#include <string>

#include "dlio/team.h"

namespace overspill::dlio {

// A report of report.h, for people: who writes what after a dry run, the metrics after a real one.
std::string format_report(const Json& report);

}  // namespace overspill::dlio
