// Where the chunks of a tensor come from until they are first written.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "overspill/io_queue.h"

namespace overspill {

// The engine never writes to a source, and may read a chunk any number of times, so the bytes must
// not change. Neither `read` nor the destructor may call the engine.
class Source {
 public:
  virtual ~Source() = default;

  // Fills `data` with the tensor's bytes from `offset_bytes` on. `data` is aligned to kIoAlignment,
  // with room for its size rounded up to that. Runs on several threads at once, each with an idle
  // queue of its own. Throws StorageError. That fails only the tensor's next user, unless a write
  // to the tensor is expected: then it sticks like any failed read.
  virtual void read(uint64_t offset_bytes, std::span<std::byte> data, IoQueue& queue) const = 0;
};

}  // namespace overspill
