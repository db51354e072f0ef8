// What a training run will cost, worked out from the shapes of its weights.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "overspill/dtype.h"
#include "overspill/engine.h"

namespace overspill {

// At most this many micro-batches share one pass over the weights.
inline constexpr uint64_t kMostInterleaved = 32;

struct PlannedWeight {
  uint64_t count = 0;
  DType type = DType::kFloat32;
  std::optional<DType> gradient_type;  // none for a frozen weight
  size_t moments = 2;
  bool has_8bit_state = false;  // for Adam's first two moments
  bool is_eager = false;        // updated inside step(), so the forward pass reads it again
  bool is_in_place = false;     // frozen, and read from the model's own files
};

enum class UseKind : uint8_t {
  kFactor,  // read in both passes, as a matrix or a norm's scale is
  kTerm,    // only in the forward pass, as a bias is
  kLookup,  // a row for each token
};

struct PlannedUse {
  size_t weight = 0;
  UseKind kind = UseKind::kFactor;
  std::optional<size_t> recomputed_layer;  // under gradient checkpointing
  double token_share = 1;  // the chance that a token needs the weight, as for a tile of one expert
};

struct PlannedJob {
  std::vector<PlannedWeight> weights;  // in the order in which they are loaded
  std::vector<PlannedUse> uses;        // in a forward pass
  uint64_t tokens = 1;                 // in one rank's micro-batch
  uint64_t accumulation = 1;
  size_t ranks = 1;
  size_t local_ranks = 1;  // the ranks that share a host's memory and drives
  uint64_t memory_bytes = 0;
  bool on_gpu = false;
  uint64_t device_window_bytes = 0;
  uint64_t device_resident_bytes = 0;
  uint64_t stashed_bytes = 0;  // the activations of a micro-batch, if they go to the store
  bool is_interleaved = false;
  uint64_t wished_window_bytes = 0;  // see Engine::widen_window
};

// One rank's traffic in one pass.
struct PassTraffic {
  double read_bytes = 0;
  double written_bytes = 0;
  double sent_bytes = 0;      // to other ranks
  double updated_bytes = 0;   // read or written in RAM alone, by updates and copies
  double uploaded_bytes = 0;  // to a GPU
  double downloaded_bytes = 0;
};

struct MicroStep {
  PassTraffic forward;
  PassTraffic backward;
};

// Sizes are for a host. Traffic is for a rank, in the steady state.
struct StorePlan {
  uint64_t state_bytes = 0;  // weights, gradients and optimizer state
  uint64_t disk_bytes = 0;
  uint64_t stash_bytes = 0;  // the part of disk_bytes that activations take
  MicroStep first;           // its forward pass applies the update
  MicroStep further;         // the mean of the later micro-steps; interleaved ones count as one
  PassTraffic step;          // in all
  Capacity capacity;
  uint64_t gpu_bytes = 0;          // of the state, what stays on a rank's GPU
  uint64_t gpu_update_bytes = 0;   // that a step's updates read and write there
  uint64_t host_update_bytes = 0;  // and on the host, beside a GPU
};

// The least `memory` that works, and the least at which nothing spills.
uint64_t least_memory_bytes(const PlannedJob& job);
uint64_t memory_bytes_to_hold_all(const PlannedJob& job);

// Runs a few steps through the residency policy of the engine and of the device cache, with no
// data. Throws ConfigError, naming the minimum, for a budget that is too small. Without the
// traffic, it gives only the sizes, and is quick.
StorePlan plan_store(const PlannedJob& job, bool with_traffic = true);

// A host's speeds, with all of its ranks at work.
struct PlannedSpeeds {
  double read_bytes_per_second = 0;
  double update_bytes_per_second = 0;  // read plus written
  // The share of its speed that the compute or the disk keeps while both use the same cores.
  double compute_pace_beside_disk = 1;
  double disk_pace_beside_compute = 1;
  double memory_bytes_per_second = 0;
  double network_bytes_per_second = 0;  // sent by all of the host's ranks
  double forward_seconds = 0;           // of a micro-batch's arithmetic
  double backward_seconds = 0;
  double forward_seconds_per_token = 0;  // in a large micro-batch
  double backward_seconds_per_token = 0;
  double link_bytes_per_second = 0;  // between the host and one GPU, in each direction
  double gpu_update_bytes_per_second = 0;
  double host_seconds = 0;  // that Python takes to queue a micro-batch for a GPU
};

struct TimePlan {
  double step_seconds = 0;
  double disk_seconds = 0;  // this and the next five are without any overlap
  double compute_seconds = 0;
  double network_seconds = 0;
  double link_seconds = 0;
  double host_seconds = 0;  // Python's, or the updates' in a pass where they take longer
  double gpu_seconds = 0;
  uint64_t tokens_to_hide_disk = 0;         // in a step, over all ranks; 0 if nothing spills
  uint64_t micro_batches_to_hide_disk = 0;  // of this size, if they are interleaved
  double written_bytes_per_day = 0;         // by a host
};

TimePlan plan_time(const PlannedJob& job, const StorePlan& store, const PlannedSpeeds& speeds);

}  // namespace overspill
