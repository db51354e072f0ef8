// The parts of one engine, shared by all of its handles.
//
// A weight is a Node. Callers only ask and wait; a worker moves the bytes, in a ChunkJob:
//
//   use       Engine::acquire         Residency finds room   ChunkJob::load
//   gradient  ~Lease                  Pager::release         ChunkJob::store, which also sums
//   step      Engine::defer_update    sets Node::pending     no I/O
//   next use  acquire, or ReadAhead   Goal::kCurrent         ChunkJob::update
//   save      Snapshot                Versions::pin          SnapshotReader gives out chunks
#pragma once

#include <sys/types.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/process_memory.h"
#include "base/throttle.h"
#include "engine/disk_space.h"
#include "engine/mirror_file.h"
#include "engine/pager.h"
#include "engine/queue_supply.h"
#include "engine/read_ahead.h"
#include "engine/shortage.h"
#include "engine/snapshot_reader.h"
#include "engine/versions.h"
#include "engine/workers.h"
#include "overspill/engine.h"
#include "store/block_io.h"
#include "store/drives.h"
#include "store/frames.h"

namespace overspill {

// Nodes are not ordered by address, so that the same calls do the same work in the same order.
struct OlderFirst {
  bool operator()(const Node* a, const Node* b) const { return a->birth < b->birth; }
};

struct Core {
  explicit Core(EngineOptions engine_options);

  // Takes the lock. Throws in a forked child, and once the store has failed.
  Lock enter();
  // A forked child has none of the threads, and may have inherited the lock as held.
  [[nodiscard]] bool forked() const;

  [[nodiscard]] BlockIo new_io() { return {new_queue(), traffic, tuning.block_bytes}; }

  // With the lock held: a node has got a Tensor, or has lost it.
  void add(Node& node);
  void remove(Node& node);
  void expect_writes(Node& node);  // ends Node::borrowed
  // With the lock held: whether a ranked stash may have so much more of the resident room.
  [[nodiscard]] bool can_keep_stash(uint64_t size_bytes) const;
  [[nodiscard]] uint64_t spare_resident_bytes() const;

  // These need no lock: each is constant after construction, or is thread-safe.
  const EngineOptions options;
  const pid_t process_id;
  const BackendChoice backend;
  QueueSupply queue_supply;
  const QueueFactory new_queue = [this] { return queue_supply.make(); };
  std::vector<std::string> notes;
  Traffic traffic{options.simulated_rates.drive_bytes_per_second};
  Meter meter{traffic};
  HeapTrimmer heap;
  Throttle update_throttle{options.simulated_rates.update_bytes_per_second};
  Drives drives;
  std::atomic<bool> stash_in_memory_reported = false;

  std::mutex mutex;  // guards all below
  Frames frames;
  const IoTuning tuning;
  std::set<Node*, OlderFirst> nodes;  // the nodes that have a Tensor
  uint64_t tensor_bytes = 0;          // of `nodes`, without spilled activations
  uint64_t weight_bytes = 0;
  uint64_t borrowed_bytes = 0;  // of the weights
  uint64_t ranked_stash_bytes = 0;
  uint64_t extra_heap_slack_bytes = 0;
  DiskSpace disk_space{*this};
  Shortage shortage{options.space_timeout};
  uint64_t next_key = 1;
  uint64_t births = 0;
  bool sums_requested = false;              // of all resident gradients, in this step
  std::unique_ptr<MirrorFile> mirror_file;  // made on first use; thread-safe from then on
  Versions versions{*this};
  std::vector<SnapshotReader*> snapshot_readers;
  size_t snapshot_buffers = 0;  // the staging buffers that the readers hold
  ReadAhead read_ahead{*this};
  Pager pager;
  Workers workers{*this};  // last, so that its threads stop first
};

// A forked child must not run a destructor that touches the engine's state.
template <typename T>
void leak(T& owner) {
  [[maybe_unused]] const auto* kept = new (std::nothrow) T(std::move(owner));
}

// Without the lock. A tensor that is given no key gets a new one.
TensorRef create_tensor(const std::shared_ptr<Core>& core, const Format& format, uint64_t count,
                        Role role, std::optional<uint64_t> key = std::nullopt,
                        std::shared_ptr<const Source> source = nullptr);
// The same for a piece of a Stash.
TensorRef create_piece(const std::shared_ptr<Core>& core, uint64_t size_bytes, uint64_t rank);

}  // namespace overspill
