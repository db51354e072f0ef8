// A config as it was written, whatever its format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace overspill {

inline constexpr size_t kMaxConfigBytes = size_t{1} << 20;
inline constexpr size_t kMaxConfigDepth = 32;
inline constexpr size_t kMaxConfigValues = 20'000;

// Scalars stay text until a key asks for a type, so 8, 8.0 and "8" are alike.
struct ConfigValue {
  enum class Kind : uint8_t { kNull, kScalar, kList, kBlock };

  Kind kind = Kind::kNull;
  int line = 0;     // of its key, if it has one
  std::string key;  // in a block; duplicates are kept
  std::string text;
  std::vector<ConfigValue> children;

  [[nodiscard]] bool is_block() const { return kind == Kind::kBlock; }
  [[nodiscard]] bool is_auto() const;
  [[nodiscard]] bool is_unset() const;                 // null, "none" or "auto"
  [[nodiscard]] std::optional<double> number() const;  // may be infinite, but not NaN
  [[nodiscard]] std::optional<bool> flag() const;
  [[nodiscard]] bool means_same_as(const ConfigValue& other) const;
  [[nodiscard]] std::string describe() const;  // short, for messages
};

struct ConfigDocument {
  std::string name;
  bool has_lines = true;
  ConfigValue root;

  [[nodiscard]] std::string where(int line) const;  // "ds.json, line 3"
  [[noreturn]] void fail(int line, std::string_view problem) const;

  // For parsers: fails if the document has outgrown the limits.
  void check_limits(int line, size_t depth, size_t values) const;
};

// Both take UTF-8 with "\n" line ends, and `document` for its name.
ConfigValue parse_hjson(std::string_view text, const ConfigDocument& document);
ConfigValue parse_yaml(std::string_view text, const ConfigDocument& document);

// `bytes` are in any encoding that decode() knows. The name's extension picks the format.
ConfigDocument parse_document(std::string_view bytes, std::string name, bool has_lines = true);
ConfigDocument read_document(const std::filesystem::path& file);

}  // namespace overspill
