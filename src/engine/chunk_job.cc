#include "engine/chunk_job.h"

#include <algorithm>
#include <cstring>

#include "base/unlocked.h"
#include "engine/core.h"
#include "io/failure.h"
#include "optim/update.h"

namespace overspill {
namespace {

double sum_over(const Node& node, std::span<const std::byte> data) {
  return sum_of_squares(node.format.type, data.data(), data.size() / node.format.block_bytes);
}

bool all_bits_zero(std::span<const std::byte> data) {
  return data.front() == std::byte{0} &&
         std::memcmp(data.data(), data.data() + 1, data.size() - 1) == 0;
}

}  // namespace

ChunkJob::~ChunkJob() {
  for (const Piece& piece : pieces_) {
    piece.node->set_busy(piece.chunk, false);
    if (piece.staged) core_.frames.give_back_staging(piece.data.data());
  }
}

void ChunkJob::load(const NodeRef& node, std::span<const size_t> chunks, bool guessed) {
  for (const size_t chunk : chunks) claim(node, chunk, false);
  unlocked(lock_, [&] { io_.read(copies_to_read()); });
  mark_loaded();
  for (const Piece& piece : pieces_) {
    node->chunks[piece.chunk].read_ahead = guessed && (piece.block || node->source);
  }
}

void ChunkJob::sum(const NodeRef& node, size_t chunk) {
  claim(node, chunk, false);
  const uint64_t generation = node->generation;
  double sum = 0;
  unlocked(lock_, [&] {
    io_.read(copies_to_read());
    sum = sum_over(*node, pieces_.front().data);
  });
  mark_loaded();
  if (node->generation == generation) node->chunks[chunk].sum_of_squares = sum;
}

void ChunkJob::store(const NodeRef& node, std::span<const size_t> chunks) {
  for (const size_t chunk : chunks) claim(node, chunk, true);
  if (node->role == Role::kGradient && node->format.type != DType::kByte) {
    std::vector<double> sums;
    sums.reserve(pieces_.size());
    unlocked(lock_, [&] {
      for (Piece& piece : pieces_) {
        sums.push_back(sum_over(*node, piece.data));
        piece.all_zeros = sums.back() == 0 && all_bits_zero(piece.data);
      }
    });
    for (size_t i = 0; i < chunks.size(); ++i) node->chunks[chunks[i]].sum_of_squares = sums[i];
    core_.workers.announce();  // step() needs the norm, not the write
  }
  if (write()) mark_stored();
}

void ChunkJob::update(const std::shared_ptr<Update>& update, size_t chunk) {
  for (const NodeRef& node : update->outputs) {
    claim(node, chunk, !node->resident() && node->writers == 0);
  }
  claim(update->gradient, chunk, false);
  unlocked(lock_, [&] {
    io_.read_unverified(copies_to_read());
    const auto start = Clock::now();
    update_pieces(*update);
    uint64_t size_bytes = 0;
    for (const Piece& piece : pieces_) size_bytes += 2 * piece.data.size();
    core_.update_throttle.serve(size_bytes - pieces_.back().data.size());  // only reads a gradient
    io_.timeline().add(Track::kUpdates, "update", start, Clock::now());
  });
  mark_loaded();
  for (const Piece& piece : std::span(pieces_).first(pieces_.size() - 1)) {
    piece.node->chunks[chunk].sum_of_squares.reset();
    piece.node->chunks[chunk].read_ahead = false;
    if (!piece.staged) piece.node->set_state(chunk, ChunkState::kDirty);
  }
  update->applied[chunk] = true;
  if (update->chunks_left > 1) {
    --update->chunks_left;
  } else {
    update->retire();  // does nothing if the update was cancelled meanwhile
  }

  if (std::ranges::none_of(pieces_, &Piece::needs_write)) return;
  core_.workers.announce();  // compute can have the new weights while they are written
  if (write()) {
    mark_stored();
  } else {
    park_staged();
  }
  for (Piece& piece : pieces_) {
    if (!piece.staged || !piece.checksum) continue;
    piece.staged = !SnapshotReader::offer(core_, *piece.node, chunk, piece.data, *piece.checksum);
  }
}

bool ChunkJob::unpark(const NodeRef& node, size_t chunk) {
  const std::shared_ptr<Block> parked = node->chunks[chunk].block;
  pieces_.push_back({.node = node,
                     .chunk = chunk,
                     .data = {parked->memory->data(), node->bytes_of(chunk)},
                     .needs_write = true,
                     .checksum = parked->checksum});
  node->set_busy(chunk, true);
  if (!write()) return false;
  node->chunks[chunk].block = pieces_.front().block;  // a frame with newer values stays dirty
  return true;
}

void ChunkJob::preview(const NodeRef& node, size_t chunk, std::span<std::byte> target) {
  const std::shared_ptr<Update> update = node->pending;
  std::vector<NodeRef> parts = update->outputs;
  parts.push_back(update->gradient);
  pieces_.reserve(parts.size());
  for (const NodeRef& part : parts) {
    const Chunk& state = part->chunks[chunk];
    const bool staged = part != node;
    pieces_.push_back(
        {.node = part,
         .chunk = chunk,
         .data = staged ? std::span(core_.frames.take_staging(), part->bytes_of(chunk)) : target,
         .staged = staged,
         .needs_read = !state.loaded(),
         .block = state.block});
    part->set_busy(chunk, true);
  }
  unlocked(lock_, [&] {
    io_.read_unverified(copies_to_read());
    for (const Piece& piece : pieces_) {
      if (!piece.needs_read) std::ranges::copy(piece.node->in_frame(chunk), piece.data.begin());
    }
    update_pieces(*update);
  });
}

void ChunkJob::claim(const NodeRef& node, size_t chunk, bool needs_write) {
  const Chunk& state = node->chunks[chunk];
  const bool staged = !node->placed();
  const bool pinned = state.block.use_count() > 1;
  const std::span<std::byte> data =
      staged ? std::span(core_.frames.take_staging(), node->bytes_of(chunk))
             : node->in_frame(chunk);
  pieces_.push_back({node, chunk, data, staged, !state.loaded(), needs_write, state.block, pinned});
  node->set_busy(chunk, true);
}

std::vector<BlockCopy> ChunkJob::copies_to_read() const {
  std::vector<BlockCopy> copies;
  for (const Piece& piece : pieces_) {
    if (piece.needs_read)
      copies.push_back(piece.node->copy_of(piece.chunk, piece.block.get(), piece.data));
  }
  return copies;
}

// Damage is found only after the update, but then the failure sticks and nothing is written.
void ChunkJob::update_pieces(const Update& update) {
  std::vector<UpdateOperand> operands;
  operands.reserve(pieces_.size());
  for (const Piece& piece : pieces_) {
    operands.push_back({update.names[operands.size()], &piece.node->format, piece.data});
    if (piece.needs_read && piece.block) operands.back().before.emplace();
    if (piece.needs_write) operands.back().after.emplace();
  }
  run_update(update.rule, operands, pieces_.front().node->elements_of(pieces_.front().chunk));
  for (size_t i = 0; i < pieces_.size(); ++i) {
    Piece& piece = pieces_[i];
    const auto& [name, format, data, before, after] = operands[i];
    if (before) BlockIo::verify({piece.block.get(), data}, before->value());
    if (after) piece.checksum = after->value();
  }
}

void ChunkJob::mark_loaded() {
  for (const Piece& piece : pieces_) {
    if (!piece.staged) piece.node->move_state(piece.chunk, ChunkState::kAbsent, ChunkState::kClean);
  }
}

// Returns false if a drive has no space. Any of the pieces' blocks may then hold a part of the
// write, but a chunk that is in a frame stays dirty.
bool ChunkJob::write() {
  try {
    unlocked(lock_, [&] { write_pieces(); });
  } catch (const NoSpace& error) {
    core_.shortage.note_refusal(error.what());
    return false;
  }
  if (std::ranges::any_of(pieces_, [](const Piece& piece) { return piece.block != nullptr; }))
    core_.shortage.note_write();
  return true;
}

void ChunkJob::park_staged() {
  for (const Piece& piece : pieces_) {
    if (!piece.staged || !piece.checksum) continue;
    piece.node->chunks[piece.chunk].block = Block::in_memory(piece.data, *piece.checksum);
    core_.shortage.note_parked({piece.node, piece.chunk});
  }
}

void ChunkJob::write_pieces() {
  std::vector<BlockCopy> copies;
  for (Piece& piece : pieces_) {
    if (!piece.needs_write) continue;
    if (piece.all_zeros) {  // like most of an embedding's gradient; gradients have no source
      piece.block.reset();
      continue;
    }
    if (!piece.block || piece.block_is_pinned || piece.block->memory) {
      piece.block = core_.drives.allocate(round_up(piece.data.size(), kIoAlignment));
    }
    piece.block->checksum = piece.checksum ? *piece.checksum : checksum(piece.data);
    copies.push_back({piece.block.get(), piece.data});
  }
  io_.write_checksummed(copies);
}

void ChunkJob::mark_stored() {
  for (const Piece& piece : pieces_) {
    if (!piece.needs_write) continue;
    piece.node->chunks[piece.chunk].block = piece.block;
    piece.node->move_state(piece.chunk, ChunkState::kDirty, ChunkState::kClean);
  }
}

}  // namespace overspill
