#include "store/arena.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <cerrno>

#include "base/process_memory.h"
#include "io/failure.h"
#include "overspill/error.h"
#include "overspill/size.h"

namespace overspill {
namespace {

constexpr uint64_t kHugePageBytes = 2 * kMiB;

}  // namespace

Arena::Arena(uint64_t size_bytes, bool keeps_pages)
    : mapping_bytes_(size_bytes + 2 * kHugePageBytes), keeps_pages_(keeps_pages) {
  mapping_ = mmap(nullptr, mapping_bytes_, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping_ == MAP_FAILED) {
    throw ConfigError(fmt::format("Cannot set aside {} of memory: {}. Lower `memory`.",
                                  format_size(size_bytes), describe_errno(errno)));
  }
  const auto address = reinterpret_cast<uintptr_t>(mapping_);
  base_ = static_cast<std::byte*>(mapping_) + (round_up(address, kHugePageBytes) - address);
  // Both are advice. Huge pages make direct I/O much cheaper; and a forked data-loader worker must
  // not share these pages, or the next step would copy every one of them.
  madvise(mapping_, mapping_bytes_, MADV_HUGEPAGE);
  madvise(mapping_, mapping_bytes_, MADV_DONTFORK);
}

Arena::~Arena() { munmap(mapping_, mapping_bytes_); }

void Arena::release(uint64_t begin, uint64_t end) const {
  begin = round_up(begin, page_bytes());
  end = round_down(end, page_bytes());
  if (begin < end && !keeps_pages_) madvise(at(begin), end - begin, MADV_DONTNEED);
}

}  // namespace overspill
