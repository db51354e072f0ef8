#include "config/inline.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "config/text.h"

namespace overspill {
namespace {

// Either alphabet, with or without padding.
std::optional<std::string> from_base64(std::string_view text) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
  while (text.ends_with('=')) text.remove_suffix(1);
  std::string bytes;
  uint32_t bits = 0;
  uint32_t count = 0;
  for (char c : text) {
    if (c == '\n') continue;  // base64(1) wraps its lines
    if (c == '+') c = '-';
    if (c == '/') c = '_';
    const size_t digit = kDigits.find(c);
    if (digit == std::string_view::npos) return std::nullopt;
    bits = (bits << 6U) | static_cast<uint32_t>(digit);
    count += 6;
    if (count >= 8) {
      count -= 8;
      bytes += static_cast<char>(bits >> count);
    }
  }
  return bytes;
}

bool has_keys(std::string_view text) {
  return text.find(':') != std::string_view::npos || trimmed(text) == "{}";
}

// Many names of files are valid base64, but of noise.
bool is_text(std::string_view bytes) {
  const auto control = [](unsigned char c) {
    return c < ' ' && c != '\n' && c != '\r' && c != '\t';
  };
  return valid_utf8(bytes) == bytes && std::ranges::none_of(bytes, control);
}

}  // namespace

std::optional<ConfigDocument> parse_inline(std::string_view text) {
  text = trimmed(text);
  if (text.starts_with('{') && has_keys(text)) return parse_document(text, "inline JSON");
  const std::optional<std::string> bytes = from_base64(text);
  // Without a brace, a short name could pass for a key and a value by chance.
  constexpr size_t kShortestWithoutBrace = 10;
  if (!bytes || !is_text(*bytes) || !has_keys(*bytes) ||
      (!bytes->starts_with('{') && bytes->size() < kShortestWithoutBrace)) {
    return std::nullopt;
  }
  return parse_document(*bytes, "base64 JSON");
}

}  // namespace overspill
