#include "launch/ssh.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "config/text.h"
#include "launch/environment.h"
#include "overspill/error.h"

namespace overspill::launch {
namespace {

// Those that leave ssh in the foreground with its input open, which is how a host is stopped.
constexpr std::string_view kSshSwitches = "46AaCKkqvx";
constexpr std::string_view kSshOptionsWithValue = "BbcFiJlmopS";

// As a shell splits and unquotes, but with nothing expanded.
Words split_words(std::string_view text, std::string_view source) {
  Words words;
  bool between = true;
  char quote = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (quote == 0 && std::isspace(static_cast<unsigned char>(c)) != 0) {
      between = true;
      continue;
    }
    if (between) words.emplace_back();
    between = false;
    if (c == '\\' && quote != '\'' && at + 1 < text.size()) {
      words.back() += text[++at];
    } else if (quote == 0 ? c == '\'' || c == '"' : c == quote) {
      quote = quote == 0 ? c : '\0';
    } else {
      words.back() += c;
    }
  }
  if (quote != 0) throw ConfigError(fmt::format("{} has an open {}. Close it.", source, quote));
  return words;
}

// They may have been written for pdsh, whose "-f 32" would make ssh connect to a host named 32.
void append_ssh_options(std::string_view text, std::string_view source, Words& command) {
  const Words words = split_words(text, source);
  for (size_t at = 0; at < words.size(); ++at) {
    const std::string& word = words[at];
    const size_t rest = word.find_first_not_of(kSshSwitches, 1);
    const bool has_value = rest != std::string::npos;
    const bool value_follows = has_value && rest + 1 == word.size();
    if (word.size() < 2 || word[0] != '-' || (value_follows && at + 1 == words.size()) ||
        (has_value && kSshOptionsWithValue.find(word[rest]) == std::string_view::npos)) {
      throw ConfigError(fmt::format(
          R"({} goes to ssh, not pdsh, and cannot have "{}" there. Use -{}, or with a value -{}.)",
          source, excerpt(word), fmt::join(kSshSwitches, " -"),
          fmt::join(kSshOptionsWithValue, " -")));
    }
    command.push_back(word);
    if (value_follows) command.push_back(words[++at]);
  }
}

}  // namespace

std::string shell_word(std::string_view text) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("_-+=.,:/@").find(c) != std::string_view::npos;
  };
  // zsh expands a word that starts with "=".
  if (!text.empty() && text[0] != '=' && std::ranges::all_of(text, plain)) return std::string(text);
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? std::string(R"('\'')") : std::string(1, c);
  return word + "'";
}

std::string shell_line(const Words& words) {
  std::string line;
  for (const std::string& word : words) line += (line.empty() ? "" : " ") + shell_word(word);
  return line;
}

std::string shell_assignments(const Environment& variables) {
  std::string text;
  for (const auto& [name, value] : variables) {
    text += fmt::format("{}={} ", name, shell_word(value));
  }
  return text;
}

Words ssh_command(const Options& options, const Environment& own) {
  if (!has_word("ssh pdsh", folded(options.launcher))) {
    throw ConfigError(fmt::format(
        "--launcher {} is not supported. Leave it out to use ssh, or have srun or mpirun start "
        "`overspill launch --no_ssh --node_rank N` once on each host.",
        excerpt(options.launcher)));
  }
  Words command{"ssh"};
  if (options.ssh_port) command.insert(command.end(), {"-p", std::to_string(*options.ssh_port)});
  append_ssh_options(options.launcher_args, "--launcher_args", command);
  append_ssh_options(value_of(own, "PDSH_SSH_ARGS_APPEND"), "PDSH_SSH_ARGS_APPEND", command);
  // ssh keeps the first value of an option, so the user's come before these. With them it never
  // waits for a password, or for a host that has gone silent.
  command.insert(command.end(), {"-T", "-oBatchMode=yes", "-oConnectTimeout=30",
                                 "-oServerAliveInterval=20", "--"});
  return command;
}

}  // namespace overspill::launch
