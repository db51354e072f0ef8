// Data for timing a drive, which can be neither compressed nor deduplicated.
#pragma once

#include <cstddef>
#include <cstdint>
#include <random>
#include <span>

namespace overspill {

// Buffers are aligned to 8 bytes, and a multiple of that long. Not thread-safe.
class Noise {
 public:
  void fill(std::span<std::byte> buffer) {
    for (uint64_t& word : words_of(buffer)) word = random_();
  }

  // Turns noise into other noise, at the speed of memory.
  void stir(std::span<std::byte> buffer) {
    const uint64_t key = random_();
    for (uint64_t& word : words_of(buffer)) word ^= key;
  }

 private:
  static std::span<uint64_t> words_of(std::span<std::byte> buffer) {
    return {reinterpret_cast<uint64_t*>(buffer.data()), buffer.size() / sizeof(uint64_t)};
  }

  std::mt19937_64 random_{std::random_device()()};
};

}  // namespace overspill
