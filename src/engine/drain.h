// Reads versions out of the engine, a chunk at a time, for the threads of a snapshot.
// Every method is called with the engine's lock held, and so are the constructor and destructor.
#pragma once

#include <condition_variable>
#include <deque>
#include <optional>
#include <vector>

#include "engine/versions.h"
#include "overspill/snapshot.h"
#include "store/block_io.h"

namespace overspill {

class Drain {
 public:
  Drain(Core& core, std::vector<VersionRef> versions);
  Drain(const Drain&) = delete;
  Drain& operator=(const Drain&) = delete;
  ~Drain();  // releases the versions

  // The most staging buffers that all drains together hold. Any update can run on the rest.
  static size_t most_buffers(const Core& core);

  // Waits for a chunk, in a staging buffer that must be given back. Returns none at the end.
  std::optional<Snapshot::Chunk> next(Lock& lock, BlockIo& io);
  void give_back(const Snapshot::Chunk& chunk);
  void stop();

  // Waits until the chunk can be read, and leaves it unread.
  uint64_t checksum_of(Lock& lock, const Version& version, size_t chunk, BlockIo& io);

  void hurry(Version& version);  // training waits for it
  void wake() { changed_.notify_one(); }

  // An update is done with this staging buffer. Returns whether a drain has taken it over, which
  // spares it a read.
  static bool offer(Core& core, const Node& node, size_t chunk, std::span<std::byte> data,
                    uint64_t checksum);

 private:
  struct Place {
    Version* version;
    size_t chunk;
    size_t buffers = 1;  // that its update may hand over
  };

  std::optional<Place> pick();
  std::optional<Place> next_wanted();
  bool readable_or_requested(const Version& version, size_t chunk);
  Snapshot::Chunk read(Lock& lock, Place place, BlockIo& io);
  uint64_t preview(Lock& lock, const NodeRef& node, size_t chunk, std::span<std::byte> target,
                   BlockIo& io);
  template <typename Action>
  void in_frame(Lock& lock, const NodeRef& node, size_t chunk, const Action& action);
  void wake_everyone();

  Core& core_;
  std::vector<VersionRef> versions_;
  std::deque<Place> cursors_;   // for each version that may have wanted chunks, the first
  std::vector<Place> awaited_;  // being updated or written
  std::deque<Snapshot::Chunk> ready_;
  bool stopped_ = false;
  std::condition_variable changed_;
};

}  // namespace overspill
