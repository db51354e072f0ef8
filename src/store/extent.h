// The bytes of one tensor: chunks on disk, and perhaps a frame in the arena.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "overspill/file.h"
#include "overspill/size.h"
#include "store/drives.h"

namespace overspill {

// A chunk's current value is in the frame if it is loaded, else in its block, else zeros.
struct Chunk {
  std::shared_ptr<Block> block;
  bool loaded = false;
  bool dirty = false;       // loaded, and newer than the block
  bool busy = false;        // a worker has it, with the lock released
  bool read_ahead = false;  // read on a guess, and not used since
};

// A frame spans the whole extent, so that operators see one contiguous tensor, but only the chunks
// that are needed get loaded into it. Guarded by its owner's lock.
struct Extent {
  Extent(uint64_t size, uint64_t chunk_size)
      : size_bytes(size), chunk_bytes(chunk_size), chunks(divide_up(size, chunk_size)) {}

  [[nodiscard]] uint64_t frame_bytes() const { return round_up(size_bytes, kIoAlignment); }
  [[nodiscard]] uint64_t bytes_of(size_t chunk) const {
    return std::min(chunk_bytes, size_bytes - chunk * chunk_bytes);
  }
  [[nodiscard]] std::span<std::byte> in_frame(size_t chunk) const {
    return {frame + chunk * chunk_bytes, bytes_of(chunk)};
  }
  // Whether its frame can be taken away now, with nothing lost.
  [[nodiscard]] bool idle() const { return pins == 0 && busy_chunks == 0 && dirty_chunks == 0; }

  void set_dirty(size_t chunk, bool dirty) { count(chunks[chunk].dirty, dirty, dirty_chunks); }
  void set_busy(size_t chunk, bool busy) { count(chunks[chunk].busy, busy, busy_chunks); }

  const uint64_t size_bytes;
  const uint64_t chunk_bytes;
  std::vector<Chunk> chunks;
  size_t dirty_chunks = 0;
  size_t busy_chunks = 0;

  std::byte* frame = nullptr;
  bool resident = false;
  size_t pins = 0;
  uint64_t used_at = 0;    // times on the clock that Frames::find_room is given
  uint64_t wanted_at = 0;  // when it was last seen among the uses to come

 private:
  static void count(bool& flag, bool value, size_t& total) {
    if (flag != value) total = value ? total + 1 : total - 1;
    flag = value;
  }
};

}  // namespace overspill
