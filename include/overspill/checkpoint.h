// Saves and loads named tensors, in the format of docs/checkpoint-format.md.
//
// Whatever goes wrong with a checkpoint's files throws CheckpointError, naming the file, and leaves
// the engine usable. StorageError means that the engine's own scratch files have failed.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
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
#include "overspill/ranks.h"
#include "overspill/size.h"

namespace overspill {

class DataFile;
class Disk;
class Snapshot;

struct CheckpointIo {
  FileSystem* files = &real_file_system();
  QueueFactory new_queue{};                        // if empty, the best back end is used
  std::function<void(const std::string&)> warn{};  // takes lines for the user
  // Runs often on the calling thread, and may throw to end the call, as for Ctrl-C.
  std::function<void()> check_interrupt{};
  // How long a file that one rank has made may take to show on another, as on NFS.
  std::chrono::milliseconds sharing_timeout = std::chrono::seconds(5);
};

// The ranks that save or open a checkpoint together, in a folder that they all see. Each makes the
// same sequence of calls, on the thread that saves or opens, and every text is UTF-8 JSON.
//
// Whatever fails on one rank, an interrupt too, makes all throw a CheckpointError that names the
// rank and the cause. What a callback throws, as when a rank has died, passes through unchanged.
// A single rank acts as if it had no peers.
struct Peers {
  size_t rank = 0;
  size_t size = 1;
  // Returns rank 0's text on all.
  std::function<std::string(const std::string&)> broadcast{};
  // Returns all texts on rank 0, in the order of the ranks, and none elsewhere.
  std::function<std::vector<std::string>(const std::string&)> gather{};
};

// Fills `out` with a tensor's bytes from this offset on. It is asked for whole elements, in order.
using Producer = std::function<void(uint64_t offset_bytes, std::span<std::byte> out)>;

// Which files a tensor goes into. A kFrozen file that is unchanged is linked, not written.
enum class Part : uint8_t { kWeights, kFrozen, kOptimizer, kState };

struct Entry {
  [[nodiscard]] Shard elements() const { return range ? *range : Shard{0, info.count()}; }
  [[nodiscard]] uint64_t size_bytes() const {
    return (elements().end - elements().begin) * info.element_bytes();
  }

  std::string name;
  TensorInfo info;  // of the whole tensor
  std::variant<TensorRef, Producer> source;
  Part part = Part::kWeights;
  // The source has just these elements, from its byte 0 on. The entries of all ranks must cover
  // each tensor exactly, so one without a range comes from one rank only. A rank gives its
  // ranges of one tensor in ascending order.
  std::optional<Shard> range{};
};

struct SaveOptions {
  std::filesystem::path folder;  // is created if need be
  std::string tag;
  int64_t step = 0;
  bool latest = true;  // whether the file `latest` is to name this checkpoint
  // Deletes all but so many of the checkpoints that have the same `latest`, a tag that differs only
  // in its numbers, and no later step. 0 keeps all. Renamed and copied ones are left alone.
  size_t keep_last = 0;
  uint64_t file_bytes = 4 * kGiB;  // a very large checkpoint gets larger files
  // How long to wait for another save into the same folder.
  std::chrono::milliseconds lock_timeout = std::chrono::hours(1);
  // The checkpoint that this run came from. It is kept before newer ones, which may be damaged.
  std::string resumed_tag{};
  // All give the same folder and tag. Rank 0's step, `latest` and `keep_last` count.
  std::optional<Peers> peers{};
};

// The byte counts cover this rank's files only.
struct SaveResult {
  std::filesystem::path path;
  uint64_t written_bytes = 0;
  uint64_t linked_bytes = 0;
};

class Save {
 public:
  // Takes a Snapshot of the engine's tensors, and does no I/O. Call run() soon, on any thread.
  // Among several ranks it leaves its errors to run(), where the others hear of them.
  Save(std::optional<Engine> engine, std::vector<Entry> entries, SaveOptions options,
       CheckpointIo io = {});
  Save(const Save&) = delete;
  Save& operator=(const Save&) = delete;
  ~Save();

  // Call once. When run() returns, the checkpoint survives a loss of power. If it throws or the
  // process dies, the folder holds all that it held before, or else the whole new checkpoint.
  SaveResult run();

 private:
  void prepare();
  void check_ready() const;
  SaveResult run_alone();
  SaveResult run_jointly();

  std::optional<Engine> engine_;
  std::vector<Entry> entries_;
  SaveOptions options_;
  CheckpointIo io_;
  std::unique_ptr<Snapshot> snapshot_;
  std::exception_ptr refusal_;  // what prepare() threw
};

// One ordinary safetensors file, from entries that have producers and no range. It appears whole
// and durable, or not at all.
void write_safetensors(const std::filesystem::path& path, const std::vector<Entry>& entries,
                       const CheckpointIo& io = {});

// For one thread at a time. No byte is delivered that has not passed its checksum. At most 160
// files stay open, so a checkpoint with more files cannot be read once it has been deleted.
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
  // One of several ranks reads only the files that overlap its shard_of() some tensor.
  void verify(std::span<const std::string> skipped_prefixes = {}, size_t rank = 0,
              size_t ranks = 1);

  // These verify a file first, if that has not been done. Should the drive fail after that, they
  // throw with the target partly written.
  void read(const std::string& name, uint64_t offset_bytes, std::span<std::byte> target);
  // With an offset the target is a shard of the tensor. Without, it must have the tensor's size.
  void load(const std::string& name, Engine& engine, const TensorRef& target,
            std::optional<uint64_t> offset_bytes = std::nullopt);

 private:
  struct Location {
    uint64_t begin_bytes;  // in the tensor
    uint64_t end_bytes;
    size_t file;
    size_t piece;
  };

  [[nodiscard]] std::span<const Location> locate(const std::string& name, uint64_t offset_bytes,
                                                 uint64_t size_bytes) const;
  DataFile& verified(size_t file);

  std::filesystem::path path_;
  std::unique_ptr<Disk> disk_;
  Manifest manifest_;
  std::map<std::string, std::vector<Location>> locations_;  // in order, without the empty ones
  std::vector<std::unique_ptr<DataFile>> files_;
  std::deque<size_t> open_files_;  // in the order of their opening
};

struct OpenOptions {
  std::optional<std::string> tag{};
  bool verify = true;
  std::vector<std::string> skipped_prefixes{};  // as for Checkpoint::verify
  // Without a tag: if the latest is damaged, take the newest that is whole, with a warning.
  bool fall_back = true;
  // All give the same options. Rank 0 chooses, each verifies its shards, and all get one result.
  std::optional<Peers> peers{};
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
