#include <fmt/chrono.h>
#include <fmt/format.h>
#include <unistd.h>

#include <ctime>
#include <set>

#include "base/defer.h"
#include "checkpoint/damage.h"
#include "checkpoint/names.h"
#include "checkpoint/stream.h"
#include "checkpoint/transaction.h"
#include "checkpoint/writer.h"

namespace overspill {
namespace {

void check_entries(const std::vector<Entry>& entries) {
  std::set<std::string_view> names;
  for (const Entry& entry : entries) {
    if (!names.insert(entry.name).second || entry.name.starts_with("padding/") ||
        entry.name == "__metadata__") {
      throw CheckpointError(fmt::format("The name {} is taken. Rename that tensor.", entry.name));
    }
    const auto* tensor = std::get_if<TensorRef>(&entry.source);
    if (tensor != nullptr && (*tensor)->size_bytes() != entry.info.size_bytes()) {
      throw CheckpointError(fmt::format("{} is not of the size that its shape says.", entry.name));
    }
  }
}

// "a/b/" and "a/b" are one folder, with one parent.
Path without_last_slash(const Path& folder) {
  if (folder.empty()) throw CheckpointError("The folder to save into has no name. Give it one.");
  return folder.has_filename() ? folder : folder.parent_path();
}

}  // namespace

Save::Save(std::optional<Engine> engine, std::vector<Entry> entries, SaveOptions options,
           CheckpointIo io)
    : engine_(std::move(engine)),
      entries_(std::move(entries)),
      options_(std::move(options)),
      io_(std::move(io)) {
  check_tag(options_.tag);
  check_entries(entries_);
  if (options_.step < 0 || options_.file_bytes == 0) {
    throw CheckpointError("A checkpoint needs a step of 0 or more, and a file size above 0.");
  }
  options_.folder = without_last_slash(options_.folder);
  std::vector<TensorRef> tensors;
  for (const Entry& entry : entries_) {
    if (const auto* tensor = std::get_if<TensorRef>(&entry.source)) tensors.push_back(*tensor);
  }
  if (engine_) {
    if (!io_.new_queue) io_.new_queue = engine_->queues();
    snapshot_ = std::make_unique<Snapshot>(*engine_, std::move(tensors));
  } else if (!tensors.empty()) {
    throw Error("Paged tensors cannot be saved without their engine.");
  }
}

Save::~Save() = default;

SaveResult Save::run() {
  if (engine_ && !snapshot_) throw Error("A save can be run only once.");
  const Defer release([&] { snapshot_.reset(); });
  try {
    const Disk disk(io_);
    Transaction transaction(disk, options_);
    transaction.begin();
    SaveResult result{transaction.folder()};
    Manifest manifest{
        .tag = options_.tag,
        .serial = transaction.serial(),
        .latest = options_.latest,
        .step = options_.step,
        .saved_at = fmt::format("{:%FT%TZ}", fmt::gmtime(std::time(nullptr))),
        .tensors = {},
        .files = Writer(disk, transaction, entries_, snapshot_.get(), options_.file_bytes)
                     .write(result)};
    for (const Entry& entry : entries_) manifest.tensors[entry.name] = entry.info;
    transaction.commit(manifest);
    return result;
  } catch (const StorageError& error) {
    if (engine_) engine_->throw_if_failed();
    throw CheckpointError(
        fmt::format("The checkpoint {} was not saved; earlier ones are unharmed. {}",
                    (options_.folder / options_.tag).string(), error.what()));
  }
}

void remove_checkpoints(const Path& folder, const CheckpointIo& io) {
  as_checkpoint_errors([&] {
    const Disk disk(io);
    const SaveOptions options{without_last_slash(folder), ""};
    if (disk->kind_of(options.folder) == Kind::kFolder) Transaction(disk, options).remove_all();
  });
}

void write_safetensors(const Path& path, const std::vector<Entry>& entries,
                       const CheckpointIo& io) {
  check_entries(entries);
  std::vector<const Entry*> sorted;
  sorted.reserve(entries.size());
  for (const Entry& entry : entries) sorted.push_back(&entry);
  sort_by_width(sorted);
  const FileLayout layout = lay_out(sorted, false);
  const Path folder = path.has_parent_path() ? path.parent_path() : ".";
  const Path partial = folder / fmt::format(".{}.{}", path.filename().string(), getpid());
  as_checkpoint_errors([&] {
    const Disk disk(io);
    try {
      const File file = disk->create(partial, layout.size_bytes);
      write_produced(disk, file, layout, sorted);
      disk->sync(file);
      disk->rename(partial, path);
    } catch (...) {
      disk->remove(partial);
      throw;
    }
    disk->sync_folder(folder);
  });
}

}  // namespace overspill
