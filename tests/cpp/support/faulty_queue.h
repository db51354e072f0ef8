#pragma once

#include <fcntl.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "overspill/io_queue.h"
#include "overspill/size.h"

namespace overspill {

// What goes wrong with one request: `Fault{.error = EIO}`. The default is nothing.
struct Fault {
  int error = 0;                          // fails with this errno, and moves nothing
  std::optional<uint32_t> limit_bytes{};  // moves no more than this
  bool drop = false;                      // reports success, and moves nothing
  std::optional<uint64_t> flip_bit{};     // of a read's data, modulo its length in bits
};

// Passes requests to a real queue, with the faults that a hook asks for. The hook runs on the
// submitting thread, once for each request, so one that several queues share must be thread-safe.
class FaultyQueue final : public IoQueue {
 public:
  using Hook = std::function<Fault(const IoRequest&)>;

  FaultyQueue(std::unique_ptr<IoQueue> real, Hook hook)
      : real_(std::move(real)), hook_(std::move(hook)) {}

  [[nodiscard]] size_t depth() const override { return real_->depth(); }
  [[nodiscard]] size_t in_flight() const { return faked_.size() + passed_.size(); }

  void submit(std::span<const IoRequest> requests) override {
    for (const IoRequest& request : requests) {
      const Fault fault = hook_(request);
      const uint32_t size_bytes =
          std::min(request.size_bytes, fault.limit_bytes.value_or(request.size_bytes));
      if (fault.error != 0) {
        faked_.push_back({request.tag, -fault.error});
      } else if (fault.drop || size_bytes == 0) {
        faked_.push_back({request.tag, size_bytes});
      } else {
        pass(request, size_bytes, fault);
      }
    }
  }

  void wait(std::vector<IoCompletion>& completions) override {
    if (!faked_.empty()) {
      completions.insert(completions.end(), faked_.begin(), faked_.end());
      faked_.clear();
      return;
    }
    const size_t first = completions.size();
    real_->wait(completions);
    for (IoCompletion& completion : std::span(completions).subspan(first)) {
      const Passed passed = passed_.extract(completion.tag).mapped();
      const IoRequest& request = passed.request;
      completion = {request.tag, std::min<int64_t>(completion.result, passed.size_bytes)};
      if (passed.flip_bit && request.direction == Direction::kRead && completion.result > 0) {
        const uint64_t bit = *passed.flip_bit % (completion.result * 8);
        request.data[bit / 8] ^= std::byte{1} << (bit % 8);
      }
    }
  }

 private:
  struct Passed {
    IoRequest request;
    uint32_t size_bytes;
    std::optional<uint64_t> flip_bit;
  };

  void pass(IoRequest request, uint32_t size_bytes, const Fault& fault) {
    passed_.emplace(next_tag_, Passed{request, size_bytes, fault.flip_bit});
    // The kernel refuses an unaligned direct request: move whole pages, and report fewer bytes.
    const uint64_t unit = (fcntl(request.descriptor, F_GETFL) & O_DIRECT) != 0 ? kIoAlignment : 1;
    request.size_bytes = std::min<uint64_t>(request.size_bytes, round_up(size_bytes, unit));
    request.tag = next_tag_++;
    real_->submit({&request, 1});
  }

  std::unique_ptr<IoQueue> real_;
  Hook hook_;
  std::vector<IoCompletion> faked_;
  std::unordered_map<uint64_t, Passed> passed_;  // by the tag that the real queue sees
  uint64_t next_tag_ = 0;
};

}  // namespace overspill
