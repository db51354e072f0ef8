#include "overspill/file_source.h"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "base/checksum.h"
#include "io/failure.h"
#include "overspill/error.h"
#include "overspill/medium.h"
#include "overspill/size.h"

namespace overspill {
namespace {

bool is_slow_or_remote(const std::filesystem::path& folder) {
  using enum Medium;
  const Medium medium = find_backing(folder).medium;
  return medium == kFuse || medium == kRemovable || medium == kNetwork || medium == kSpinningDisk;
}

// Direct I/O needs whole pages at both ends. So the pages that fit inside `data` are read there and
// moved into place, and the few that remain go through a buffer.
void read_unaligned(const SourceFile& source, uint64_t offset_bytes, std::span<std::byte> data,
                    IoQueue& queue) {
  alignas(kIoAlignment) std::array<std::byte, 4 * kIoAlignment> spare;  // NOLINT: is read into
  const auto address = reinterpret_cast<uintptr_t>(data.data());
  const uint64_t gap = std::min(round_up(address, kIoAlignment) - address, data.size());
  const uint64_t body_bytes = round_down(data.size() - gap, kIoAlignment);
  const uint64_t begin = round_down(offset_bytes, kIoAlignment);
  const uint64_t end =
      std::min(round_up(offset_bytes + data.size(), kIoAlignment), source.size_bytes());
  const uint64_t middle = begin + body_bytes;
  const std::array<Transfer, 2> parts{
      {{Direction::kRead, &source.file(), data.data() + gap, body_bytes, begin},
       {Direction::kRead, &source.file(), spare.data(), end - middle, middle}}};
  transfer(queue, parts);

  const uint64_t first_spare = std::max(middle, offset_bytes);
  const uint64_t moved_bytes = first_spare - offset_bytes;
  if (moved_bytes > 0) {
    std::memmove(data.data(), data.data() + gap + (offset_bytes - begin), moved_bytes);
  }
  std::memcpy(data.data() + moved_bytes, spare.data() + (first_spare - middle),
              data.size() - moved_bytes);
}

}  // namespace

SourceFile::SourceFile(const std::filesystem::path& path)
    : path_(absolute(path)), file_(File::open(path_, File::Mode::kRead)), stamp_(present_stamp()) {}

bool SourceFile::is_as_good_as(std::span<const std::filesystem::path> folders) const {
  const auto shares_its_drive = [&](const std::filesystem::path& folder) {
    struct stat status{};
    return stat(folder.c_str(), &status) == 0 && status.st_dev == file_.device_id();
  };
  std::error_code gone;
  const std::filesystem::path real = canonical(path_, gone);  // a hub's cache holds links
  return std::ranges::all_of(folders, shares_its_drive) ||
         !is_slow_or_remote((gone ? path_ : real).parent_path());
}

void SourceFile::read(uint64_t offset_bytes, std::span<std::byte> data) const {
  while (!data.empty()) {
    const ssize_t result = pread(file_.buffered_descriptor(), data.data(), data.size(),
                                 static_cast<off_t>(offset_bytes));
    if (result < 0 && errno == EINTR) continue;
    if (result < 0) throw_errno("read", file_.name());
    if (result == 0) refuse_change();
    offset_bytes += result;
    data = data.subspan(result);
  }
  require_unchanged();
}

void SourceFile::require_unchanged() const {
  if (present_stamp() != stamp_) refuse_change();
}

void SourceFile::refuse_change() const {
  throw StorageError(fmt::format(
      "{} has been changed or cut short since the model was loaded, and weights are read from it "
      "as they are needed. Load the model again, and leave its files alone while it is in use.",
      file_.name()));
}

SourceFile::Stamp SourceFile::present_stamp() const {
  struct stat status{};
  if (fstat(file_.buffered_descriptor(), &status) != 0) throw_errno("examine", file_.name());
  return {static_cast<uint64_t>(status.st_size),
          status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
}

FileSource::FileSource(std::vector<FileRun> runs) : runs_(std::move(runs)) {
  for (const auto& [file, offset_bytes, run_bytes] : runs_) {
    if (offset_bytes > file->size_bytes() || run_bytes > file->size_bytes() - offset_bytes) {
      throw StorageError(
          fmt::format("{} is too short to hold its tensors. Fetch it again.", file->file().name()));
    }
    ends_bytes_.push_back(size_bytes() + run_bytes);
  }
}

void FileSource::read(uint64_t offset_bytes, std::span<std::byte> data, IoQueue& queue) const {
  size_t index = std::ranges::upper_bound(ends_bytes_, offset_bytes) - ends_bytes_.begin();
  for (; !data.empty(); ++index) {
    const FileRun& run = runs_.at(index);
    const uint64_t left_bytes = ends_bytes_[index] - offset_bytes;
    const std::span part = data.first(std::min<uint64_t>(left_bytes, data.size()));
    if (part.empty()) continue;
    try {
      read_unaligned(*run.file, run.offset_bytes + run.size_bytes - left_bytes, part, queue);
    } catch (const StorageError&) {
      run.file->require_unchanged();  // which says more, if the file has been cut short
      throw;
    }
    verify(*run.file, offset_bytes, part);
    offset_bytes += part.size();
    data = data.subspan(part.size());
  }
}

void FileSource::verify(const SourceFile& file, uint64_t offset_bytes,
                        std::span<std::byte> data) const {
  const uint64_t found = checksum(data);
  const std::scoped_lock lock(mutex_);
  if (!checksums_.contains(offset_bytes)) file.require_unchanged();
  if (checksums_.try_emplace(offset_bytes, found).first->second != found) file.refuse_change();
}

}  // namespace overspill
