#include "checkpoint/data_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "base/checksum.h"
#include "base/threads.h"
#include "checkpoint/damage.h"
#include "checkpoint/names.h"
#include "checkpoint/safetensors.h"
#include "io/buffer.h"
#include "io/transfer.h"

namespace overspill {
namespace {

constexpr size_t kScanThreads = 4;
constexpr uint64_t kScanBufferBytes = 2 * kMostBlockBytes;
constexpr uint64_t kBlocksPerBatch = 32;

// A block, whose checksum is wanted, or padding, which must be zeros.
struct Segment {
  uint64_t begin;
  uint64_t end;
  uint64_t* checksum;
};

// Runs of segments that one read of whole pages brings in.
std::vector<std::span<const Segment>> batches_of(std::span<const Segment> segments) {
  std::vector<std::span<const Segment>> batches;
  while (!segments.empty()) {
    const uint64_t limit = round_down(segments.front().begin, kIoAlignment) + kScanBufferBytes;
    const auto past = std::ranges::find_if(segments, [&](auto& next) { return next.end > limit; });
    batches.push_back(segments.first(past - segments.begin()));
    segments = segments.subspan(batches.back().size());
  }
  return batches;
}

void scan_batch(IoQueue& queue, const File& file, uint64_t file_bytes,
                std::span<const Segment> batch, std::byte* buffer) {
  const uint64_t begin = round_down(batch.front().begin, kIoAlignment);
  const uint64_t end = std::min(round_up(batch.back().end, kIoAlignment), file_bytes);
  const Transfer pages{Direction::kRead, &file, buffer, end - begin, begin};
  read_or_report(queue, {&pages, 1});
  for (const Segment& segment : batch) {
    const std::span data(buffer + (segment.begin - begin), segment.end - segment.begin);
    if (segment.checksum != nullptr) {
      *segment.checksum = checksum(data);
    } else if (std::ranges::any_of(data, [](std::byte value) { return value != std::byte{0}; })) {
      throw Damage(file.name(),
                   fmt::format("is damaged: its padding at byte {} is not zeros", segment.begin));
    }
  }
}

}  // namespace

uint64_t combined_checksum(std::span<const uint64_t> block_checksums) {
  return checksum(std::as_bytes(block_checksums));
}

DataFile::DataFile(const Disk& disk, const Path& folder, const FileRecord& record,
                   const std::map<std::string, TensorInfo>& tensors)
    : file_(disk.open(folder / record.name)) {
  if (const uint64_t found = file_->size_bytes(); found != record.size_bytes) {
    throw Damage(file_->name(), fmt::format("is {}: it has {} bytes, and was saved with {}",
                                            found < record.size_bytes ? "truncated" : "too long",
                                            found, record.size_bytes));
  }
  scan(disk.io, locate_pieces(disk, record, tensors), record.size_bytes);
  for (size_t i = 0; i < pieces_.size(); ++i) {
    if (combined_checksum(pieces_[i].checksums) == record.pieces[i].checksum) continue;
    throw Damage(file_->name(),
                 fmt::format("is damaged: {:.200} fails its checksum", record.pieces[i].tensor));
  }
}

// Returns the size of the header.
uint64_t DataFile::locate_pieces(const Disk& disk, const FileRecord& record,
                                 const std::map<std::string, TensorInfo>& tensors) {
  const std::string length = disk.read_start(*file_, std::min(kLengthBytes, record.size_bytes));
  const std::string header =
      disk.read_start(*file_, header_size(length, record.size_bytes, file_->name()));
  if (checksum(std::as_bytes(std::span(header))) != record.header_checksum) {
    throw Damage(file_->name(), "is damaged: its header fails its checksum");
  }
  const auto stored = parse_header(header, record.size_bytes, file_->name());
  PieceNames names;
  for (const Piece& piece : record.pieces) {
    const auto found = stored.find(names.next(piece.tensor, piece.begin));
    const TensorInfo wanted =
        as_stored({tensors.at(piece.tensor).dtype, {piece.end - piece.begin}});
    if (found == stored.end() || found->second.info.dtype != wanted.dtype ||
        found->second.info.count() != wanted.count()) {
      throw Damage(file_->name(),
                   fmt::format("does not hold {:.200} as the manifest has it", piece.tensor));
    }
    const uint64_t size_bytes = found->second.info.size_bytes();
    pieces_.push_back({found->second.offset_bytes, size_bytes, piece.block_bytes,
                       std::vector<uint64_t>(divide_up(size_bytes, piece.block_bytes))});
  }
  return header.size();
}

void DataFile::scan(const CheckpointIo& io, uint64_t header_bytes, uint64_t file_bytes) {
  std::vector<Stretch*> in_order;
  for (Stretch& piece : pieces_) {
    if (piece.size_bytes > 0) in_order.push_back(&piece);
  }
  std::ranges::sort(in_order, {}, &Stretch::offset_bytes);
  std::vector<Segment> segments;
  uint64_t reached = header_bytes;
  const auto cover = [&](uint64_t end, uint64_t step, uint64_t* checksums) {
    while (reached < end) {
      segments.push_back({reached, std::min(reached + step, end), checksums});
      reached = segments.back().end;
      if (checksums != nullptr) ++checksums;
    }
  };
  for (Stretch* piece : in_order) {
    cover(piece->offset_bytes, kMostBlockBytes, nullptr);
    cover(piece->offset_bytes + piece->size_bytes, piece->block_bytes, piece->checksums.data());
  }
  cover(file_bytes, kMostBlockBytes, nullptr);

  const auto batches = batches_of(segments);
  std::atomic<size_t> next = 0;
  const auto serve = [&](size_t) {
    const IoBuffer buffer(std::min(kScanBufferBytes, file_bytes));
    const auto queue = io.new_queue();
    for (size_t i = next++; i < batches.size(); i = next++) {
      scan_batch(*queue, *file_, file_bytes, batches[i], buffer.data());
    }
  };
  const auto stop = [&] { next = batches.size(); };
  run_together(std::min(kScanThreads, batches.size()), serve, stop, io.check_interrupt);
}

void DataFile::read(IoQueue& queue, size_t index, uint64_t offset_bytes,
                    std::span<std::byte> target) const {
  const Stretch& piece = pieces_[index];
  while (!target.empty()) {
    const size_t block = offset_bytes / piece.block_bytes;
    const uint64_t skipped_bytes = offset_bytes % piece.block_bytes;
    const bool to_the_end = offset_bytes + target.size() == piece.size_bytes;
    uint64_t size_bytes =
        std::min(kBlocksPerBatch * piece.block_bytes,
                 to_the_end ? target.size() : round_down(target.size(), piece.block_bytes));
    if (skipped_bytes == 0 && size_bytes > 0) {
      read_blocks(queue, piece, block, target.first(size_bytes));
    } else {  // only a whole block can be checked
      std::vector<std::byte> whole(
          std::min(piece.block_bytes, piece.size_bytes - block * piece.block_bytes));
      read_blocks(queue, piece, block, whole);
      size_bytes = std::min(target.size(), whole.size() - skipped_bytes);
      std::memcpy(target.data(), whole.data() + skipped_bytes, size_bytes);
    }
    offset_bytes += size_bytes;
    target = target.subspan(size_bytes);
  }
}

void DataFile::read_blocks(IoQueue& queue, const Stretch& piece, size_t first,
                           std::span<std::byte> target) const {
  std::vector<Transfer> blocks;
  append_parts(blocks,
               {Direction::kRead, &*file_, target.data(), target.size(),
                piece.offset_bytes + first * piece.block_bytes},
               piece.block_bytes);
  read_or_report(queue, blocks);
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (checksum({blocks[i].data, blocks[i].size_bytes}) == piece.checksums[first + i]) continue;
    throw Damage(file_->name(), fmt::format("reads differently from a moment ago, at byte {}",
                                            blocks[i].offset_bytes));
  }
}

}  // namespace overspill
