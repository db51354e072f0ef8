#include <fmt/format.h>
#include <fmt/ranges.h>
#include <hwy/targets.h>

#include "optim/kernels.h"
#include "overspill/error.h"

namespace overspill {
namespace {

// Best first. Asked only once, because Highway's answer narrows when a target is forced.
const std::vector<int64_t>& available_targets() {
  static const std::vector<int64_t> kTargets = hwy::SupportedAndGeneratedTargets();
  return kTargets;
}

}  // namespace

std::string simd_target() { return hwy::TargetName(dispatched_target()); }

std::vector<std::string> simd_targets() {
  std::vector<std::string> names;
  for (const int64_t target : available_targets()) names.emplace_back(hwy::TargetName(target));
  return names;
}

void use_simd_target(std::string_view name) {
  if (name.empty()) return hwy::SetSupportedTargetsForTest(0);
  for (const int64_t target : available_targets()) {
    if (name == hwy::TargetName(target)) return hwy::SetSupportedTargetsForTest(target);
  }
  throw ConfigError(fmt::format(R"("{}" is not a SIMD target of this machine. Choose from {}.)",
                                name, fmt::join(simd_targets(), ", ")));
}

}  // namespace overspill
