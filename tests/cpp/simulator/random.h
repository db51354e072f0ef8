#pragma once

#include <cstdint>
#include <random>

namespace overspill::simulator {

// The same numbers with every standard library, which the distributions do not promise.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  uint64_t next() { return engine_(); }
  uint64_t below(uint64_t limit) { return next() % limit; }
  bool one_in(uint64_t count) { return count > 0 && below(count) == 0; }  // never, for 0

  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace overspill::simulator
