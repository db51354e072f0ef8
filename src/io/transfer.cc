#include <fmt/format.h>
#include <sys/types.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <limits>
#include <optional>
#include <thread>

#include "io/failure.h"
#include "overspill/error.h"
#include "overspill/io_queue.h"
#include "overspill/size.h"

namespace overspill {
namespace {

constexpr uint64_t kMaxRequestBytes = kGiB;  // Linux moves less than 2 GiB a call
constexpr int kMaxStalls = 30;               // about a second of pauses
constexpr int kEndOfFile = -1;               // in place of an errno

Transfer slice(Transfer whole, uint64_t from_bytes, uint64_t to_bytes) {
  whole.data += from_bytes;
  whole.offset_bytes += from_bytes;
  whole.size_bytes = to_bytes - from_bytes;
  return whole;
}

[[noreturn]] void fail(const Transfer& piece, int error) {
  const std::string action = fmt::format("{} {} bytes at offset {} of {}",
                                         piece.direction == Direction::kRead ? "read" : "write",
                                         piece.size_bytes, piece.offset_bytes, piece.file->name());
  if (error != kEndOfFile) throw_storage_error(action, error);
  throw StorageError(fmt::format(
      "Cannot {}: that is past the end of the file. If it was cut short, restore or recreate it.",
      action));
}

void check_range(const Transfer& piece) {
  constexpr uint64_t kLargest = std::numeric_limits<off_t>::max();
  const bool writing = piece.direction == Direction::kWrite;
  if (piece.offset_bytes > kLargest || piece.size_bytes > kLargest - piece.offset_bytes) {
    fail(piece, writing ? EFBIG : kEndOfFile);
  }
  if (writing && !within_file_size_limit(piece.offset_bytes + piece.size_bytes)) fail(piece, EFBIG);
}

// Sorts transfers into direct and buffered pieces, and moves all of the first kind before any of
// the second. The kernel does not keep the two coherent while both are in flight on one page, and
// a page of its cache can be much larger than kIoAlignment.
class Batch {
 public:
  Batch(IoQueue& queue, std::span<const Transfer> transfers) : queue_(queue) {
    direct_.reserve(transfers.size());
    for (const Transfer& whole : transfers) add(whole);
  }

  void run() {
    move_all(direct_, true);
    move_all(buffered_, false);
  }

 private:
  struct Piece {
    Transfer left;   // what has yet to move
    int stalls = 0;  // tries in a row that moved nothing
  };
  struct Failure {
    Transfer piece;
    int error;
  };

  void add(const Transfer& whole) {
    if (whole.size_bytes == 0) return;
    check_range(whole);
    const uint64_t head_bytes = round_up(whole.offset_bytes, kIoAlignment) - whole.offset_bytes;
    if (!whole.file->direct() || whole.size_bytes < head_bytes + kIoAlignment ||
        (reinterpret_cast<uintptr_t>(whole.data) + head_bytes) % kIoAlignment != 0) {
      return append(buffered_, whole);
    }
    const uint64_t body_end = head_bytes + round_down(whole.size_bytes - head_bytes, kIoAlignment);
    append(buffered_, slice(whole, 0, head_bytes));
    append(direct_, slice(whole, head_bytes, body_end));
    append(buffered_, slice(whole, body_end, whole.size_bytes));
  }

  static void append(std::vector<Piece>& pieces, const Transfer& part) {
    for (uint64_t from = 0; from < part.size_bytes; from += kMaxRequestBytes) {
      pieces.push_back({slice(part, from, std::min(from + kMaxRequestBytes, part.size_bytes))});
    }
  }

  // A request's tag is its piece's index.
  void move_all(std::vector<Piece>& pieces, bool direct) {
    const size_t depth = std::min(queue_.depth(), pieces.size());
    requests_.reserve(depth);
    completions_.reserve(depth);
    size_t next = 0;
    size_t in_flight = 0;
    while (true) {
      if (!failure_) {
        for (; next < pieces.size() && in_flight + requests_.size() < depth; ++next) {
          request(pieces[next].left, next, direct);
        }
        if (!requests_.empty()) queue_.submit(requests_);
        in_flight += requests_.size();
      }
      requests_.clear();
      if (in_flight == 0) break;

      completions_.clear();
      queue_.wait(completions_);
      in_flight -= completions_.size();
      int stalls = 0;
      for (const IoCompletion& completion : completions_) {
        Piece& piece = pieces[completion.tag];
        if (!advance(piece, completion.result, direct)) continue;
        request(piece.left, completion.tag, direct);
        stalls = std::max(stalls, piece.stalls);
      }
      if (stalls > 1 && !failure_) pause(stalls);
    }
    if (failure_) fail(failure_->piece, failure_->error);
  }

  void request(const Transfer& piece, uint64_t tag, bool direct) {
    const File& file = *piece.file;
    requests_.push_back({piece.direction,
                         direct ? file.direct_descriptor() : file.buffered_descriptor(), piece.data,
                         static_cast<uint32_t>(piece.size_bytes), piece.offset_bytes, tag});
  }

  // Books a completion, and returns whether the piece needs another request.
  bool advance(Piece& piece, int64_t result, bool direct) {
    if (result <= 0) return may_retry(piece, static_cast<int>(-result));
    const auto moved_bytes = static_cast<uint64_t>(result);
    if (moved_bytes > piece.left.size_bytes) return give_up(piece, EIO);
    piece = {slice(piece.left, moved_bytes, piece.left.size_bytes)};
    if (direct && moved_bytes % kIoAlignment != 0) {
      append(buffered_, piece.left);
      return false;
    }
    return piece.left.size_bytes > 0;
  }

  // `error` is 0 if the request moved nothing and gave no reason.
  bool may_retry(Piece& piece, int error) {
    if (error == 0 && piece.left.direction == Direction::kRead) return give_up(piece, kEndOfFile);
    const bool transient = error == 0 || error == EINTR || error == EAGAIN;
    if (transient && ++piece.stalls < kMaxStalls) return true;
    return give_up(piece, error == 0 ? EIO : error);
  }

  bool give_up(const Piece& piece, int error) {
    if (!failure_) failure_ = {piece.left, error};
    return false;
  }

  static void pause(int stalls) {
    std::this_thread::sleep_for(std::chrono::microseconds(1 << std::min(stalls, 16)));
  }

  IoQueue& queue_;
  std::vector<Piece> direct_;
  std::vector<Piece> buffered_;
  std::vector<IoRequest> requests_;  // about to be submitted
  std::vector<IoCompletion> completions_;
  std::optional<Failure> failure_;  // the first; nothing is submitted after it
};

}  // namespace

void transfer(IoQueue& queue, std::span<const Transfer> transfers) {
  Batch(queue, transfers).run();
}

}  // namespace overspill
