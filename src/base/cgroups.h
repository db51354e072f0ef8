// The control groups that limit this process.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace overspill {

// The folders of this process's group and of all that enclose it, whether or not they exist: a
// container may see its own group at the mount point, and none of the folders below. `controller`
// names a hierarchy of version 1, such as "cpu"; an empty name is version 2. `root` stands for "/".
std::vector<std::filesystem::path> cgroup_folders(const std::filesystem::path& root,
                                                  std::string_view controller);

}  // namespace overspill
