#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "dlio/layout.h"
#include "overspill/error.h"

namespace overspill::dlio {

using Overrides = std::vector<std::string>;

inline Workload workload_from(const std::string& text, const Overrides& overrides = {}) {
  return read_workload(parse_document(text, "w.yaml"), overrides);
}

// Fails unless `action` throws a Kind whose message has `part` in it.
template <typename Kind = ConfigError, typename Action>
void expect_error(const Action& action, const std::string& part) {
  try {
    action();
    ADD_FAILURE() << "no error with: " << part;
  } catch (const Kind& error) {
    EXPECT_NE(std::string(error.what()).find(part), std::string::npos)
        << error.what() << "\nlacks: " << part;
  }
}

// 40 layers of a 1 MiB and a 1 GiB tensor, in the old key layout.
inline constexpr const char* kOldLayout = R"(model: forty
checkpoint:
  type: all_ranks
  model_size: 0
  num_layers: 40
  tensor_parallelism: 4
  pipeline_parallelism: 8
  layer_parameters: [1048576, 1073741824]
)";

}  // namespace overspill::dlio
