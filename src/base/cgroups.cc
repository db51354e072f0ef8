#include "base/cgroups.h"

#include <fmt/format.h>

#include <fstream>
#include <string>

namespace overspill {

std::vector<std::filesystem::path> cgroup_folders(const std::filesystem::path& root,
                                                  std::string_view controller) {
  std::vector<std::filesystem::path> folders;
  std::ifstream stream(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (std::getline(stream, id, ':') && std::getline(stream, controllers, ':') &&
         std::getline(stream, group)) {
    const std::string listed = fmt::format(",{},", controllers);
    if (listed.find(fmt::format(",{},", controller)) == std::string::npos) continue;
    folders.push_back(root / "sys/fs/cgroup" / controller);
    for (const auto& part : std::filesystem::path(group).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

}  // namespace overspill
