#include <fmt/format.h>

#include <algorithm>

#include "config/folders.h"
#include "config/readers.h"
#include "config/text.h"
#include "overspill/error.h"
#include "overspill/io_tuning.h"
#include "overspill/size.h"

namespace overspill {
namespace {

std::optional<uint64_t> read_size(const Setting& setting) {
  if (!setting.is_set()) return std::nullopt;
  const std::optional<double> number = setting.value().number();
  try {
    const uint64_t size = parse_size(number ? fmt::format("{}", *number) : setting.value().text);
    if (size > 0) return size;
  } catch (const ConfigError&) {  // NOLINT(bugprone-empty-catch): reported below, with its place
  }
  setting.expected(R"(a number of bytes above 0, or a size such as "512MiB" or "1.5 GB")");
}

// `kind` is "folder" or "file".
std::string read_path(const Setting& setting, std::string_view kind) {
  const std::string text(trimmed(setting.value().text));
  const bool control = std::ranges::any_of(text, [](unsigned char c) { return c < ' '; });
  if (!setting.is_set() || text.empty() || control) {
    setting.expected(fmt::format("the path of a {}", kind));
  }
  // Hjson runs an unquoted string to the end of its line, and such a folder would be created.
  const auto has = [&](std::string_view part) { return text.find(part) != std::string::npos; };
  if (text.ends_with(',') || has(",/") || has(", /") || has(" #") || has(" //")) {
    setting.expected(kind == "file"
                         ? "one file in quotes"
                         : "one folder in quotes, or several as a list in overspill.paths");
  }
  const std::optional<std::string> path = expand_home(text);
  if (!path) setting.expected("the full path, as that home folder is not known");
  return *path;
}

void add_path(const Setting& setting, std::vector<std::string>& paths) {
  const std::string path = read_path(setting, "folder");
  const auto normal = [](const std::filesystem::path& folder) {
    return (folder / "").lexically_normal().string();
  };
  if (std::ranges::find(paths, normal(path), normal) == paths.end()) paths.push_back(path);
}

std::string describe_default_path() {
  try {
    return default_path().string();
  } catch (const ConfigError&) {
    // Overrides may yet name a folder. Otherwise opening the store throws the same error.
    return "one in the user's cache";
  }
}

std::vector<std::string> read_paths(Settings& settings) {
  constexpr size_t kMostPaths = 256;
  const Setting list = settings.take("overspill.paths");
  const std::vector<Setting> items = list.items();
  if (items.size() > kMostPaths) list.expected("one folder for each drive");
  std::vector<std::string> paths;
  for (const Setting& item : items) add_path(item, paths);

  Setting on_nvme;
  for (const std::string_view block : {"offload_param", "offload_optimizer"}) {
    const std::string prefix = fmt::format("zero_optimization.{}.", block);
    const Setting device = settings.take(prefix + "device");
    const bool nvme = device.choice({"nvme", "cpu", "none"}) == 0;
    if (nvme) on_nvme = device;
    const Setting path = settings.take(prefix + "nvme_path");
    if (items.empty() && nvme && path.is_set()) add_path(path, paths);
  }
  if (on_nvme.written() && paths.empty()) {
    settings.note(on_nvme.message(fmt::format(
        "is nvme, but no folder is named, so the default is {}. Choose one with {}nvme_path.",
        describe_default_path(),
        on_nvme.path().substr(0, on_nvme.path().size() - std::string_view("device").size()))));
  }
  return paths;
}

std::optional<IoBackend> read_backend(const Setting& setting) {
  if (setting.is_auto()) return IoBackend::kAuto;
  const std::optional<size_t> index = setting.choice({"auto", "uring", "aio", "threads"});
  return index ? std::optional(static_cast<IoBackend>(*index)) : std::nullopt;
}

void read_io_tuning(Settings& settings, Config& config) {
  const Setting block = settings.take("overspill.io_block_size");
  config.io_block_bytes = read_size(block);
  if (const auto size = config.io_block_bytes;
      size && (*size % kIoAlignment != 0 || *size > IoTuning::kLargestBlockBytes)) {
    block.expected(R"(a multiple of 4KiB up to 512KiB, such as "128KiB")");
  }
  config.io_depth = settings.take("overspill.io_depth").integer(1, IoTuning::kMostDepth);
  config.io_threads = settings.take("overspill.io_threads").integer(1, IoTuning::kMostThreads);
}

std::optional<std::string> read_device(const Setting& setting) {
  if (setting.is_auto()) return "auto";
  if (!setting.choice({"auto", "cpu", "cuda"})) return std::nullopt;
  return folded(setting.value().text);
}

}  // namespace

void read_storage(Settings& settings, Config& config) {
  config.memory_bytes = read_size(settings.take("overspill.memory"));
  config.paths = read_paths(settings);
  config.io = read_backend(settings.take("overspill.io"));
  read_io_tuning(settings, config);
  if (const auto index = settings.take("overspill.activations").choice({"memory", "disk"})) {
    config.activations_on_disk = *index == 1;
  }
  if (const auto index = settings.take("overspill.accumulation")
                             .choice({"interleaved", "sequential"}, " Or write auto.")) {
    config.interleaves = *index == 0;
  }
  if (const auto index = settings.take("overspill.optimizer_state").choice({"fp32", "8bit"})) {
    config.has_8bit_state = *index == 1;
  }
  if (const Setting file = settings.take("overspill.timeline"); file.is_set()) {
    const std::optional<bool> flag = file.value().flag();
    if (flag == true) file.expected(R"(the path of a file, such as "timeline.json")");
    if (!flag) config.timeline = read_path(file, "file");
  }
  config.device = read_device(settings.take("overspill.device"));
  config.device_memory_bytes = read_size(settings.take("overspill.device_memory"));
}

}  // namespace overspill
