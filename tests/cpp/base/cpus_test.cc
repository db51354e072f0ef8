#include "base/cpus.h"

#include <gtest/gtest.h>

#include <fstream>
#include <thread>

#include "support/temp_folder.h"

namespace overspill {
namespace {

TEST(Cpus, TheQuotaIsTheLowestOfAllEnclosingGroups) {
  const TempFolder root;
  const auto put = [&](const char* name, const char* text) {
    create_directories((root.path() / name).parent_path());
    std::ofstream(root.path() / name) << text;
    return cpu_quota(root.path());
  };
  EXPECT_EQ(put("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/hidden\n0::/slice/job:1\n"),
            std::nullopt);
  EXPECT_EQ(put("sys/fs/cgroup/slice/job:1/cpu.max", "max 100000\n"), std::nullopt);
  EXPECT_EQ(put("sys/fs/cgroup/slice/cpu.max", "800000 100000\n"), 8);
  EXPECT_EQ(put("sys/fs/cgroup/slice/job:1/cpu.max", "1600000 100000\n"), 8);
  EXPECT_EQ(put("sys/fs/cgroup/slice/job:1/cpu.max", "225000 50000\n"), 5);
  EXPECT_EQ(put("sys/fs/cgroup/cpu/other/cpu.cfs_period_us", "100000\n"), 5);
  EXPECT_EQ(put("sys/fs/cgroup/cpu/other/cpu.cfs_quota_us", "100000\n"), 5);
  EXPECT_EQ(put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"), 5);
  EXPECT_EQ(put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"), 5);
  EXPECT_EQ(put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "20000\n"), 1);
}

TEST(Cpus, AMaskMayNameMoreThan1024) {
  std::thread([] {
    const std::vector<int> all = allowed_cpus();
    ASSERT_FALSE(all.empty());
    EXPECT_FALSE(allow_cpus(std::vector{kMostCpus - 1}));
    EXPECT_EQ(allowed_cpus(), all);
    EXPECT_TRUE(allow_cpus(std::vector{all.back(), kMostCpus - 1}));
    EXPECT_EQ(allowed_cpus(), std::vector{all.back()});
  }).join();
}

}  // namespace
}  // namespace overspill
