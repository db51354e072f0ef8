#include "launch/placement.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include "config/support.h"

namespace overspill::launch {
namespace {

class Place : public testing::Test {
 protected:
  Place() { options.hostfile = ""; }

  void list_hosts(std::string_view text) {
    options.hostfile = folder.path() / "hosts";
    write_file(*options.hostfile, text);
  }

  // "HOST:SLOTS ...", with a star on the one that starts here; or the error.
  std::string placed() {
    std::string text;
    const std::string error = error_of([&] {
      const Placement placement = place(options, own, [&] { return gpus; });
      for (size_t node = 0; node < placement.hosts.size(); ++node) {
        const Host& host = placement.hosts[node];
        text += fmt::format("{}{}{}:{}", node > 0 ? " " : "", placement.here == node ? "*" : "",
                            host.name, fmt::join(host.slots, ","));
      }
      return 0;
    });
    return text.empty() ? error : text;
  }

  TempFolder folder;
  Options options;
  Environment own;
  int gpus = 0;
};

TEST_F(Place, WithNoGpuRanksRunOnTheCpu) {
  EXPECT_EQ(placed(), "*localhost:0");
  options.include = "localhost";
  EXPECT_EQ(placed(), "*localhost:0");
  options.include = "localhost:1,2";
  EXPECT_EQ(placed(), "*localhost:1,2");
  options.include = "";
  options.num_gpus = 3;
  EXPECT_EQ(placed(), "*localhost:0,1,2");
  gpus = 2;
  EXPECT_TRUE(mentions(placed(), {"needs 3 GPUs", "2 can be seen"}));
  own["CUDA_VISIBLE_DEVICES"] = "-1";
  EXPECT_EQ(placed(), "*localhost:0,1,2");
}

TEST_F(Place, StaysWithinTheVisibleDevices) {
  gpus = 4;
  EXPECT_EQ(placed(), "*localhost:0,1,2,3");
  own["CUDA_VISIBLE_DEVICES"] = "3,GPU-5e,1";
  EXPECT_EQ(placed(), "*localhost:3,GPU-5e,1");
  options.include = "localhost:1";
  EXPECT_EQ(placed(), "*localhost:1");
  options.include = "localhost:0";
  EXPECT_TRUE(mentions(placed(), {"Choose from 3,GPU-5e,1"}));
  options.include = "";
  options.num_gpus = 2;
  EXPECT_EQ(placed(), "*localhost:3,GPU-5e");
  list_hosts("localhost slots=2");
  EXPECT_EQ(placed(), "*localhost:3,GPU-5e");
}

TEST_F(Place, TakesTheFirstHostsAndSlots) {
  list_hosts("a.invalid slots=2\nb.invalid slots=1");
  EXPECT_EQ(placed(), "a.invalid:0,1 b.invalid:0");
  options.num_gpus = 1;
  options.num_nodes = 1;
  EXPECT_EQ(placed(), "a.invalid:0");
  options.num_nodes = 3;
  EXPECT_TRUE(mentions(placed(), {"--num_nodes is 3", "has 2"}));
  options.exclude = "a.invalid";
  EXPECT_TRUE(mentions(placed(), {"cannot be combined"}));
}

TEST_F(Place, ChoosesBetweenSshAndHere) {
  options.force_multi = true;
  EXPECT_EQ(placed(), "localhost:0");
  options.force_multi = false;
  list_hosts("a slots=1\nb slots=1");
  options.node_rank = 1;
  EXPECT_TRUE(mentions(placed(), {"Add --no_ssh"}));
  options.no_ssh = true;
  EXPECT_EQ(placed(), "a:0 *b:0");
  options.node_rank = 2;
  EXPECT_TRUE(mentions(placed(), {"--node_rank, from 0 to 1"}));
}

TEST_F(Place, ANamedHostfileMustBeReadable) {
  for (const auto& file : {folder.path(), folder.path() / "missing"}) {
    options.hostfile = file;
    EXPECT_TRUE(mentions(placed(), {file.native(), "--hostfile"}));
  }
}

}  // namespace
}  // namespace overspill::launch
