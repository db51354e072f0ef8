#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "overspill/engine.h"

namespace overspill {

// Bytes that are put aside in the store, such as an activation that a backward pass will need.
// A stash may be larger than the budget. Reading a stash starts reads of earlier stashes, the
// newest first. Thread-safe; it throws what Engine throws.
//
// Interleaved micro-batches read in another order, which they state as a `rank` above 0: the
// highest is read first. Only such a stash may take resident memory, and only what no tensor needs.
class Stash {
 public:
  // Copies the data, and returns before it is written. If the drives are full, the copy stays in
  // RAM while EngineOptions::spare_memory_bytes allows. Otherwise this throws StorageError, and the
  // engine stays usable.
  Stash(Engine engine, std::span<const std::byte> data, uint64_t rank = 0);

  // For a caller that fills and reads pieces() itself, as a GPU's copies do. The stash holds zeros.
  Stash(Engine engine, uint64_t size_bytes, uint64_t most_piece_bytes, uint64_t rank = 0);

  [[nodiscard]] uint64_t size_bytes() const { return size_bytes_; }
  [[nodiscard]] const std::vector<TensorRef>& pieces() const { return pieces_; }

  // Call before the pieces are read, the last one first.
  void begin_reading();

  // `target` has size_bytes() bytes.
  void read(std::span<std::byte> target);

 private:
  void make_pieces(uint64_t most_piece_bytes, uint64_t rank);

  Engine engine_;
  uint64_t size_bytes_;
  std::vector<TensorRef> pieces_;
  std::vector<std::byte> in_memory_;  // in place of the pieces
};

}  // namespace overspill
