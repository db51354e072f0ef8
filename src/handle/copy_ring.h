#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

#include "io/buffer.h"
#include "overspill/file.h"
#include "overspill/size.h"

namespace overspill {

// Lends whole pages of one buffer in turn. They may come back in any order. Not thread-safe.
class CopyRing {
 public:
  explicit CopyRing(uint64_t size_bytes) : memory_(round_up(size_bytes, kIoAlignment)) {}

  [[nodiscard]] uint64_t size_bytes() const { return memory_.size_bytes(); }

  // Null until the pages whose turn it is have come back. The size is from 1 to size_bytes().
  std::byte* take(uint64_t wanted_bytes) {
    wanted_bytes = round_up(wanted_bytes, kIoAlignment);
    // Starting over when it is empty keeps the pages that were never needed out of RAM.
    if (lent_.empty() || next_ + wanted_bytes > size_bytes()) next_ = 0;
    const auto ahead = lent_.upper_bound(next_);
    if (ahead != lent_.end() && ahead->second < next_ + wanted_bytes) return nullptr;
    const uint64_t begin = next_;
    next_ += wanted_bytes;
    lent_.emplace(next_, begin);
    return memory_.data() + begin;
  }

  void give_back(const std::byte* taken) { lent_.erase(lent_.upper_bound(taken - memory_.data())); }

 private:
  IoBuffer memory_;
  std::map<uint64_t, uint64_t> lent_;  // from each end to its beginning
  uint64_t next_ = 0;
};

}  // namespace overspill
