#pragma once

#include <gtest/gtest.h>

#include <fstream>
#include <initializer_list>
#include <string>
#include <string_view>

#include "overspill/config.h"
#include "overspill/error.h"
#include "support/temp_folder.h"

namespace overspill {

inline void write_file(const std::filesystem::path& path, std::string_view bytes) {
  std::filesystem::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << bytes;
}

inline Config from_file(std::string_view bytes, std::string_view name = "ds.json") {
  const TempFolder folder;
  write_file(folder.path() / name, bytes);
  return read_config(folder.path() / name);
}

inline testing::AssertionResult mentions(const std::string& text,
                                         std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    if (text.find(part) == std::string::npos) {
      return testing::AssertionFailure() << "no `" << part << "` in: " << text;
    }
  }
  return testing::AssertionSuccess();
}

// The message of the ConfigError that `action` throws.
template <typename Action>
std::string error_of(const Action& action) {
  try {
    (void)action();
  } catch (const ConfigError& error) {
    return error.what();
  }
  return "(accepted)";
}

inline std::string refusal(std::string_view bytes, std::string_view name = "ds.json") {
  return error_of([&] { return from_file(bytes, name); });
}

}  // namespace overspill
