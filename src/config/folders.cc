#include "config/folders.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "overspill/config.h"
#include "overspill/error.h"

namespace overspill {
namespace {

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// Empty if it is not known. An empty `user` is the current one.
std::string home_of(const std::string& user) {
  if (user.empty() && !environment("HOME").empty()) return environment("HOME");
  constexpr size_t kRecordBytes = 16384;
  std::vector<char> buffer(kRecordBytes);
  passwd record{};
  passwd* found = nullptr;
  const int error = user.empty()
                        ? getpwuid_r(getuid(), &record, buffer.data(), buffer.size(), &found)
                        : getpwnam_r(user.c_str(), &record, buffer.data(), buffer.size(), &found);
  return error == 0 && found != nullptr ? found->pw_dir : "";
}

}  // namespace

std::optional<std::string> expand_home(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t end = std::min(path.find('/'), path.size());
  const std::string home = home_of(path.substr(1, end - 1));
  if (home.empty()) return std::nullopt;
  return home + path.substr(end);
}

std::filesystem::path default_path() {
  // The XDG specification says to ignore a relative path.
  const std::filesystem::path cache = environment("XDG_CACHE_HOME");
  if (cache.is_absolute()) return cache / "overspill";
  const std::optional<std::string> path = expand_home("~/.cache/overspill");
  if (!path) throw ConfigError("This user has no home folder. Name a folder in overspill.paths.");
  return *path;
}

}  // namespace overspill
