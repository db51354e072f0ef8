// Tensors that are read where they lie, in files of the user's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>
#include <vector>

#include "overspill/file.h"
#include "overspill/source.h"

namespace overspill {

// An open file that must not change. Deleting or replacing its name does no harm.
// Thread-safe. Failures throw StorageError.
class SourceFile {
 public:
  explicit SourceFile(const std::filesystem::path& path);

  [[nodiscard]] const File& file() const { return file_; }
  [[nodiscard]] uint64_t size_bytes() const { return stamp_.size_bytes; }
  [[nodiscard]] int64_t modified_nanoseconds() const { return stamp_.modified_nanoseconds; }

  // Whether reading it at every step is no worse than reading a copy in these scratch folders.
  [[nodiscard]] bool is_as_good_as(std::span<const std::filesystem::path> folders) const;

  // Through the page cache, for bytes that are read once.
  void read(uint64_t offset_bytes, std::span<std::byte> data) const;

  // Goes by the size and the time of the last write.
  void require_unchanged() const;
  [[noreturn]] void refuse_change() const;

 private:
  struct Stamp {
    uint64_t size_bytes;
    int64_t modified_nanoseconds;
    bool operator==(const Stamp&) const = default;
  };
  [[nodiscard]] Stamp present_stamp() const;

  std::filesystem::path path_;
  File file_;
  Stamp stamp_;
};

struct FileRun {
  std::shared_ptr<const SourceFile> file;
  uint64_t offset_bytes = 0;
  uint64_t size_bytes = 0;
};

// The runs, one after another. They need no alignment. A chunk's first read requires that its files
// look unchanged, and each later read must match the first one's checksum.
class FileSource : public Source {
 public:
  // Throws StorageError if a run does not lie within its file.
  explicit FileSource(std::vector<FileRun> runs);

  [[nodiscard]] uint64_t size_bytes() const { return ends_bytes_.empty() ? 0 : ends_bytes_.back(); }
  void read(uint64_t offset_bytes, std::span<std::byte> data, IoQueue& queue) const override;

 private:
  void verify(const SourceFile& file, uint64_t offset_bytes, std::span<std::byte> data) const;

  std::vector<FileRun> runs_;
  std::vector<uint64_t> ends_bytes_;  // of each run, in the tensor
  mutable std::mutex mutex_;
  mutable std::unordered_map<uint64_t, uint64_t> checksums_;  // by offset; guarded by mutex_
};

}  // namespace overspill
