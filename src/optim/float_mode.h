#pragma once

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace overspill {

// Sets this thread's floating-point mode while it lives, so that a result does not depend on which
// thread worked it out. Many x86 processors take a hundred cycles or more over each operation on a
// subnormal number, unless it is flushed to zero. Other processors are left as they are.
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
#else
  explicit FloatMode(bool /*flush_subnormals*/) {}
#endif
};

}  // namespace overspill
