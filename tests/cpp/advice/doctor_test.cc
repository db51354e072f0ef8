#include "overspill/doctor.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>

#include "overspill/size.h"

namespace overspill {
namespace {

struct Patient {
  MachineFacts machine{{{IoBackend::kUring, {}}, {IoBackend::kAio, {}}, {IoBackend::kThreads, {}}},
                       "AVX2",
                       8,
                       MemoryLimits{64 * kGiB, 60 * kGiB, {}},
                       "madvise",
                       {},
                       {}};
  TorchFacts torch{"", "2.13.0", "13.0", {"A GPU, 80 GiB"}, true};
  FolderFacts folder{
      "/fast", {Medium::kNvme, "ext4", "/fast", {}, {"nvme0n1"}}, "", 900 * kGiB, 512, 6e9, 4e9};

  [[nodiscard]] std::vector<Finding> complaints() const {
    std::vector<Finding> found;
    for (const auto& part : {judge(machine), judge(torch), judge(folder)}) {
      std::ranges::copy_if(part, std::back_inserter(found),
                           [](const Finding& each) { return each.health != Health::kFine; });
    }
    return found;
  }
};

TEST(Doctor, FindsNothingWrongWithAGoodMachine) {
  Patient patient;
  EXPECT_TRUE(patient.complaints().empty());
  patient.machine.backends[1].obstacle = "raise the sysctl fs.aio-max-nr";
  patient.torch = {"", "2.13.0+cpu", "", {}, false};
  EXPECT_TRUE(patient.complaints().empty());
}

TEST(Doctor, EachFaultGetsOneFindingWithItsCure) {
  struct Case {
    std::function<void(Patient&)> spoil;
    Health health;
    const char* cure;
  };
  const Health warning = Health::kWarning;
  const std::vector<Case> cases{
      {[](Patient& p) { p.machine.backends[0].obstacle = "allow it in seccomp"; }, warning,
       "seccomp"},
      {[](Patient& p) {
         for (auto& each : p.machine.backends) each.obstacle = "raise ulimit -u";
       },
       Health::kProblem, "ulimit -u"},
      {[](Patient& p) { p.machine.simd = "SSE4"; }, warning, "host's CPU"},
      {[](Patient& p) { p.machine.memory = {64 * kGiB, 400 * kMiB, 512 * kMiB}; }, warning,
       "--memory for Docker"},
      {[](Patient& p) { p.machine.memory.reset(); }, warning, "Set `memory`"},
      {[](Patient& p) { p.machine.huge_pages = "never"; }, warning, "echo madvise"},
      {[](Patient& p) { p.machine.locked_memory_bytes = 64 * kKiB; }, warning, "ulimit -l"},
      {[](Patient& p) { p.machine.file_size_limit_bytes = kGiB; }, warning, "ulimit -f"},
      {[](Patient& p) { p.torch.failure = "No module named torch."; }, Health::kProblem, "Install"},
      {[](Patient& p) { p.torch.gpus.clear(); }, warning, "nvidia-smi"},
      {[](Patient& p) { p.torch = {"", "2.13.0+cpu", "", {}, true}; }, warning, "CUDA build"},
      {[](Patient& p) { p.folder.backing.medium = Medium::kSpinningDisk; }, warning, "NVMe"},
      {[](Patient& p) { p.folder.backing.file_system = "overlay"; }, warning, "-v for Docker"},
      {[](Patient& p) { p.folder.free_bytes = kGiB; }, warning, "Free some"},
      {[](Patient& p) { p.folder.direct_alignment_bytes.reset(); }, warning, "XFS"},
      {[](Patient& p) { p.folder.update_bytes_per_second = 120e6; }, warning, "faster drive"},
      {[](Patient& p) { p.folder.failure = "Cannot create it: denied. Give permission."; },
       Health::kProblem, "Give permission."},
  };
  for (const auto& [spoil, health, cure] : cases) {
    Patient patient;
    spoil(patient);
    const std::vector<Finding> found = patient.complaints();
    ASSERT_EQ(found.size(), 1) << cure;
    EXPECT_EQ(found[0].health, health) << cure;
    EXPECT_NE(found[0].cure.find(cure), std::string::npos) << found[0].cure;
  }
}

}  // namespace
}  // namespace overspill
