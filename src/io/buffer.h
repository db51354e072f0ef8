#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <new>

namespace overspill {

// Memory that is aligned for direct I/O. It is mapped, because malloc would keep it for the thread
// that freed it, outside the budget.
class IoBuffer {
 public:
  explicit IoBuffer(uint64_t size_bytes)  // above 0
      : size_bytes_(size_bytes),
        data_(
            mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (data_ == MAP_FAILED) throw std::bad_alloc();
    madvise(data_, size_bytes, MADV_DONTFORK);  // a fork during a direct read could lose its bytes
  }
  IoBuffer(const IoBuffer&) = delete;
  IoBuffer& operator=(const IoBuffer&) = delete;
  ~IoBuffer() { munmap(data_, size_bytes_); }

  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(data_); }

 private:
  uint64_t size_bytes_;
  void* data_;
};

}  // namespace overspill
