#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace overspill {

// One of the folders that data is striped over.
struct DriveStats {
  std::filesystem::path path;
  uint64_t stored_bytes = 0;
  // Of its file system. Measured only where the folders lie on more than one.
  std::optional<double> bytes_per_second;
};

}  // namespace overspill
