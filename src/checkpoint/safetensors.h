// The safetensors format: a length, a JSON header, then the tensors with no gaps between them.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "overspill/checkpoint.h"

namespace overspill {

inline constexpr uint64_t kLengthBytes = 8;
inline constexpr uint64_t kMostHeaderBytes = 100'000'000;  // as in the safetensors library

// Whether the entry's bytes are in the engine, and not made by a Producer.
inline bool is_paged(const Entry& entry) { return std::holds_alternative<TensorRef>(entry.source); }

// Throws CheckpointError for a name that is taken, or a range or a source that does not fit.
void check_entries(const std::vector<Entry>& entries);

// Returns `info`, but a type that safetensors lacks becomes bytes with one more dimension.
TensorInfo as_stored(TensorInfo info);

// Names the pieces of one file, in order. A tensor's first piece has the tensor's own name.
class PieceNames {
 public:
  std::string next(const std::string& tensor, uint64_t begin);

 private:
  std::set<std::string> seen_;
};

struct FileLayout {
  std::string header;  // with its length before it
  std::vector<uint64_t> offsets_bytes;
  uint64_t size_bytes = 0;
};

// With `aligned`, each tensor starts at a multiple of kIoAlignment and the file ends at one;
// tensors of zeros named "padding/N" fill the gaps. Otherwise `entries`, which point into one
// array, are sorted with the wider types first, so that every element is aligned.
FileLayout lay_out(std::span<const Entry*> entries, bool aligned);

struct StoredTensor {
  TensorInfo info;
  uint64_t offset_bytes;  // in the file
};

// header_size() takes the file's first 8 bytes, and returns the header's size including them. The
// parser takes that many bytes. Both throw CheckpointError naming `file`.
uint64_t header_size(std::string_view length, uint64_t file_bytes, const std::string& file);
std::map<std::string, StoredTensor> parse_header(std::string_view header, uint64_t file_bytes,
                                                 const std::string& file);

}  // namespace overspill
