// GPT-NeoX's files, in which DeepSpeed's keys stand among those of the model and the data.
#include <fmt/format.h>

#include <utility>

#include "base/spelling.h"
#include "config/embedded.h"
#include "config/features.h"
#include "config/text.h"
#include "config/translation.h"
#include "config/tree.h"

namespace overspill {
namespace {

// Among a hundred keys that are ignored, a misspelt one of DeepSpeed's would go unseen.
bool is_misspelt(std::string_view name) {
  constexpr size_t kShortest = 8;
  constexpr size_t kLongest = 40;
  if (name.size() < kShortest || name.size() > kLongest) return false;
  const size_t slips = edit_distance(name, nearest_key("", name).path);
  return slips == 1 || slips == 2;
}

// Older files ask for bf16 with `type: bfloat16` in the fp16 block.
bool translate_fp16_block(const Setting& block, Translation& translation) {
  const ConfigValue* type = find_member(block.value(), "type");
  if (type == nullptr || !has_word("bfloat16 bf16", folded(type->text))) return false;
  translation.supply_precision("bf16", {block.document(), *type, "fp16.type"});
  return true;
}

void translate_own_key(const Setting& setting, const Key& key, Translation& translation) {
  if (key.kind == KeyKind::kMissing) {
    refuse_if_switched_on(setting, key);
  } else if (!setting.is_set()) {
    return;
  } else if (name_of(key) == "precision") {
    (void)setting.choice({"fp32", "fp16", "bfloat16", "bf16"});
    const std::string type = folded(setting.value().text);
    translation.supply_precision(type == "bfloat16" ? "bf16" : type, setting);
  } else {
    if (!setting.value().is_block()) setting.expected("a block of keys and values");
    for (const ConfigValue& member : setting.value().children) translation.keep(member);
  }
}

}  // namespace

ConfigDocuments from_neox(const ConfigDocument& document) {
  Translation translation(document);
  for (const ConfigValue& member : document.root.children) {
    const std::string name = folded(member.key);
    const Setting setting(document, member, excerpt(member.key));
    const Key* key = find_key("", name);
    if (const Key* own = find_key(kNeoxKeys, name)) {
      translate_own_key(setting, *own, translation);
    } else if (key == nullptr ? !is_misspelt(name) : key->kind == KeyKind::kForeign) {
      translation.ignore(member);
    } else if (name != "fp16" || !translate_fp16_block(setting, translation)) {
      translation.keep(member);
    }
  }
  // GPT-NeoX has all three by default. Its ramp is none of DeepSpeed's, and it spares some
  // parameters the decay, so no block here would give the same numbers.
  translation.warn(fmt::format(
      "{}: GPT-NeoX's own lr_decay_style, warmup and weight_decay are not applied. To have them, "
      "add a scheduler block and optimizer.params.weight_decay, or pass your own optimizer and "
      "scheduler to initialize.",
      document.name));
  return std::move(translation).finish();
}

}  // namespace overspill
