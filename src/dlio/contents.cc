#include "dlio/contents.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/checksum.h"

namespace overspill::dlio {
namespace {

using Words = uint64_t __attribute__((vector_size(32)));
using Unit = std::array<std::byte, Contents::kUnitBytes>;

// SplitMix64's output function.
uint64_t scramble(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
  value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
  return value ^ (value >> 31);
}

// Four xorshift128+ generators side by side, which need no multiplication and outrun memory. The
// state takes in the key and the offset apart, so that no file is a shifted copy of another.
[[gnu::always_inline]] inline void generate(uint64_t key, uint64_t offset_bytes, std::byte* unit) {
  const uint64_t place = scramble(scramble(key) + offset_bytes) ^ key;
  Words older = {scramble(place), scramble(place + 1), scramble(place + 2), scramble(place + 3)};
  Words newer = {scramble(place + 4), scramble(place + 5), scramble(place + 6),
                 scramble(place + 7)};
#pragma GCC unroll 4
  for (size_t at = 0; at < Contents::kUnitBytes; at += sizeof(Words)) {
    const Words mixed = older ^ (older << 23);
    older = newer;
    newer ^= mixed ^ (mixed >> 18) ^ (newer >> 5);
    const Words output = older + newer;
    std::memcpy(unit + at, &output, sizeof(output));
  }
}

#ifdef __x86_64__
[[gnu::target("avx2")]] void generate_avx2(uint64_t key, uint64_t offset_bytes, std::byte* unit) {
  generate(key, offset_bytes, unit);
}
#endif

void generate_unit(uint64_t key, uint64_t offset_bytes, std::byte* unit) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return generate_avx2(key, offset_bytes, unit);
#endif
  generate(key, offset_bytes, unit);
}

uint64_t hash_of(std::string_view name) { return checksum(std::as_bytes(std::span(name))); }

}  // namespace

Contents::Contents(uint64_t seed, std::string_view name) : first_word_(seed ^ hash_of(name)) {}

uint64_t Contents::seed_of(std::string_view name, uint64_t first_word) {
  return first_word ^ hash_of(name);
}

void Contents::make_unit(uint64_t offset_bytes, std::byte* unit) const {
  generate_unit(first_word_, offset_bytes, unit);
  if (offset_bytes == 0) std::memcpy(unit, &first_word_, sizeof(first_word_));
}

void Contents::fill(uint64_t offset_bytes, std::span<std::byte> data) const {
  size_t at = 0;
  for (; data.size() - at >= kUnitBytes; at += kUnitBytes) make_unit(offset_bytes + at, &data[at]);
  if (at == data.size()) return;
  Unit last;
  make_unit(offset_bytes + at, last.data());
  std::memcpy(&data[at], last.data(), data.size() - at);
}

std::optional<uint64_t> Contents::find_damage(uint64_t offset_bytes,
                                              std::span<const std::byte> data) const {
  alignas(64) Unit expected;
  for (size_t at = 0; at < data.size(); at += kUnitBytes) {
    const auto found = data.subspan(at, std::min(kUnitBytes, data.size() - at));
    make_unit(offset_bytes + at, expected.data());
    if (std::memcmp(found.data(), expected.data(), found.size()) != 0) {
      return offset_bytes + at + (std::ranges::mismatch(found, expected).in1 - found.begin());
    }
  }
  return std::nullopt;
}

}  // namespace overspill::dlio
