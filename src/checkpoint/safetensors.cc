#include "checkpoint/safetensors.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "checkpoint/damage.h"
#include "checkpoint/json.h"
#include "overspill/file.h"
#include "overspill/size.h"

namespace overspill {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

constexpr uint64_t kMostElements = uint64_t{1} << 57;

// A byte of two 4-bit values. PyTorch counts the bytes, and a file's header counts the values.
constexpr const char* kPairs = "F4_X2";
constexpr const char* kHalves = "F4";

constexpr auto kWidths = std::to_array<std::pair<std::string_view, uint64_t>>({
    {"BOOL", 1},    {"U8", 1},          {"I8", 1},          {kPairs, 1},    {"F8_E4M3", 1},
    {"F8_E5M2", 1}, {"F8_E4M3FNUZ", 1}, {"F8_E5M2FNUZ", 1}, {"F8_E8M0", 1}, {"U16", 2},
    {"I16", 2},     {"F16", 2},         {"BF16", 2},        {"U32", 4},     {"I32", 4},
    {"F32", 4},     {"C32", 4},         {"U64", 8},         {"I64", 8},     {"F64", 8},
    {"C64", 8},     {"C128", 16},
});

TensorInfo to_header(const TensorInfo& tensor) {
  TensorInfo info = as_stored(tensor);
  if (info.dtype != kPairs) return info;
  if (info.shape.empty()) info.shape = {1};
  info.shape.back() *= 2;
  return {kHalves, info.shape};
}

TensorInfo from_header(TensorInfo info) {
  if (info.dtype != kHalves) return info;
  if (info.shape.empty() || info.shape.back() % 2 != 0) throw Malformed("a row ends within a byte");
  info.shape.back() /= 2;
  return {kPairs, info.shape};
}

std::map<std::string, StoredTensor> parse_tensors(std::string_view header, uint64_t file_bytes) {
  std::map<std::string, StoredTensor> tensors;
  std::vector<std::pair<uint64_t, uint64_t>> ranges;
  const Json json = parse_object(header.substr(kLengthBytes));
  for (const auto& [name, entry] : json.items()) {
    if (name == "__metadata__") continue;
    const TensorInfo info = from_header({text_of(entry, "dtype"), numbers_of(entry, "shape")});
    const std::vector<uint64_t> range = numbers_of(entry, "data_offsets");
    if (range.size() != 2 || range[1] < range[0] || range[1] - range[0] != info.size_bytes()) {
      throw Malformed(fmt::format("the offsets of {:.200} do not fit its shape", name));
    }
    tensors.emplace(name, StoredTensor{info, header.size() + range[0]});
    ranges.emplace_back(range[0], range[1]);
  }
  std::ranges::sort(ranges);
  uint64_t reached_bytes = 0;
  for (const auto& [begin, end] : ranges) {
    if (begin != reached_bytes) throw Malformed("its tensors overlap, or leave a gap");
    reached_bytes = end;
  }
  if (reached_bytes != file_bytes - header.size()) throw Malformed("its tensors do not fill it");
  return tensors;
}

}  // namespace

uint64_t TensorInfo::element_bytes() const {
  for (const auto& [name, width] : kWidths) {
    if (name == dtype) return width;
  }
  throw CheckpointError(fmt::format(R"("{:.20}" is not a known element type)", dtype));
}

