// The reference page, made from the table of keys.
#include <fmt/format.h>

#include <algorithm>

#include "config/keys.h"
#include "overspill/config.h"

namespace overspill {
namespace {

constexpr std::string_view kHead = R"(# Config keys

<!-- Made from src/config/key_table.cc. tests/python/test_config.py says how to make it again. -->

Every key that Overspill knows. [Configuration](configuration.md) says how a file is read.

| Kind | What happens |
|---|---|
| Honoured | It shapes the run, as it does in DeepSpeed. |
| Needless | It only tunes or reports. Any value is accepted, and one log line lists such keys. |
| Overruled | It only lowers precision. The run stays in fp32, with a warning. |
| Refused | It is an error to switch it on. The default is the value that is accepted. |
| Translated | It is another tool's, and is read as DeepSpeed's keys. |
)";

std::string_view parent_of(const Key& key) {
  const size_t dot = key.path.rfind('.');
  return key.path.substr(0, dot == std::string_view::npos ? 0 : dot + 1);
}

std::string heading(std::string_view block) {
  if (block.empty()) return "Top level";
  if (block == kAccelerateKeys) return "In an accelerate file";
  if (block == kAccelerateBlockKeys) return "In an accelerate file's `deepspeed_config`";
  if (block == kNeoxKeys) return "In a GPT-NeoX file";
  block.remove_suffix(1);
  return fmt::format("`{}`\n\n{}", block, find_key(block)->meaning);
}

std::string row(const Key& key) {
  const auto cells = [&](std::string_view kind, std::string_view fallback,
                         std::string_view lead = "") {
    return fmt::format("| `{}` | {} | {} | {}{} |\n", name_of(key), kind, fallback, lead,
                       key.meaning);
  };
  switch (key.kind) {
    case KeyKind::kHonoured:
      return cells("Honoured", key.detail);
    case KeyKind::kOldName:
      return cells("Honoured", "");
    case KeyKind::kTuning:
      return cells("Needless", "");
    case KeyKind::kLossy:
      return cells("Overruled", fmt::format("`{}`", off_value(key)));
    case KeyKind::kMissing:
      return cells("Refused", fmt::format("`{}`", off_value(key)));
    case KeyKind::kForeign:
    case KeyKind::kTranslated:
      return cells("Translated", "",
                   key.kind == KeyKind::kForeign || key.detail.empty()
                       ? ""
                       : fmt::format("Read as `{}`. ", key.detail));
    case KeyKind::kBlock:
    case KeyKind::kStrictBlock:
      break;
  }
  return "";
}

}  // namespace

std::string config_keys_page() {
  std::vector<std::string_view> blocks;
  for (const Key& key : all_keys()) {
    if (!is_block(key) && std::ranges::find(blocks, parent_of(key)) == blocks.end()) {
      blocks.push_back(parent_of(key));
    }
  }
  std::string page(kHead);
  for (const std::string_view block : blocks) {
    page += fmt::format("\n## {}\n\n| Key | Kind | Default | Meaning |\n|---|---|---|---|\n",
                        heading(block));
    for (const Key& key : all_keys()) {
      if (parent_of(key) == block) page += row(key);
    }
  }
  return page;
}

}  // namespace overspill
