#include "checkpoint/journal.h"

#include <fmt/format.h>

#include "checkpoint/damage.h"
#include "checkpoint/json.h"
#include "checkpoint/names.h"

namespace overspill {
namespace {

std::string to_text(const SaveId& save) {
  return fmt::format(R"({{"tag": {}, "serial": {}}})", quoted_text(save.tag), save.serial);
}

SaveId parse_id(const Json& json) {
  SaveId save{text_of(json, "tag"), number_of(json, "serial")};
  if (!is_plain_name(save.tag)) throw Malformed("a tag leads out of the folder");
  return save;
}

}  // namespace

std::string to_text(const Journal& journal) {
  std::string doomed;
  for (const SaveId& save : journal.doomed) doomed += (doomed.empty() ? "" : ", ") + to_text(save);
  return seal(fmt::format(R"("save": {}, "doomed": [{}])", to_text(journal.save), doomed));
}

std::optional<Journal> read_journal(const Disk& disk, const Path& root) {
  if (disk->kind_of(root / kJournalName) != Kind::kFile) return std::nullopt;
  try {
    const std::string text = disk.read_text(root / kJournalName, kMostManifestBytes);
    if (!is_sealed(text)) return std::nullopt;
    const Json json = parse_object(text);
    Journal journal{parse_id(field(json, "save", Json::value_t::object)), {}};
    for (const Json& save : field(json, "doomed", Json::value_t::array)) {
      journal.doomed.push_back(parse_id(save));
    }
    return journal;
  } catch (const Malformed&) {
    return std::nullopt;
  } catch (const Damage&) {
    return std::nullopt;
  }
}

std::optional<bool> is_committed(const Disk& disk, const Path& root, const SaveId& save) {
  if (disk->kind_of(root / save.tag / kManifestName) == Kind::kMissing) return false;
  try {
    return disk.read_manifest(root / save.tag).serial == save.serial;
  } catch (const CheckpointError&) {
    return std::nullopt;
  }
}

}  // namespace overspill