uint64_t TensorInfo::count() const {
  uint64_t product = 1;  // without the zeros, which must not excuse the other sizes
  for (const uint64_t size : shape) {
    if (size > kMostElements / product) throw CheckpointError("a tensor has too many elements");
    product *= std::max<uint64_t>(size, 1);
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : product;
}

TensorInfo as_stored(TensorInfo info) {
  if (info.dtype != "C32" && info.dtype != "C128") return info;
  info.shape.push_back(info.element_bytes());
  return {"U8", info.shape};
}

void check_entries(const std::vector<Entry>& entries) {
  std::map<std::string_view, const Entry*> latest;
  for (const Entry& entry : entries) {
    const Entry* earlier = std::exchange(latest[entry.name], &entry);
    const bool follows =
        earlier == nullptr ||
        (earlier->range && entry.range && earlier->info == entry.info &&
         earlier->range->begin < earlier->range->end && earlier->range->end <= entry.range->begin);
    if (!follows || entry.name.starts_with("padding/") || entry.name.starts_with("piece/") ||
        entry.name == "__metadata__") {
      throw CheckpointError(fmt::format("The name {} is taken. Rename that tensor.", entry.name));
    }
    if (const auto [begin, end] = entry.elements(); begin > end || end > entry.info.count()) {
      throw CheckpointError(fmt::format("{} has no elements {} to {}. Give a range within its {}.",
                                        entry.name, begin, end, entry.info.count()));
    }
    if (std::visit([](const auto& source) { return source == nullptr; }, entry.source)) {
      throw CheckpointError(
          fmt::format("{} has no source. Give it a tensor or a producer.", entry.name));
    }
    const auto* tensor = std::get_if<TensorRef>(&entry.source);
    if (tensor != nullptr && (*tensor)->size_bytes() != entry.size_bytes()) {
      throw CheckpointError(fmt::format("{} is not of the size that its {} says.", entry.name,
                                        entry.range ? "range" : "shape"));
    }
  }
}

std::string PieceNames::next(const std::string& tensor, uint64_t begin) {
  return seen_.insert(tensor).second ? tensor : fmt::format("piece/{}/{}", begin, tensor);
}

FileLayout lay_out(std::span<const Entry*> entries, bool aligned) {
  const auto order = [](const Entry* entry) {
    return std::pair(~entry->info.element_bytes(), entry);
  };
  if (!aligned) std::ranges::sort(entries, {}, order);
  FileLayout layout;
  std::string text = R"({"__metadata__":{"format":"pt"})";
  uint64_t data_bytes = 0;
  const auto append = [&](const std::string& name, const TensorInfo& info) {
    const TensorInfo written = to_header(info);
    text += fmt::format(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                        quoted_text(name), written.dtype, fmt::join(written.shape, ","), data_bytes,
                        data_bytes + info.size_bytes());
    data_bytes += info.size_bytes();
  };
  PieceNames names;
  for (const Entry* entry : entries) {
    layout.offsets_bytes.push_back(data_bytes);
    const uint64_t count = entry->elements().end - entry->elements().begin;
    const TensorInfo& whole = entry->info;
    append(names.next(entry->name, entry->elements().begin),
           count == whole.count() ? whole : TensorInfo{whole.dtype, {count}});
    if (const uint64_t gap = round_up(data_bytes, kIoAlignment) - data_bytes; aligned && gap > 0) {
      append(fmt::format("padding/{}", layout.offsets_bytes.size() - 1), {"U8", {gap}});
    }
  }
  text += '}';
  const uint64_t header_bytes =
      round_up(kLengthBytes + text.size(), aligned ? kIoAlignment : kLengthBytes);
  const uint64_t length = header_bytes - kLengthBytes;
  if (length > kMostHeaderBytes) {
    throw CheckpointError(
        fmt::format("{} tensors are too many for one file. Join the small ones.", entries.size()));
  }
  layout.header.assign(reinterpret_cast<const char*>(&length), kLengthBytes);
  layout.header += text;
  layout.header.resize(header_bytes, ' ');
  for (uint64_t& offset : layout.offsets_bytes) offset += header_bytes;
  layout.size_bytes = header_bytes + data_bytes;
  return layout;
}

uint64_t header_size(std::string_view length, uint64_t file_bytes, const std::string& file) {
  uint64_t size_bytes = 0;
  if (length.size() < kLengthBytes) throw Damage(file, "is too short to have a header");
  std::memcpy(&size_bytes, length.data(), kLengthBytes);
  if (size_bytes > kMostHeaderBytes || kLengthBytes + size_bytes > file_bytes) {
    throw Damage(file, fmt::format("is damaged: its header claims {} bytes", size_bytes));
  }
  return kLengthBytes + size_bytes;
}

std::map<std::string, StoredTensor> parse_header(std::string_view header, uint64_t file_bytes,
                                                 const std::string& file) {
  try {
    return parse_tensors(header, file_bytes);
  } catch (const std::runtime_error& error) {
    throw Damage(file, fmt::format("has a bad header: {}", error.what()));
  }
}

}  // namespace overspill
