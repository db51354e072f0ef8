#include "dlio/folder.h"

#include <fcntl.h>
#include <fmt/format.h>

#include "dlio/contents.h"
#include "io/failure.h"
#include "overspill/error.h"

namespace overspill::dlio {

using EntryKind = FileSystem::Kind;

Folder::Folder(const Layout& layout, const Janitor& janitor, FileSystem& file_system)
    : layout_(layout),
      workload_(layout.workload()),
      janitor_(janitor),
      file_system_(file_system),
      existing_part_(absolute(workload_.folder)) {
  while (file_system_.kind_of(existing_part_) == EntryKind::kMissing) {
    missing_parts_.insert(missing_parts_.begin(), existing_part_);
    existing_part_ = existing_part_.parent_path();
  }
  if (file_system_.kind_of(existing_part_) != EntryKind::kFolder) {
    throw ConfigError(fmt::format("{} is not a folder. Give --path one, or a new name.",
                                  existing_part_.string()));
  }
  // "new/../old" would make a folder that is there look new, and so ours to remove.
  for (const std::filesystem::path& part : missing_parts_) {
    if (part.filename() != "..") continue;
    throw ConfigError(fmt::format("{} does not exist, so \"..\" cannot follow it. Check the path.",
                                  part.parent_path().string()));
  }
}

void Folder::check_vacant(uint64_t rank) const {
  const auto refuse = [&](const std::filesystem::path& path) {
    throw ConfigError(fmt::format(
        "{} already exists, and the benchmark overwrites nothing. Give --path another folder; or, "
        "if an earlier run left it, remove that run's {} and the like. To read what --keep left, "
        "set checkpoint.num_checkpoints_write=0.",
        path.string(), (workload_.folder / layout_.folder_of(1)).string()));
  };
  for (const std::filesystem::path& part : missing_parts_) janitor_.expect_folder(part);
  for (uint64_t step = 1; step <= workload_.writes; ++step) {
    const std::filesystem::path folder = absolute(workload_.folder) / layout_.folder_of(step);
    const EntryKind kind = file_system_.kind_of(folder);
    if (kind == EntryKind::kMissing) {
      janitor_.expect_folder(folder);
      continue;
    }
    if (kind != EntryKind::kFolder) refuse(folder);
    for (const PlannedFile& file : layout_.files_of(rank, step)) {
      const std::filesystem::path path = workload_.folder / file.name;
      if (file_system_.kind_of(path) != EntryKind::kMissing) refuse(path);
    }
  }
}

std::optional<uint64_t> Folder::check_kept(uint64_t rank, IoQueue& queue, Site& site) const {
  const auto refuse = [&](const PlannedFile& file, std::string_view problem) {
    throw ConfigError(fmt::format(
        "{} {}. A run that writes no checkpoint reads those that one with --keep, the same "
        "workload and the same ranks has left. To write them, set "
        "checkpoint.num_checkpoints_write.",
        (workload_.folder / file.name).string(), problem));
  };
  std::optional<uint64_t> seed;
  site.direct = true;
  for (uint64_t step = 1; step <= workload_.reads; ++step) {
    for (const PlannedFile& planned : layout_.files_of(rank, step)) {
      if (file_system_.kind_of(workload_.folder / planned.name) == EntryKind::kMissing) {
        refuse(planned, "is missing");
      }
      const File file = open(planned);
      if (file.size_bytes() != planned.size_bytes) {
        refuse(planned, fmt::format("has {} bytes, not {}", file.size_bytes(), planned.size_bytes));
      }
      site.direct &= file.direct();
      site.in_memory |= file.in_memory();
      uint64_t word = 0;
      if (seed || planned.size_bytes < sizeof(word)) continue;
      const Transfer first{Direction::kRead, &file, reinterpret_cast<std::byte*>(&word),
                           sizeof(word), 0};
      transfer(queue, {&first, 1});
      seed = Contents::seed_of(planned.name, word);
    }
  }
  return seed;
}

void Folder::make() const {
  for (const std::filesystem::path& part : missing_parts_) {
    file_system_.make_folder(part);
    if (workload_.fsync) file_system_.sync_folder(part.parent_path());
  }
}

void Folder::begin_step(uint64_t step) const {
  if (!workload_.old_layout) file_system_.make_folder(workload_.folder / layout_.folder_of(step));
}

// Not File::open: that would take over a file that is there, and test direct I/O for each new one.
File Folder::create(const PlannedFile& planned, bool direct) const {
  const std::filesystem::path path = workload_.folder / planned.name;
  Descriptor buffered = janitor_.create(path);
  Descriptor unbuffered =
      direct ? open_descriptor(path, O_WRONLY | O_DIRECT | O_NOFOLLOW) : Descriptor();
  if (direct && !unbuffered.valid()) throw_errno("use direct I/O on", path.native());
  File file(path, buffered.release(), unbuffered.release());
  file.allocate(planned.size_bytes);  // writes that extend a file would run one at a time
  return file;
}

void Folder::finish_file(const File& file) const {
  if (workload_.fsync) file_system_.sync(file);
}

void Folder::finish_step(uint64_t step) const {
  if (!workload_.fsync) return;
  if (!workload_.old_layout) file_system_.sync_folder(workload_.folder / layout_.folder_of(step));
  file_system_.sync_folder(workload_.folder);
}

File Folder::open(const PlannedFile& file) const {
  return file_system_.open(workload_.folder / file.name);
}

void Folder::evict(uint64_t rank) const {
  for (uint64_t step = 1; step <= workload_.reads; ++step) {
    for (const PlannedFile& planned : layout_.files_of(rank, step)) {
      const File file = open(planned);
      if (!file.direct()) {
        file.flush();
        continue;
      }
      // Only the last, partial page is cached. It has to be clean to go, but need not be durable.
      const int descriptor = file.buffered_descriptor();
      constexpr unsigned kWriteAndWait =
          SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
      if (sync_file_range(descriptor, 0, 0, kWriteAndWait) != 0) file.flush();
      posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
    }
  }
}

}  // namespace overspill::dlio
