#include "overspill/medium.h"

#include <gtest/gtest.h>

#include <fstream>

#include "support/temp_folder.h"

namespace overspill {
namespace {

namespace fs = std::filesystem;

// The parts of /proc and /sys that describe drives, as the kernel lays them out.
class MediumTest : public testing::Test {
 protected:
  void put(const fs::path& file, const std::string& text) {
    create_directories((root_.path() / file).parent_path());
    std::ofstream(root_.path() / file, std::ios::app) << text << '\n';
  }

  void link(const fs::path& from, const fs::path& to) {
    create_directories((root_.path() / from).parent_path());
    create_symlink(root_.path() / to, root_.path() / from);
  }

  // `place` is under sys/devices.
  fs::path add_disk(const std::string& number, const fs::path& place, bool rotates,
                    const std::string& model = "") {
    const fs::path disk = "sys/devices" / place;
    put(disk / "queue/rotational", rotates ? "1" : "0");
    if (!model.empty()) put(disk / "device/model", model + "   ");
    link("sys/dev/block/" + number, disk);
    link("sys/class/block" / place.filename(), disk);
    return disk;
  }

  void mount(const std::string& number, const std::string& point, const std::string& rest) {
    put("proc/self/mountinfo", "40 30 " + number + " / " + point + " rw shared:1 - " + rest);
  }

  [[nodiscard]] Backing backing(const fs::path& folder) const {
    return find_backing(folder, root_.path());
  }

