#include "config/tree.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "config/text.h"

namespace overspill {
namespace {

using Kind = ConfigValue::Kind;

std::string_view take_name(std::string_view& path) {
  const std::string_view name = path.substr(0, path.find('.'));
  path.remove_prefix(std::min(name.size() + 1, path.size()));
  return name;
}

std::string json_string(std::string_view text) {
  std::string json = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') json += '\\';
    json += static_cast<unsigned char>(c) < ' ' ? fmt::format("\\u{:04x}", int{c}) : std::string{c};
  }
  return json + '"';
}

std::string json_number(double number, std::string_view text) {
  constexpr double kLargestExact = 0x1p53;
  // JSON has no word for infinity, but its readers overflow to it.
  if (std::isinf(number)) return number > 0 ? "1e999" : "-1e999";
  if (std::abs(number) < kLargestExact && number == std::floor(number)) {
    return fmt::format("{}", static_cast<int64_t>(number));
  }
  const bool digits = text.find_first_not_of("0123456789") == std::string_view::npos;
  return digits && !text.starts_with('0') ? std::string(text) : fmt::format("{}", number);
}

std::string json_scalar(const ConfigValue& value) {
  if (value.is_auto()) return R"("auto")";
  if (value.quoted) return json_string(value.text);
  if (const std::optional<double> number = value.number()) return json_number(*number, value.text);
  if (const std::optional<bool> flag = value.flag()) return *flag ? "true" : "false";
  return folded(value.text) == "null" ? "null" : json_string(value.text);
}

}  // namespace

ConfigValue make_scalar(std::string_view text, int line) {
  ConfigValue value;
  value.kind = Kind::kScalar;
  value.line = line;
  value.text = text;
  return value;
}

ConfigValue make_block(int line) {
  ConfigValue value;
  value.kind = Kind::kBlock;
  value.line = line;
  return value;
}

const ConfigValue* find_member(const ConfigValue& block, std::string_view name) {
  if (!block.is_block()) return nullptr;
  const std::string wanted = folded(name);
  for (const ConfigValue& member : block.children) {
    if (folded(member.key) == wanted) return &member;
  }
  return nullptr;
}

const ConfigValue* find_path(const ConfigValue& root, std::string_view path) {
  const ConfigValue* value = &root;
  while (value != nullptr && !path.empty()) value = find_member(*value, take_name(path));
  return value;
}

void put_member(ConfigValue& block, ConfigValue member) {
  const auto found = std::ranges::find(block.children, member.key, &ConfigValue::key);
  if (found == block.children.end()) {
    block.children.push_back(std::move(member));
  } else if (found->is_block() && member.is_block()) {
    for (ConfigValue& child : member.children) put_member(*found, std::move(child));
  } else {
    *found = std::move(member);
  }
}

ConfigValue& block_at(ConfigValue& root, std::string_view path) {
  if (path.empty()) return root;
  const std::string_view name = take_name(path);
  ConfigValue block = make_block();
  block.key = name;
  put_member(root, std::move(block));
  return block_at(*std::ranges::find(root.children, name, &ConfigValue::key), path);
}

void put_path(ConfigValue& root, std::string_view path, ConfigValue value) {
  const size_t start = path.rfind('.') + 1;
  value.key = path.substr(start);
  put_member(block_at(root, path.substr(0, start)), std::move(value));
}

std::string json_text(const ConfigValue& value) {
  if (value.kind == Kind::kNull) return "null";
  if (value.kind == Kind::kScalar) return json_scalar(value);
  std::vector<std::string> parts;
  for (const ConfigValue& child : value.children) {
    if (!value.is_block()) {
      parts.push_back(json_text(child));
    } else if (!child.is_comment()) {
      parts.push_back(fmt::format("{}: {}", json_string(child.key), json_text(child)));
    }
  }
  const std::string inside = fmt::format("{}", fmt::join(parts, ", "));
  return value.is_block() ? '{' + inside + '}' : '[' + inside + ']';
}

}  // namespace overspill
