// The one table of config keys.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace overspill {

enum class KeyKind : uint8_t {
  kHonoured,  // changes the maths or the storage; some reader takes its value
  kTuning,    // accepted with any value, and listed as needless
  kMissing,   // an error if it is switched on
  kForeign,   // shows that the file is another tool's

  kBlock,        // an unknown key inside gets a warning
  kStrictBlock,  // an unknown key inside is an error: ignoring it would spoil the run
  kOldName,      // of a block; ignored if the new name is there too
};

// A kMissing block with this detail is off unless an `enabled` inside it says otherwise.
inline constexpr std::string_view kOffUnlessEnabled = "enabled";

struct Key {
  std::string_view path;  // folded, with dots
  KeyKind kind;
  // kMissing: the values that leave it off, separated by spaces; none means "false".
  // kForeign: the tool. kOldName: the new name.
  std::string_view detail = "";
};

std::span<const Key> all_keys();

// `block` is empty or ends with a dot, and `name` is folded. Null if there is no such key.
const Key* find_key(std::string_view block, std::string_view name);

const Key* find_key(std::string_view path);

bool is_block(const Key& key);

// The key that an unknown one most likely stands for: the same name in another block, else the
// closest spelling in this one.
const Key& nearest_key(std::string_view block, std::string_view name);

}  // namespace overspill