  TempFolder root_;
};

TEST_F(MediumTest, SaysThatTheOverlayOfGvisorMayBeRam) {
  mount("0:90", "/", "overlay none rw");
  EXPECT_EQ(backing("/scratch").medium, Medium::kUnknown);
  put("proc/version", "Linux version 4.4.0 #1 SMP Sun Jan 10 15:06:54 PST 2016");
  EXPECT_EQ(backing("/scratch").describe(), "on gVisor's overlay (overlay)");
  EXPECT_TRUE(drawback_of(backing("/scratch").medium).has_value());
}

TEST_F(MediumTest, TellsEachKindOfDisk) {
  struct Case {
    const char* place;
    bool rotates;
    const char* model;
    Medium medium;
  };
  int number = 900;
  for (const auto& [place, rotates, model, medium] : {
           Case{"pci0/nvme/nvme0/nvme0n1", false, "Fast 2TB", Medium::kNvme},
           Case{"pci0/ata1/block/sda", false, "Solid", Medium::kSsd},
           Case{"pci0/ata2/block/sdb", true, "Platters", Medium::kSpinningDisk},
           Case{"pci0/virtio1/block/vda", true, "", Medium::kVirtualDisk},
           Case{"pci0/host2/block/sdc", true, "QEMU HARDDISK", Medium::kVirtualDisk},
           Case{"pci0/usb2/2-1/block/sdd", false, "Stick", Medium::kRemovable},
           Case{"platform/host3/session1/block/sde", false, "Target", Medium::kNetwork},
           Case{"pci1/nvme/nvme1/nvme1n1", false, "Amazon Elastic Block Store", Medium::kNetwork},
           Case{"virtual/nvme-fabrics/ctl/nvme2/nvme2n1", false, "Linux", Medium::kNetwork},
           Case{"virtual/block/zram0", false, "", Medium::kRam},
       }) {
    const std::string name = std::to_string(++number);
    add_disk(name + ":0", place, rotates, model);
    mount(name + ":0", "/drive" + name, "ext4 /dev/any rw");
    EXPECT_EQ(backing("/drive" + name + "/scratch").medium, medium) << place;
  }
  EXPECT_EQ(backing("/drive901").describe(), "on an NVMe drive (ext4 on nvme0n1, Fast 2TB)");
}

TEST_F(MediumTest, TakesTheDeepestMountByWholeNames) {
  mount("0:901", "/", "nfs4 server:/home rw");
  mount("0:902", "/my\\040data", "tmpfs tmpfs rw");
  mount("0:903", "/bucket", "fuse.rclone remote: rw");
  put("proc/self/mountinfo", "cut short -");
  EXPECT_EQ(backing("/my data/run").describe(), "in RAM (tmpfs)");
  EXPECT_EQ(backing("/my database").describe(), "on network storage (nfs4 on server:/home)");
  EXPECT_EQ(backing("/bucket").medium, Medium::kFuse);
}

TEST_F(MediumTest, FollowsALinkToWhereItLeads) {
  mount("0:901", "/", "nfs4 server:/home rw");
  const fs::path ram = canonical(root_.path()) / "ram";
  create_directory(ram);
  mount("0:902", ram, "tmpfs tmpfs rw");
  link("nvme", "ram");
  EXPECT_EQ(backing(root_.path() / "nvme").medium, Medium::kRam);
}

TEST_F(MediumTest, AStackCountsAsItsWorstDrive) {
  const fs::path fast = add_disk("901:0", "pci0/nvme0n1", false);
  const fs::path slow = add_disk("902:0", "pci0/sda", true);
  put(slow / "sda1/partition", "1");
  const fs::path raid = add_disk("903:0", "virtual/md0", false);
  put(raid / "md/level", "raid0");
  link(raid / "slaves/nvme0n1", fast);
  link(raid / "slaves/sda1", slow / "sda1");
  const fs::path volume = add_disk("904:0", "virtual/dm-0", false);
  put(volume / "dm/uuid", "LVM-abc");
  link(volume / "slaves/md0", raid);
  put("dev/dm-0", "");
  link("dev/mapper/data", "dev/dm-0");
  mount("0:905", "/data", "btrfs /dev/mapper/data rw");
  EXPECT_EQ(backing("/data").describe(),
            "on a spinning disk (btrfs on LVM on RAID on nvme0n1 and sda)");
}

TEST_F(MediumTest, LooksThroughLoopsAndOverlaysWhereItCan) {
  const std::string ram = canonical(root_.path()) / "ram";
  put("ram/image", "");
  mount("0:901", ram, "tmpfs tmpfs rw");
  put(add_disk("902:0", "virtual/loop0", true) / "loop/backing_file", ram + "/image");
  mount("902:0", "/looped", "xfs /dev/loop0 rw");
  mount("0:903", "/seen", "overlay overlay rw,lowerdir=/a,upperdir=" + ram + ",workdir=/b");
  mount("0:904", "/container", "overlay overlay rw,upperdir=/of/the/host");
  EXPECT_EQ(backing("/looped").describe(), "in RAM (xfs on loop)");
  EXPECT_EQ(backing("/seen").medium, Medium::kRam);
  EXPECT_EQ(backing("/container").describe(), "on a drive of unknown kind (overlay)");
}

TEST_F(MediumTest, EndsOnALoopThatHoldsItself) {
  const std::string folder = canonical(root_.path());
  put(add_disk("902:0", "virtual/loop0", true) / "loop/backing_file", folder);
  mount("902:0", folder, "xfs /dev/loop0 rw");
  EXPECT_EQ(backing(folder).medium, Medium::kUnknown);
}

TEST_F(MediumTest, WithoutProcNothingIsKnownAndNothingIsWrong) {
  EXPECT_EQ(backing("/data").medium, Medium::kUnknown);
  for (const Medium medium :
       {Medium::kUnknown, Medium::kNvme, Medium::kSsd, Medium::kVirtualDisk}) {
    EXPECT_FALSE(drawback_of(medium));
  }
  for (const Medium medium :
       {Medium::kRam, Medium::kSpinningDisk, Medium::kNetwork, Medium::kFuse, Medium::kRemovable}) {
    EXPECT_TRUE(drawback_of(medium));
  }
}

}  // namespace
}  // namespace overspill
