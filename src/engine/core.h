// The parts of one engine, shared by all of its handles.
#pragma once

#include <sys/types.h>

#include <memory>
#include <mutex>
#include <string>
#include <unordered_set>
#include <vector>

#include "base/process_memory.h"
#include "engine/mirror_file.h"
#include "engine/pager.h"
#include "engine/read_ahead.h"
#include "engine/workers.h"
#include "overspill/engine.h"
#include "store/block_io.h"
#include "store/drives.h"
#include "store/frames.h"

namespace overspill {

struct Core {
  explicit Core(EngineOptions engine_options);

  // Takes the lock. Throws in a forked child, and once the store has failed.
  Lock enter();
  // A child has none of the threads, and the lock may have been held when it forked.
  [[nodiscard]] bool forked() const;
  [[nodiscard]] std::unique_ptr<IoQueue> new_queue() const;

  const EngineOptions options;
  const pid_t process_id;
  const BackendChoice backend;
  std::vector<std::string> notes;
  Traffic traffic;
  HeapTrimmer heap;
  Drives drives;

  std::mutex mutex;  // guards all below
  Frames frames;
  std::unordered_set<Node*> nodes;  // those that have a Tensor
  uint64_t tensor_bytes = 0;
  uint64_t next_key = 1;
  std::unique_ptr<MirrorFile> mirror_file;  // made on first use
  ReadAhead read_ahead;
  Pager pager;
  Workers workers;  // last, so that its threads stop first
};

}  // namespace overspill
