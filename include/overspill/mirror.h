#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "overspill/engine.h"

namespace overspill {

// A fixed address for a tensor, for code that needs raw pointers to many tensors at once, as
// torch.save and safetensors do. The address maps a scratch file, so any number of mirrors can be
// in use without RAM running out. The address is safe to read and write for as long as the mirror
// lives. Thread-safe; it throws what Engine throws, and StorageError for its own file, whose space
// it takes when it is made.
class Mirror {
 public:
  Mirror(Engine engine, TensorRef tensor);
  // For values that the caller passes to fill(), such as a tensor gathered from shards.
  Mirror(Engine engine, uint64_t size_bytes);
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;
  ~Mirror();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] uint64_t size_bytes() const { return size_bytes_; }

  // Copies the tensor's current values to the address, if they have changed since the last fill.
  void fill();
  // The values may come in parts, in order. Each but the last is a multiple of 2 MiB.
  void fill(std::span<std::byte> values, uint64_t offset_bytes = 0);
  // Whether anything has been written through the address since fill().
  [[nodiscard]] bool changed() const;

 private:
  void copy_in(std::span<std::byte> values, uint64_t offset_bytes, uint64_t generation);

  Engine engine_;
  TensorRef tensor_;
  uint64_t size_bytes_;
  std::byte* data_;
  mutable std::mutex mutex_;            // guards all below
  std::optional<uint64_t> generation_;  // of the tensor, at the last fill
  std::vector<uint64_t> checksums_;
};

}  // namespace overspill
