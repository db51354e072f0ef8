// Tensors that live on disk and pass through a fixed amount of RAM.
//
// Everything here is thread-safe, and each handle keeps its engine running. The first failed read
// or write sticks: every later call throws the same StorageError. A forked child may destroy
// handles, but any other call there throws Error.
//
// A full drive does not stick, and loses nothing. A call that needs more disk space than is
// reserved asks for it first, and throws StorageError if there is none. If a drive refuses a write
// all the same, calls that need that write wait for space; a Snapshot needs none.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "overspill/drive_stats.h"
#include "overspill/dtype.h"
#include "overspill/format.h"
#include "overspill/io_queue.h"
#include "overspill/io_tuning.h"
#include "overspill/meter.h"
#include "overspill/optimizer.h"
#include "overspill/source.h"

namespace overspill {

struct Core;
struct Node;
struct Policy;

// For benchmarks that stand a small model in for a large one: the engine works no faster than this.
// Zero sets no limit.
struct SimulatedRates {
  double drive_bytes_per_second = 0;   // reads and writes together
  double update_bytes_per_second = 0;  // of the operands that updates read and write
};

struct EngineOptions {
  uint64_t memory_bytes = 0;
  size_t local_ranks = 1;  // the ranks that divide `memory_bytes`, each with its own engine
  std::vector<std::filesystem::path> paths;  // folders that exist, one for each drive
  IoBackend io = IoBackend::kAuto;
  // How long a request waits for room that only other leases can free, before it throws.
  std::chrono::milliseconds lease_timeout = std::chrono::minutes(1);
  // How long a call waits for space on a drive that has refused a write, before it throws.
  std::chrono::milliseconds space_timeout = std::chrono::minutes(10);
  // The RAM that may be taken now, outside the budget, for a Stash that finds the drives full.
  std::function<uint64_t()> spare_memory_bytes;
  // Runs ten times a second on a thread that is waiting, and may throw to end the wait, as for
  // Ctrl-C. The engine stays usable.
  std::function<void()> check_interrupt;
  // Takes a line for the user, on the thread that is held up by what the line describes.
  std::function<void(const std::string&)> warn;
  // Set if a device copies from and to leases, whose memory may then be pinned. Runs on a thread
  // that lacks room, and returns whether it has ended a lease that a copy was holding.
  std::function<bool()> end_a_copy;
  // For tests: wraps each queue that the engine makes.
  QueueWrapper wrap_queue;
  // For tests: a power of two from 2,048 up to this, so that small tensors have many chunks.
  uint64_t chunk_elements = 131072;
  IoTuning io_tuning;
  SimulatedRates simulated_rates;
  const Policy* policy = nullptr;  // for tests: eviction costs in place of the host's
};

struct EngineStats {
  uint64_t bytes_read = 0;
  uint64_t bytes_written = 0;
  double io_wait_seconds = 0;  // callers' time spent waiting while a drive worked
  uint64_t peak_memory_bytes = 0;
  uint64_t resident_bytes = 0;
  uint64_t disk_bytes = 0;
  uint64_t prefetch_hits = 0;  // uses that found their data in memory or on its way
  uint64_t prefetch_misses = 0;
  uint64_t wasted_read_bytes = 0;  // read ahead, then dropped unused
  uint64_t pending_tasks = 0;
  IoBackend io_backend = IoBackend::kAuto;
  IoTuning io_tuning;
  bool direct_io = false;
  std::vector<DriveStats> drives;
};

// How the engine's memory is divided at present.
struct Capacity {
  uint64_t window_bytes = 0;    // for the tensors that pass through
  uint64_t resident_bytes = 0;  // for the tensors that stay
  uint64_t spare_bytes = 0;     // of the resident room, what no expected tensor needs
};

// A flat array in the store. Its memory and disk space are freed with the last reference.
class Tensor {
 public:
  Tensor(std::shared_ptr<Core> core, std::shared_ptr<Node> node);
  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;
  ~Tensor();

  [[nodiscard]] const Format& format() const;
  [[nodiscard]] DType type() const;  // of its format's values
  [[nodiscard]] uint64_t count() const;
  [[nodiscard]] uint64_t size_bytes() const;
  // The unit of reads and writes. A chunk holds whole blocks of the format, and then padding up to
  // a multiple of kIoAlignment. Plain formats need no padding.
  [[nodiscard]] uint64_t chunk_bytes() const;

 private:
  friend class Engine;
  friend class Lease;
  std::shared_ptr<Core> core_;
  std::shared_ptr<Node> node_;
};

using TensorRef = std::shared_ptr<Tensor>;

struct ByteRange {
  uint64_t begin;
  uint64_t end;
};

enum class AccessMode : uint8_t {
  kRead,
  kModify,
  kOverwrite,  // every byte of the ranges will be written, so they need not be read
};

struct Access {
  TensorRef tensor;
  AccessMode mode = AccessMode::kRead;
  std::vector<ByteRange> ranges;
};

// Holds a tensor in memory. data() is its first byte; only the ranges asked for are valid. What
// has been written goes to the store when the lease ends.
class Lease {
 public:
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] uint64_t size_bytes() const { return tensor_->size_bytes(); }

  // Says that an overwrite is complete. Without this call, chunks that were never read keep their
  // old values, so an operator that fails loses nothing.
  void commit();

 private:
  friend class Engine;
  explicit Lease(TensorRef tensor) : tensor_(std::move(tensor)) {}

