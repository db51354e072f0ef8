// An open by several ranks: rank 0 chooses the candidates, and all verify each one.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "checkpoint/disk.h"

namespace overspill {

// Opens and verifies one candidate. The empty tag stands for the folder itself.
using Opener = std::function<Checkpoint(const std::string& tag)>;
inline Path folder_of(const Path& root, const std::string& tag) {
  return tag.empty() ? root : root / tag;
}

// Returns the last candidate that it has opened, or none.
using Chooser = std::function<std::optional<Checkpoint>(const Disk&, const Opener&)>;

// `choose` runs on rank 0. All ranks get its warnings, and its result or its error.
std::optional<Checkpoint> open_jointly(const Path& folder, const OpenOptions& options,
                                       const CheckpointIo& io, const Chooser& choose);

}  // namespace overspill
