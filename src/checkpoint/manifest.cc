#include "overspill/manifest.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <set>
#include <utility>

#include "checkpoint/damage.h"
#include "checkpoint/json.h"
#include "checkpoint/names.h"

namespace overspill {
namespace {

using Type = Json::value_t;

constexpr std::string_view kFormat = "overspill-checkpoint";

Piece parse_piece(const Json& json) {
  Piece piece{text_of(json, "tensor"), number_of(json, "begin"), number_of(json, "end"),
              number_of(json, "block_bytes"), checksum_of(json, "checksum")};
  if (piece.block_bytes < kLeastBlockBytes || piece.block_bytes > kMostBlockBytes) {
    throw Malformed(fmt::format("blocks of {} bytes are not allowed", piece.block_bytes));
  }
  return piece;
}

FileRecord parse_file(const Json& json) {
  FileRecord file{text_of(json, "name"),
                  number_of(json, "size_bytes"),
                  checksum_of(json, "header_checksum"),
                  {}};
  if (!is_plain_name(file.name)) {
    throw Malformed(
        fmt::format("{:.200} is not the name of a file in its folder", quoted_text(file.name)));
  }
  for (const Json& piece : field(json, "pieces", Type::array)) {
    file.pieces.push_back(parse_piece(piece));
  }
  return file;
}

void check_coverage(const Manifest& manifest) {
  std::map<std::string, std::vector<std::pair<uint64_t, uint64_t>>> ranges;
  std::set<std::string> file_names;
  for (const FileRecord& file : manifest.files) {
    if (!file_names.insert(file.name).second) throw Malformed(file.name + " is listed twice");
    if (manifest.version < 2 && repeats_a_tensor(file)) {
      throw Malformed(fmt::format("{} has two pieces of one tensor", file.name));
    }
    for (const Piece& piece : file.pieces) {
      if (!manifest.tensors.contains(piece.tensor) || piece.end < piece.begin) {
        throw Malformed(fmt::format("a piece of {:.200} belongs to no tensor", piece.tensor));
      }
      ranges[piece.tensor].emplace_back(piece.begin, piece.end);
    }
  }
  for (const auto& [name, info] : manifest.tensors) {
    auto& pieces = ranges[name];
    std::ranges::sort(pieces);
    uint64_t reached = 0;
    const bool joined = std::ranges::all_of(
        pieces, [&](auto range) { return std::exchange(reached, range.second) == range.first; });
    if (!joined || reached != info.size_bytes() / info.element_bytes()) {
      throw Malformed(fmt::format("the pieces of {:.200} do not cover it exactly", name));
    }
  }
}

Manifest parse_members(const Json& json) {
  Manifest manifest;
  manifest.version = number_of(json, "version");
  manifest.tag = text_of(json, "tag");
  manifest.serial = number_of(json, "serial");
  manifest.latest = field(json, "latest", Type::boolean);
  const uint64_t step = number_of(json, "step");
  if (manifest.version == 0 || manifest.serial > kMostSerial ||
      step > std::numeric_limits<int64_t>::max()) {
    throw Malformed("its version, serial or step is out of range");
  }
  manifest.step = static_cast<int64_t>(step);
  manifest.saved_at = text_of(json, "saved_at");
  for (const auto& [name, info] : field(json, "tensors", Type::object).items()) {
    manifest.tensors[name] = {text_of(info, "dtype"), numbers_of(info, "shape")};
  }
  for (const Json& file : field(json, "files", Type::array)) {
    manifest.files.push_back(parse_file(file));
  }
  return manifest;
}

// Comes before the checksum, which a later version may take in another way.
void refuse_other_formats(const Json& json, const std::string& file) {
  if (!json.contains("checksum") && !json.contains("tensors")) {
    throw CheckpointError(fmt::format(
        "{} is not the manifest of an Overspill checkpoint. Give another folder.", file));
  }
  const auto version = json.find("version");
  if (version != json.end() && version->is_number_unsigned() && *version > kFormatVersion) {
    throw CheckpointError(fmt::format(
        "{} is of checkpoint format version {}, and this release reads up to version {}. Install a "
        "newer Overspill.",
        file, version->get<uint64_t>(), kFormatVersion));
  }
}

std::string to_text(const FileRecord& file) {
  std::vector<std::string> pieces;
  pieces.reserve(file.pieces.size());
  for (const Piece& piece : file.pieces) {
    pieces.push_back(fmt::format(
        R"(    {{"tensor": {}, "begin": {}, "end": {}, "block_bytes": {}, "checksum": {}}})",
        quoted_text(piece.tensor), piece.begin, piece.end, piece.block_bytes,
        quoted_checksum(piece.checksum)));
  }
  return fmt::format(R"(  {{"name": {}, "size_bytes": {}, "header_checksum": {}, "pieces": [)"
                     "\n{}]}}",
                     quoted_text(file.name), file.size_bytes, quoted_checksum(file.header_checksum),
                     fmt::join(pieces, ",\n"));
}

}  // namespace

bool repeats_a_tensor(const FileRecord& file) {
  std::set<std::string_view> names;
  return !std::ranges::all_of(file.pieces,
                              [&](const Piece& each) { return names.insert(each.tensor).second; });
}

std::string to_text(const Manifest& manifest) {
  std::vector<std::string> tensors;
  tensors.reserve(manifest.tensors.size());
  for (const auto& [name, info] : manifest.tensors) {
    tensors.push_back(fmt::format(R"(  {}: {{"dtype": "{}", "shape": [{}]}})", quoted_text(name),
                                  info.dtype, fmt::join(info.shape, ", ")));
  }
  std::vector<std::string> files;
  files.reserve(manifest.files.size());
  for (const FileRecord& file : manifest.files) files.push_back(to_text(file));
  return seal(fmt::format(R"("format": "{}", "version": {},)"
                          "\n"
                          R"("tag": {}, "serial": {}, "latest": {}, "step": {}, "saved_at": {},)"
                          "\n\"tensors\": {{\n{}}},\n\"files\": [\n{}]",
                          kFormat, manifest.version, quoted_text(manifest.tag), manifest.serial,
                          manifest.latest, manifest.step, quoted_text(manifest.saved_at),
                          fmt::join(tensors, ",\n"), fmt::join(files, ",\n")));
}

Manifest parse_manifest(std::string_view text, const std::string& file) {
  Json json;
  try {
    json = parse_object(text);
  } catch (const Malformed& error) {
    throw Damage(file, fmt::format("is damaged: {}", error.what()));
  }
  refuse_other_formats(json, file);
  if (!is_sealed(text)) {
    throw Damage(file, "fails its checksum: it is damaged, or an editor or a transfer changed it");
  }
  try {
    if (text_of(json, "format") != kFormat) throw Malformed("it is of another format");
    Manifest manifest = parse_members(json);
    check_coverage(manifest);
    return manifest;
  } catch (const std::runtime_error& error) {
    throw Damage(file, fmt::format("is not valid: {}", error.what()));
  }
}

Manifest parse_share(std::string_view text) { return parse_members(parse_object(text)); }

}  // namespace overspill
