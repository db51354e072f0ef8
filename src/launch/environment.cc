#include "launch/environment.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <filesystem>

#include "config/text.h"
#include "launch/lines.h"
#include "overspill/error.h"

namespace overspill::launch {
namespace {

namespace fs = std::filesystem;

constexpr std::array kForwardedPrefixes{"NCCL",   "MLFLOW", "MV2",        "UCX",
                                        "PYTHON", "GLOO_",  "OVERSPILL_", "OMP_NUM_THREADS"};

bool is_variable_name(std::string_view name) {
  const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  return !name.empty() && !whole_number(name.substr(0, 1)) && std::ranges::all_of(name, allowed);
}

bool is_quoted(std::string_view value, char quote) {
  return value.size() >= 2 && value.starts_with(quote) && value.ends_with(quote);
}

}  // namespace

Environment current_environment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const size_t equals = text.find('=');
    if (equals != std::string_view::npos) {
      environment.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return environment;
}

std::string value_of(const Environment& environment, const std::string& name) {
  const auto found = environment.find(name);
  return found == environment.end() ? "" : found->second;
}

Environment parse_environment_file(std::string_view bytes, const std::string& file,
                                   const Warn& warn) {
  Environment variables;
  for_each_line(bytes, file, [&](std::string_view line) {
    if (line.starts_with("export ")) line.remove_prefix(line.find(' '));
    const size_t equals = line.find('=');
    const std::string name(trimmed(line.substr(0, equals)));
    // The line may hold a secret, so the messages do not repeat it.
    if (equals == std::string_view::npos || !is_variable_name(name) ||
        line.find('\0') != std::string_view::npos) {
      throw ConfigError("this sets no variable. Write NAME=VALUE, or start the line with #.");
    }
    if (line.find(kReplacement) != std::string_view::npos) {
      throw ConfigError(fmt::format("the value of {} is not UTF-8. Save the file as UTF-8.", name));
    }
    std::string_view value = trimmed(line.substr(equals + 1));
    if (value.find('$') != std::string_view::npos && !is_quoted(value, '\'')) {
      warn(fmt::format(
          "{}: the $ in {} is not expanded. If it should be, set it in a --venv_script; if not, "
          "put the value in single quotes.",
          valid_utf8(file), name));
    }
    if (is_quoted(value, '\'') || is_quoted(value, '"')) value = value.substr(1, value.size() - 2);
    variables[name] = value;
  });
  return variables;
}

Environment read_environment_files(const Environment& own, const Warn& warn) {
  const std::string chosen = value_of(own, "DS_ENV_FILE");
  const fs::path name = chosen.empty() ? ".deepspeed_env" : chosen;
  Environment variables;
  fs::path last;
  for (const fs::path& file : {value_of(own, "HOME") / name, name}) {
    std::error_code error;
    if (!fs::exists(file, error) || fs::equivalent(file, last, error)) continue;
    last = file;
    const std::string bytes = read_small_file(file, kMaxFileBytes, "Cannot read",
                                              "Make it a readable file, or remove it.");
    for (const auto& [key, value] : parse_environment_file(bytes, file, warn)) {
      variables[key] = value;
    }
  }
  if (!chosen.empty() && last.empty()) {
    throw ConfigError(fmt::format(
        R"(DS_ENV_FILE names "{}", which is not here or in the home folder. Correct or unset it.)",
        valid_utf8(chosen)));
  }
  return variables;
}

Environment forwarded_variables(const Environment& own) {
  Environment variables;
  for (const auto& variable : own) {
    const auto starts = [&](const char* prefix) { return variable.first.starts_with(prefix); };
    if (is_variable_name(variable.first) && std::ranges::any_of(kForwardedPrefixes, starts)) {
      variables.insert(variable);
    }
  }
  if (own.contains("AISC_JOB_NAME")) {  // On such a cluster each host names its own adapters.
    variables.erase("NCCL_IB_HCA");
    variables.erase("UCX_NET_DEVICES");
  }
  return variables;
}

}  // namespace overspill::launch
