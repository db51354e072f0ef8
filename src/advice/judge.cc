// Turns the doctor's facts into findings.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "overspill/doctor.h"
#include "overspill/size.h"

namespace overspill {
namespace {

constexpr double kSlowBytesPerSecond = 500e6;      // about a SATA SSD's
constexpr uint64_t kLittleSpaceBytes = 16 * kGiB;  // the state of a billion parameters
constexpr uint64_t kLittleMemoryBytes = kGiB;
constexpr uint64_t kLittleLockedBytes = 8 * kMiB;  // the kernel's default since 5.16

Finding fine(std::string topic, std::string text) {
  return {std::move(topic), Health::kFine, std::move(text), ""};
}

Finding warning_if(bool wrong, std::string topic, std::string text, std::string_view why,
                   std::string cure) {
  if (!wrong) return fine(std::move(topic), std::move(text));
  return {std::move(topic), Health::kWarning, fmt::format("{} {}", text, why), std::move(cure)};
}

Finding judge_backends(const std::vector<BackendFacts>& backends) {
  std::vector<std::string_view> working;
  std::vector<std::string> obstacles;
  for (const auto& [io, obstacle] : backends) {
    if (!obstacle) working.push_back(to_string(io));
    if (obstacle) obstacles.push_back(fmt::format("{}: {}.", to_string(io), *obstacle));
  }
  const std::string cure = fmt::format("{}", fmt::join(obstacles, " "));
  if (working.empty()) return {"I/O back ends", Health::kProblem, "None works.", cure};
  std::string text =
      fmt::format("Working: {}. Training uses {}.", fmt::join(working, ", "), working[0]);
  if (!backends[0].obstacle && !obstacles.empty()) text += " Not needed, and not working: " + cure;
  return warning_if(backends[0].obstacle.has_value(), "I/O back ends", text,
                    "The better ones take less CPU time.", cure);
}

Finding judge_memory(const std::optional<MemoryLimits>& memory) {
  if (!memory) {
    return {"memory", Health::kWarning, "/proc/meminfo cannot be read.",
            "Set `memory`, or mount /proc."};
  }
  std::string text = fmt::format("{} of {} are available.", format_size(memory->available_bytes),
                                 format_size(memory->total_bytes));
  const bool confined = memory->cgroup_limit_bytes.has_value();
  text += confined
              ? fmt::format(" A cgroup limits it to {}.", format_size(*memory->cgroup_limit_bytes))
              : " No cgroup limits it.";
  text += fmt::format(" The default budget is {}.", format_size(memory->default_budget_bytes()));
  return warning_if(memory->available_bytes < kLittleMemoryBytes, "memory", text,
                    "PyTorch itself needs about half a gigabyte, beside the budget.",
                    confined ? "Raise the limit: --memory for Docker, --mem for Slurm."
                             : "End other programs, or use a machine with more RAM.");
}

Finding judge_locking(std::optional<uint64_t> limit_bytes) {
  return warning_if(
      limit_bytes && limit_bytes < kLittleLockedBytes, "locked memory",
      limit_bytes ? fmt::format("The limit is {}.", format_size(*limit_bytes)) : "No limit.",
      "Before Linux 5.12, io_uring's queues count against it.",
      "Raise it with `ulimit -l unlimited`, or --ulimit memlock=-1 for Docker.");
}

Finding judge_backing(const FolderFacts& folder) {
  const Backing& backing = folder.backing;
  const std::string text = fmt::format("{} is {}.", folder.path.string(), backing.describe());
  if (const auto drawback = drawback_of(backing.medium)) {
    return warning_if(true, "folder", text, drawback->problem, drawback->cure);
  }
  return warning_if(
      backing.file_system == "overlay", "folder", text,
      "A container's own layer is usually on the host's system drive, and is small.",
      "Mount a folder of the fast drive, as with -v for Docker, and name it in `paths`.");
}

}  // namespace

std::vector<Finding> judge(const MachineFacts& machine) {
  const bool vectors =
      machine.simd != "SCALAR" && machine.simd != "EMU128" && !machine.simd.starts_with("SS");
  const bool huge = machine.huge_pages == "always" || machine.huge_pages == "madvise";
  std::vector<Finding> findings{
      judge_backends(machine.backends),
      warning_if(!vectors, "SIMD", fmt::format("{}, on {} cores.", machine.simd, machine.cores),
                 "The optimizer is slower without AVX2 or NEON.",
                 "In a virtual machine, pass the host's CPU through; else use a newer one."),
      judge_memory(machine.memory),
      warning_if(!huge, "huge pages", huge ? fmt::format("On ({}).", machine.huge_pages) : "Off.",
                 "Without them, direct I/O can be several times slower.",
                 "As root: echo madvise > /sys/kernel/mm/transparent_hugepage/enabled"),
      judge_locking(machine.locked_memory_bytes)};
  if (const auto limit = machine.file_size_limit_bytes) {
    findings.push_back(
        warning_if(true, "file size", fmt::format("The limit is {}.", format_size(*limit)),
                   "All that spills to a folder is one file.", "Run `ulimit -f unlimited`."));
  }
  return findings;
}

std::vector<Finding> judge(const TorchFacts& torch) {
  if (!torch.failure.empty()) {
    return {{"PyTorch", Health::kProblem, torch.failure,
             "Install Overspill's Python package and PyTorch in this program's environment."}};
  }
  const bool cuda = !torch.cuda_version.empty();
  const Finding build =
      fine("PyTorch", fmt::format("{}, built for {}.", torch.version,
                                  cuda ? "CUDA " + torch.cuda_version : "the CPU"));
  if (!torch.gpus.empty())
    return {build, fine("GPU", fmt::format("{}.", fmt::join(torch.gpus, "; ")))};
  return {
      build,
      warning_if(torch.has_driver, "GPU", "PyTorch finds none, so training runs on the CPU.",
                 "Yet NVIDIA's driver is loaded.",
                 cuda ? "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, and that the driver is new "
                        "enough for this CUDA. Docker needs --gpus all."
                      : "Install a CUDA build of PyTorch.")};
}

std::vector<Finding> judge(const FolderFacts& folder) {
  std::vector<Finding> findings{judge_backing(folder)};
  if (folder.free_bytes) {
    findings.push_back(warning_if(
        folder.free_bytes < kLittleSpaceBytes, "free space", format_size(*folder.free_bytes) + ".",
        "A billion parameters need 14 to 16 GB.",
        "Free some, or add a drive to `paths`. `overspill plan MODEL` tells what a model needs."));
    const auto alignment = folder.direct_alignment_bytes;
    findings.push_back(
        warning_if(!alignment, "direct I/O",
                   alignment ? fmt::format("Works, at an alignment of {} bytes.", *alignment)
                             : "Not supported.",
                   "All data is copied through the page cache.",
                   "Use a folder on a local ext4 or XFS file system."));
  }
  if (folder.read_bytes_per_second && folder.update_bytes_per_second) {
    findings.push_back(warning_if(
        folder.update_bytes_per_second < kSlowBytesPerSecond, "speed",
        fmt::format("{:.0f} MB/s for reads and {:.0f} MB/s for updates, in a short test. Once a "
                    "drive's write cache is full, it may be slower.",
                    *folder.read_bytes_per_second / 1e6, *folder.update_bytes_per_second / 1e6),
        "An NVMe drive gives 2,000 or more.",
        "If nothing else is using the drive or the cores, name a faster drive, or several, in "
        "`paths`."));
  }
  if (!folder.failure.empty()) {
    // A StorageError ends with its cure.
    const size_t end = folder.failure.rfind(". ");
    const bool has_cure = end != std::string::npos;
    findings.push_back({"writing", Health::kProblem,
                        folder.failure.substr(0, has_cure ? end + 1 : end),
                        has_cure ? folder.failure.substr(end + 2) : "Choose another folder."});
  }
  return findings;
}

}  // namespace overspill
