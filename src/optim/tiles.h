// Cuts an update into tiles that fit the first-level cache, in types that a kernel's loop can read.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "optim/update.h"

namespace overspill {

struct Tile {
  size_t count = 0;  // a multiple of kVectorElements
  void* weight = nullptr;
  void* remainder = nullptr;
  const void* gradient = nullptr;
  std::array<void*, kMaxMoments> state{};  // by slot
  bool prefetch = false;                   // the next tile should be fetched meanwhile
};

class Tiles {
 public:
  Tiles(const UpdateRule& rule, std::span<UpdateOperand> operands, size_t count);

  // Of the arrays in a Tile. A master that is decoded here is an fp32 weight to the kernel.
  [[nodiscard]] DType weight_type() const;
  [[nodiscard]] DType gradient_type() const;

  // Encodes and checksums the last tile, then checksums and decodes the next. Null at the end.
  const Tile* next();

 private:
  // One operand's part of the present tile.
  struct Lane {
    [[nodiscard]] void* array() {
      return values.empty() ? static_cast<void*>(blocks) : values.data();
    }

    UpdateOperand* operand;
    std::span<std::byte> rest;        // of the operand's data, after the tile
    std::span<std::byte> stored{};    // the tile's part of the data
    std::byte* blocks = nullptr;      // `stored`, or `padded` in a short last tile
    std::vector<std::byte> padded{};  // a copy of `stored`, filled up with zeros
    std::vector<float> values{};      // empty unless the operand is decoded
  };

  Lane* lane_of(std::string_view name);
  void begin_tile();
  void end_tile();

  std::vector<Lane> lanes_;
  Lane* weight_;
  Lane* remainder_;  // may be null
  Lane* gradient_;
  std::vector<Lane*> state_;
  uint32_t step_;
  size_t granule_;  // the fewest elements that are whole vectors and whole blocks of every format
  size_t stride_;
  size_t left_;       // the elements after the present tile
  size_t count_ = 0;  // of the present tile, without its padding
  Tile tile_;
};

}  // namespace overspill
