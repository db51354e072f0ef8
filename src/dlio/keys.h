// The keys of a DLIO workload file, with the overrides applied.
#pragma once

#include <deque>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "config/setting.h"

namespace overspill::dlio {

class WorkloadKeys {
 public:
  // An override is `a.b=value`, or Hydra's `++workload.a.b=value`; the last one wins. Throws
  // ConfigError for an unknown key, and for keys of both layouts.
  WorkloadKeys(ConfigDocument file, std::span<const std::string> overrides);
  WorkloadKeys(const WorkloadKeys&) = delete;
  WorkloadKeys& operator=(const WorkloadKeys&) = delete;

  // Points into this object.
  [[nodiscard]] Setting operator[](std::string_view path) const;
  [[nodiscard]] bool old_layout() const { return old_layout_; }
  // DLIO's keys and sections that were given, and mean nothing to this benchmark.
  [[nodiscard]] const std::vector<std::string>& ignored() const { return ignored_; }

 private:
  void add_block(const ConfigDocument& document, const ConfigValue& block, std::string_view prefix);
  void add(const Setting& setting);
  void choose_layout();

  std::deque<ConfigDocument> documents_;
  std::map<std::string, Setting, std::less<>> settings_;
  std::vector<std::string> ignored_;
  bool old_layout_ = false;
};

}  // namespace overspill::dlio
