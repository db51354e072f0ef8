// Asynchronous reads and writes. IoQueue is the one seam that all of them pass: tests put a
// faulty queue in its place.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "overspill/file.h"

namespace overspill {

enum class IoBackend : uint8_t { kAuto, kUring, kAio, kThreads };
enum class Direction : uint8_t { kRead, kWrite };

// "auto", "uring", "aio" or "threads", as in a config.
std::string_view to_string(IoBackend backend);

// One pread or pwrite.
struct IoRequest {
  Direction direction;
  int descriptor;
  std::byte* data;
  uint32_t size_bytes;
  uint64_t offset_bytes;
  uint64_t tag;  // comes back in the completion
};

struct IoCompletion {
  uint64_t tag;
  int64_t result;  // bytes moved, which may be fewer than asked for, or a negative errno
};

// For one thread at a time. Every submitted request gets exactly one completion, in any order;
// a request that the kernel refuses completes with its errno. Destruction waits for requests in
// flight. A queue may pass to another thread while it has none.
class IoQueue {
 public:
  IoQueue() = default;
  IoQueue(const IoQueue&) = delete;
  IoQueue& operator=(const IoQueue&) = delete;
  virtual ~IoQueue() = default;

  // The most requests that may be in flight.
  [[nodiscard]] virtual size_t depth() const = 0;
  virtual void submit(std::span<const IoRequest> requests) = 0;
  // Sleeps until a request completes, then appends all that have. One must be in flight.
  virtual void wait(std::vector<IoCompletion>& completions) = 0;
};

struct BackendChoice {
  IoBackend backend;  // never kAuto
  std::string note;   // for the user, if kAuto passed over a faster back end; else empty
};

// Tries a real transfer, and says why it failed, with the cure. `backend` is not kAuto.
std::optional<std::string> find_obstacle(IoBackend backend);

// kAuto takes the first back end that works; any other that does not work throws ConfigError.
BackendChoice choose_backend(IoBackend wanted);

// `backend` is not kAuto. Throws StorageError if the kernel has no room for another queue.
std::unique_ptr<IoQueue> make_queue(IoBackend backend, size_t depth);

using QueueFactory = std::function<std::unique_ptr<IoQueue>()>;
using QueueWrapper = std::function<std::unique_ptr<IoQueue>(std::unique_ptr<IoQueue>)>;

// make_queue, then `wrap` unless it is empty. The result may be called on any thread.
QueueFactory queue_factory(IoBackend backend, size_t depth, QueueWrapper wrap = {});

// Any address, length and offset.
struct Transfer {
  Direction direction;
  const File* file;
  std::byte* data;
  uint64_t size_bytes;
  uint64_t offset_bytes;
};

// Runs the transfers together and returns when every byte has moved. Aligned parts bypass the page
// cache; short and interrupted requests are resumed. A failure, or a read past the end of the
// file, throws StorageError with file, offset and cause, once nothing is left in flight.
// The queue must be idle. Calls that run at the same time must not write to one 4 KiB page.
void transfer(IoQueue& queue, std::span<const Transfer> transfers);

}  // namespace overspill
