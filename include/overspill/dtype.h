// Element types.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace overspill {

// The element types that optimizers know. Every other type is stored as kByte.
enum class DType : uint8_t { kByte, kBFloat16, kFloat16, kFloat32, kFloat64 };

constexpr size_t element_bytes(DType type) {
  switch (type) {
    case DType::kBFloat16:
    case DType::kFloat16:
      return 2;
    case DType::kFloat32:
      return 4;
    case DType::kFloat64:
      return 8;
    case DType::kByte:
      break;
  }
  return 1;
}

// "fp32", "bf16" and so on, as in a config.
constexpr std::string_view dtype_name(DType type) {
  switch (type) {
    case DType::kBFloat16:
      return "bf16";
    case DType::kFloat16:
      return "fp16";
    case DType::kFloat32:
      return "fp32";
    case DType::kFloat64:
      return "fp64";
    case DType::kByte:
      break;
  }
  return "non-floating-point";
}

}  // namespace overspill