  TensorRef tensor_;
  std::byte* data_ = nullptr;
  bool held_ = false;
  bool writes_ = false;
  std::vector<size_t> chunks_;
};

// The operands of one optimizer step, all of one length. See overspill/optimizer.h for the types.
struct UpdateTensors {
  TensorRef weight;
  TensorRef remainder;  // for a 16-bit weight: of remainder_type, or in a format for masters
  TensorRef gradient;
  std::vector<TensorRef> moments;  // in the order of state_operands, each in a format of its own
};

class Engine {
 public:
  // Throws ConfigError for a budget or back end that cannot work, StorageError for a folder.
  explicit Engine(const EngineOptions& options);

  // Lines for the user about slower paths that had to be taken.
  [[nodiscard]] const std::vector<std::string>& notes() const;

  // Checks the budget and reserves disk space for `new_bytes` beside the tensors that exist, so
  // that a job that cannot work is refused before it starts. `new_state_bytes` of them are
  // optimizer state, which is the last to get memory. `largest_tensor_bytes` is 0 if none of them
  // are weights; weights that are made later then ask for space of their own.
  // `new_borrowed_bytes` of them are weights with a source, which need no space.
  void expect(uint64_t largest_tensor_bytes, uint64_t new_bytes, uint64_t new_state_bytes = 0,
              uint64_t new_borrowed_bytes = 0);
  // Has later calls of `expect` count a weight with a source, which is about to be trained.
  void expect_writes(const TensorRef& tensor);

  // Takes at least this much out of the budget for the device cache, in which the caller gathers
  // whole tensors from shards. Returns how much that cache may have in all.
  uint64_t set_aside(uint64_t largest_tensor_bytes, uint64_t cache_bytes);

  [[nodiscard]] Capacity capacity() const;

  // Widens the window to this size, as far as the budget allows. The room comes from the resident
  // tensors, unless all of their kind fit.
  void widen_window(uint64_t window_bytes);

  // For micro-batches that use the same tensors in turn. From begin_hold until the next call of
  // either function, a tensor that is used stays in memory unless an operand needs its room, and
  // its writes wait. Read-ahead learns only from its first use.
  void begin_hold();
  void end_hold();

  // The memory that holds every lease.
  [[nodiscard]] std::span<std::byte> arena() const;

  // New tensors hold zeros, which cost no I/O, or else the bytes of their source.
  TensorRef create_weight(DType type, uint64_t count,
                          std::shared_ptr<const Source> source = nullptr);
  TensorRef create_state(const Format& format, uint64_t count);
  TensorRef create_state(DType type, uint64_t count) {
    return create_state(plain_format(type), count);
  }
  // Takes the place of the weight's earlier gradient in the order of use.
  TensorRef create_gradient(const TensorRef& weight, DType type, uint64_t count);

  // Reserves room for all the tensors at once and returns their leases, with current values. Each
  // tensor appears once. Throws ConfigError, naming the budget needed, if they can never fit.
  // Read-ahead learns only from the calls that are `in_order`.
  std::vector<std::unique_ptr<Lease>> acquire(std::span<const Access> accesses,
                                              bool in_order = true);
  // The same, for all of one tensor.
  std::unique_ptr<Lease> lease(const TensorRef& tensor, AccessMode mode);

  // Records a step. Each chunk is updated when it is next read or read ahead, or before the
  // gradient is changed or the next step is recorded. Throws Error, and records nothing, for a
  // step below 1, an unknown kernel or option, or tensors that do not match.
  void defer_update(const UpdateRule& rule, const UpdateTensors& tensors);

  // Applies the tensor's pending update. After this call for each weight, a step's calls of
  // defer_update do not wait for a full drive, which could otherwise end the step halfway.
  void finish_update(const TensorRef& tensor);

  // Whether a lease for reading would come without a wait.
  [[nodiscard]] bool is_loaded(const TensorRef& tensor) const;

  // Starts to read the tensors that are expected next.
  void read_ahead();
  // Starts to read a tensor whose use is no part of the order, if room comes cheaply.
  void prefetch(const TensorRef& tensor);

  // Call after the last defer_update of a step. Reads ahead, applies the updates that need
  // no I/O, and ends the meter's step. Beside a device, it only starts those updates.
  void end_step();

  // While an engine lives, malloc keeps freed memory from one step to the next, as far as the
  // budget has room. This call returns that memory to the system.
  void trim_heap();
  // Lets malloc keep so much more, in place of activations that the caller has spilled.
  void set_extra_heap_slack(uint64_t size_bytes);

  // For a gradient this needs no I/O: the sums are taken as it streams out, or in memory.
  double sum_of_squares(const TensorRef& tensor);

  // Applies every recorded update and waits for all I/O.
  void synchronize();

  void throw_if_failed() const;

  [[nodiscard]] EngineStats stats() const;
  [[nodiscard]] Meter& meter() const;
  [[nodiscard]] const QueueFactory& queues() const;  // of the back end in use

 private:
  friend class Mirror;
  friend class Snapshot;
  friend class Stash;
  [[nodiscard]] const std::shared_ptr<Node>& node_of(const TensorRef& tensor) const;

  std::shared_ptr<Core> core_;
};

// Throws the ConfigError that an engine with this budget would throw for a tensor of this size.
void check_budget(uint64_t memory_bytes, uint64_t largest_tensor_bytes, size_t local_ranks = 1,
                  uint64_t cache_bytes = 0);

}  // namespace overspill
