// What a checkpoint holds, and where. docs/checkpoint-format.md specifies each field.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace overspill {

inline constexpr uint64_t kFormatVersion = 2;

struct TensorInfo {
  // These throw CheckpointError for an unknown type, or a size past 2^60.
  [[nodiscard]] uint64_t element_bytes() const;
  [[nodiscard]] uint64_t count() const;
  [[nodiscard]] uint64_t size_bytes() const { return count() * element_bytes(); }

  bool operator==(const TensorInfo&) const = default;

  std::string dtype;  // "F32", "BF16" and so on, as in safetensors; or "F4_X2", "C32" or "C128"
  std::vector<uint64_t> shape;
};

// Elements [begin, end) of a tensor, in row-major order.
struct Piece {
  std::string tensor;
  uint64_t begin = 0;
  uint64_t end = 0;
  uint64_t block_bytes = 0;
  uint64_t checksum = 0;  // of the checksums of its blocks

  bool operator==(const Piece&) const = default;
};

struct FileRecord {
  std::string name;
  uint64_t size_bytes = 0;
  uint64_t header_checksum = 0;
  std::vector<Piece> pieces;
};

// Whether it has several pieces of one tensor, which takes version 2.
bool repeats_a_tensor(const FileRecord& file);

struct Manifest {
  uint64_t version = 1;  // the lowest whose readers understand its tensors
  std::string tag;       // that it was saved under
  uint64_t serial = 0;   // counts the saves into its folder
  bool latest = true;
  int64_t step = 0;
  std::string saved_at;
  std::map<std::string, TensorInfo> tensors;
  std::vector<FileRecord> files;
};

std::string to_text(const Manifest& manifest);

// Throws CheckpointError naming `file`. In what it returns, each tensor's pieces cover it exactly,
// and no name leads out of the folder.
Manifest parse_manifest(std::string_view text, const std::string& file);

// Parses to_text() of one rank's manifest, whose pieces need not cover its tensors.
Manifest parse_share(std::string_view text);

}  // namespace overspill
