#pragma once

#include <cstdint>

#include "overspill/host_memory.h"

namespace overspill {

// Memory for direct I/O, outside the arena. It is mapped, because malloc would keep it for the
// thread that freed it; and a child does not get it, as a fork during a read could lose its bytes.
class IoBuffer : public HostMemory {
 public:
  explicit IoBuffer(uint64_t size_bytes) : HostMemory(size_bytes) { hide_from_children(); }
};

}  // namespace overspill
