#pragma once

#include <cstddef>
#include <cstdint>
#include <new>

#include "overspill/file.h"

namespace overspill {

// Uninitialised memory that is aligned for direct I/O.
class IoBuffer {
 public:
  explicit IoBuffer(uint64_t size_bytes)
      : data_(static_cast<std::byte*>(::operator new(size_bytes, kAlignment))) {}
  IoBuffer(const IoBuffer&) = delete;
  IoBuffer& operator=(const IoBuffer&) = delete;
  ~IoBuffer() { ::operator delete(data_, kAlignment); }

  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{kIoAlignment};

  std::byte* data_;
};

}  // namespace overspill
