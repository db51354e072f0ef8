// The note that a save leaves while it runs, from which the next one finishes or undoes it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/disk.h"

namespace overspill {

struct SaveId {
  std::string tag;
  uint64_t serial;
};

struct Journal {
  SaveId save;
  std::vector<SaveId> doomed;  // to be deleted once the save is committed
};

std::string to_text(const Journal& journal);

// None if there is none, or if it is torn, in which case its save had not begun.
std::optional<Journal> read_journal(const Disk& disk, const Path& root);

// Whether its manifest is in place. None if there is a manifest that cannot be read.
std::optional<bool> is_committed(const Disk& disk, const Path& root, const SaveId& save);

}  // namespace overspill
