#include "overspill/checkpoint.h"

#include <fmt/format.h>

#include <algorithm>

#include "checkpoint/damage.h"
#include "checkpoint/data_file.h"

namespace overspill {

Checkpoint::Checkpoint(const Path& path, const CheckpointIo& io) : path_(path), io_(completed(io)) {
  as_checkpoint_errors([&] {
    manifest_ = Disk(io_).read_manifest(path);
    queue_ = io_.new_queue();
  });
  files_.resize(manifest_.files.size());
  for (size_t file = 0; file < files_.size(); ++file) {
    const std::vector<Piece>& pieces = manifest_.files[file].pieces;
    for (size_t i = 0; i < pieces.size(); ++i) locations_[pieces[i].tensor].push_back({file, i});
  }
}

Checkpoint::Checkpoint(Checkpoint&&) noexcept = default;
Checkpoint& Checkpoint::operator=(Checkpoint&&) noexcept = default;
Checkpoint::~Checkpoint() = default;

void Checkpoint::verify(std::span<const std::string> skipped_prefixes) {
  const auto skipped = [&](const Piece& piece) {
    return std::ranges::any_of(
        skipped_prefixes, [&](const auto& prefix) { return piece.tensor.starts_with(prefix); });
  };
  for (size_t file = 0; file < files_.size(); ++file) {
    const std::vector<Piece>& pieces = manifest_.files[file].pieces;
    if (pieces.empty() || !std::ranges::all_of(pieces, skipped)) verified(file);
  }
}

void Checkpoint::read(const std::string& name, uint64_t offset_bytes, std::span<std::byte> target) {
  const auto found = manifest_.tensors.find(name);
  if (found == manifest_.tensors.end() || offset_bytes > found->second.size_bytes() ||
      target.size() > found->second.size_bytes() - offset_bytes) {
    throw CheckpointError(fmt::format("{} does not hold {} bytes of {} from byte {} on.",
                                      path_.string(), target.size(), name, offset_bytes));
  }
  io_.check_interrupt();
  const uint64_t width = found->second.element_bytes();
  for (const auto [file, index] : locations_[name]) {
    const Piece& piece = manifest_.files[file].pieces[index];
    const uint64_t begin = std::max(offset_bytes, piece.begin * width);
    const uint64_t end = std::min(offset_bytes + target.size(), piece.end * width);
    if (begin >= end) continue;
    verified(file).read(*queue_, index, begin - piece.begin * width,
                        target.subspan(begin - offset_bytes, end - begin));
  }
}

void Checkpoint::load(const std::string& name, Engine& engine, const TensorRef& target) {
  const auto found = manifest_.tensors.find(name);
  if (found == manifest_.tensors.end() || found->second.size_bytes() != target->size_bytes()) {
    throw CheckpointError(fmt::format("{} has no tensor {} of {} bytes.", path_.string(), name,
                                      target->size_bytes()));
  }
  for (const Location& location : locations_[name]) verified(location.file);
  const Access access{target, AccessMode::kOverwrite, {{0, target->size_bytes()}}};
  const auto lease = std::move(engine.acquire({&access, 1}).front());
  read(name, 0, {lease->data(), lease->size_bytes()});
  lease->commit();
}

DataFile& Checkpoint::verified(size_t file) {
  if (!files_[file]) {
    files_[file] = as_checkpoint_errors([&] {
      return std::make_unique<DataFile>(Disk(io_), path_, manifest_.files[file], manifest_.tensors);
    });
  }
  return *files_[file];
}

}  // namespace overspill
