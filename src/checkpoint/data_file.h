// One safetensors file of a checkpoint, checked against its record in the manifest.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "checkpoint/disk.h"

namespace overspill {

// A piece's checksum, from those of its blocks.
uint64_t combined_checksum(std::span<const uint64_t> block_checksums);

// Whatever is not as recorded throws Damage.
class DataFile {
 public:
  // Reads every byte. The file stays open, so deleting it later does this reader no harm.
  DataFile(const Disk& disk, const Path& folder, const FileRecord& record,
           const std::map<std::string, TensorInfo>& tensors);

  // Bytes of one of the record's pieces. They are checked again, as the drive may have changed.
  void read(IoQueue& queue, size_t index, uint64_t offset_bytes, std::span<std::byte> target) const;

  // The checksums stay, so a file that is opened again needs no second pass.
  [[nodiscard]] bool is_open() const { return file_.has_value(); }
  void close() { file_.reset(); }
  void reopen(const Disk& disk, const Path& path) { file_ = disk.open(path); }

 private:
  struct Stretch {
    uint64_t offset_bytes;
    uint64_t size_bytes;
    uint64_t block_bytes;
    std::vector<uint64_t> checksums;
  };

  uint64_t locate_pieces(const Disk& disk, const FileRecord& record,
                         const std::map<std::string, TensorInfo>& tensors);
  void scan(const CheckpointIo& io, uint64_t header_bytes, uint64_t file_bytes);
  void read_blocks(IoQueue& queue, const Stretch& piece, size_t first,
                   std::span<std::byte> target) const;

  std::optional<File> file_;
  std::vector<Stretch> pieces_;
};

}  // namespace overspill
