#pragma once

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

#include <cstdint>

namespace overspill {

// Sets this thread's floating-point mode while it lives, so that a result does not depend on which
// thread worked it out. Many x86 processors take a hundred cycles or more over each operation on a
// subnormal number, unless it is flushed to zero. Arm does the same for the same results.
class FloatMode {
 public:
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

#ifdef __SSE2__
  explicit FloatMode(bool flush_subnormals) : previous_(_mm_getcsr()) {
    _mm_setcsr(flush_subnormals ? kStandard | kFlushResults | kFlushOperands : kStandard);
  }
  ~FloatMode() { _mm_setcsr(previous_); }

 private:
  static constexpr unsigned kStandard = 0x1F80;  // round to nearest, no exceptions
  static constexpr unsigned kFlushResults = 0x8000;
  static constexpr unsigned kFlushOperands = 0x0040;

  unsigned previous_;
#elif defined(__aarch64__)
  explicit FloatMode(bool flush_subnormals) {
    asm volatile("mrs %0, fpcr" : "=r"(previous_));
    set(flush_subnormals ? kFlush : 0);
  }
  ~FloatMode() { set(previous_); }

 private:
  static constexpr uint64_t kFlush = 1 << 24;  // with no other bit, rounding is to nearest

  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }

  uint64_t previous_ = 0;
#else
  explicit FloatMode(bool /*flush_subnormals*/) {}
#endif
};

}  // namespace overspill
