#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "config/document.h"
#include "config/keys.h"
#include "config/setting.h"

namespace overspill {

// Sorts the keys of documents by the table in keys.h, and keeps the honoured ones for the readers.
class Settings {
 public:
  // Throws ConfigError for a key that is refused. `document` overrides those added before it, and
  // must outlive this object.
  void add(const ConfigDocument& document);

  // `path` is that of an honoured key in the table.
  Setting take(std::string_view path);

  // The keys under `prefix` that are set, but that nobody took.
  [[nodiscard]] std::vector<Setting> untaken(std::string_view prefix) const;

  // Throws for an unknown key in a strict block. It comes after the readers, since an unsupported
  // optimizer is the better error than one of its parameters.
  void refuse_unknown_keys() const;

  [[nodiscard]] bool is_override(const Setting& setting) const {
    return &setting.document() != first_;
  }
  void warn(std::string text);
  void add_needless(std::string_view path);  // `path` must outlive this object
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }
  [[nodiscard]] std::string needless_note() const;

 private:
  struct Entry {
    Setting setting;
    bool taken = false;
  };

  // `prefix` is empty for the whole document, else the block's path and a dot.
  void add_members(const Setting& block, const std::string& prefix, bool strict);
  void add_known(const Setting& setting, const Key& key, const ConfigValue& parent);
  void add_block(const Setting& setting, const Key& key);
  void add_unknown(const Setting& setting, const std::string& prefix, bool strict);

  const ConfigDocument* first_ = nullptr;
  std::map<std::string, Entry, std::less<>> entries_;
  std::vector<std::string_view> needless_;
  std::vector<std::string> warnings_;
  std::string unknown_key_error_;
};

}  // namespace overspill
