// Saves and loads named tensors, in the format of docs/checkpoint-format.md.
//
// Whatever goes wrong with a checkpoint's files throws CheckpointError, naming the file, and leaves
// the engine usable. StorageError means that the engine's own scratch files have failed.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "overspill/engine.h"
#include "overspill/file_system.h"
#include "overspill/manifest.h"
#include "overspill/size.h"

namespace overspill {

class DataFile;
class Snapshot;

struct CheckpointIo {
  FileSystem* files = &real_file_system();
  QueueFactory new_queue{};                        // if empty, of the best back end
  std::function<void(const std::string&)> warn{};  // takes lines for the user
  // Runs often on the calling thread, and may throw to end the call, as for Ctrl-C.
  std::function<void()> check_interrupt{};
};

// Fills `out` with a tensor's bytes from this offset on. It is asked for whole elements, in order.
using Producer = std::function<void(uint64_t offset_bytes, std::span<std::byte> out)>;

// Which files a tensor goes into. A kFrozen file that is unchanged is linked, not written.
enum class Part : uint8_t { kWeights, kFrozen, kOptimizer, kState };

struct Entry {
  std::string name;
  TensorInfo info;
  std::variant<TensorRef, Producer> source;
  Part part = Part::kWeights;
};

struct SaveOptions {
  std::filesystem::path folder;  // is created if need be
  std::string tag;
  int64_t step = 0;
  bool latest = true;  // whether `latest` is to name it
  // Deletes all but so many of the checkpoints that have the same `latest`, a tag that differs only
  // in its numbers, and no later step. 0 keeps all. Renamed and copied ones are left alone.
  size_t keep_last = 0;
  uint64_t file_bytes = 4 * kGiB;  // a very large checkpoint gets larger files
  // How long to wait for another save into the same folder.
  std::chrono::milliseconds lock_timeout = std::chrono::hours(1);
  // The checkpoint that this run came from. It is kept before newer ones, which may be damaged.
  std::string resumed_tag{};
};

struct SaveResult {
  std::filesystem::path path;
  uint64_t written_bytes = 0;
  uint64_t linked_bytes = 0;
};

class Save {
 public:
  // Takes a Snapshot of the engine's tensors, and does no I/O. Call run() soon, on any thread.
  Save(std::optional<Engine> engine, std::vector<Entry> entries, SaveOptions options,
       CheckpointIo io = {});
  Save(const Save&) = delete;
  Save& operator=(const Save&) = delete;
  ~Save();

  // Once. When it returns, the checkpoint survives a loss of power. If it throws or the process
  // dies, the folder holds all that it held before, or else the whole new checkpoint.
  SaveResult run();

 private:
  std::optional<Engine> engine_;
  std::vector<Entry> entries_;
  SaveOptions options_;
  CheckpointIo io_;
  std::unique_ptr<Snapshot> snapshot_;
};

// One ordinary safetensors file, from entries that have producers. It appears whole and durable, or
// not at all.
void write_safetensors(const std::filesystem::path& path, const std::vector<Entry>& entries,
                       const CheckpointIo& io = {});

// For one thread at a time. No byte is delivered that has not passed its checksum.
class Checkpoint {
 public:
  // Reads the manifest in a checkpoint's own folder.
  explicit Checkpoint(const std::filesystem::path& path, const CheckpointIo& io = {});
  Checkpoint(Checkpoint&& other) noexcept;
  Checkpoint& operator=(Checkpoint&& other) noexcept;
  ~Checkpoint();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }

  // Reads every byte of the files, but for those whose tensors all start with one of the prefixes.
  void verify(std::span<const std::string> skipped_prefixes = {});

  // These verify a file first, if that has not been done. Should the drive fail after that, they
  // throw with the target partly written.
  void read(const std::string& name, uint64_t offset_bytes, std::span<std::byte> target);
  void load(const std::string& name, Engine& engine, const TensorRef& target);

 private:
  struct Location {
    size_t file;
    size_t piece;
  };

  DataFile& verified(size_t file);

  std::filesystem::path path_;
  CheckpointIo io_;
  Manifest manifest_;
  std::map<std::string, std::vector<Location>> locations_;
  std::vector<std::unique_ptr<DataFile>> files_;
  std::unique_ptr<IoQueue> queue_;
};

struct OpenOptions {
  std::optional<std::string> tag{};
  bool verify = true;
  std::vector<std::string> skipped_prefixes{};  // as for Checkpoint::verify
  // Without a tag: if the latest is damaged, take the newest that is whole, with a warning.
  bool fall_back = true;
};

// `folder` is one that was saved into, or a checkpoint's own. Returns none if there is no tag and
// nothing has been saved there as the latest. Changes nothing on disk.
std::optional<Checkpoint> open_checkpoint(const std::filesystem::path& folder,
                                          const OpenOptions& options = {},
                                          const CheckpointIo& io = {});

// Deletes `latest` and the checkpoints that were saved as the latest, damaged ones too, and then
// the folder if that leaves it empty. Other files stay.
void remove_checkpoints(const std::filesystem::path& folder, const CheckpointIo& io = {});

// The checkpoints in a folder that was saved into, damaged ones too, with the newest first.
std::vector<std::string> checkpoint_tags(const std::filesystem::path& folder,
                                         const CheckpointIo& io = {});

}  // namespace overspill
