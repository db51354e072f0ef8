#include "simulator/disk.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "io/failure.h"
#include "overspill/size.h"
#include "simulator/threads.h"

namespace overspill::simulator {
namespace {

constexpr size_t kSectorBytes = 512;

std::atomic<bool> scratch_is_full = false;

struct stat status_of(int descriptor) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) fail("a file was used after it had been closed");
  return status;
}

std::string bytes_of(const Descriptor& file) {
  std::string bytes(status_of(file.get()).st_size, '\0');
  if (pread(file.get(), bytes.data(), bytes.size(), 0) < 0) fail("cannot read from memory");
  return bytes;
}

void set_bytes(const Descriptor& file, const std::string& bytes) {
  if (ftruncate(file.get(), std::ssize(bytes)) != 0 ||
      pwrite(file.get(), bytes.data(), bytes.size(), 0) < 0) {
    fail("cannot write to memory");
  }
}

// With direct I/O, a request's shape would depend on where malloc put its buffer.
File handle_of(const FileSystem::Path& path, const Descriptor& file) {
  return {path.string(), dup(file.get()), -1};
}

int64_t move_bytes(const IoRequest& request) {
  const auto offset = static_cast<off_t>(request.offset_bytes);
  const ssize_t result = request.direction == Direction::kRead
                             ? pread(request.descriptor, request.data, request.size_bytes, offset)
                             : pwrite(request.descriptor, request.data, request.size_bytes, offset);
  if (result < 0) fail("the system refused a request: " + describe_errno(errno));
  return result;
}

}  // namespace

void fill_scratch_drive(bool full) { scratch_is_full = full; }

// A request takes effect only when it completes, which is in any order and at any later time.
class SimulatedDisk::Queue final : public IoQueue {
 public:
  Queue(SimulatedDisk& disk, uint64_t seed) : disk_(disk), random_(seed) {}
  ~Queue() override {
    if (!pending_.empty()) fail("a queue was dropped with requests in flight");
  }

  [[nodiscard]] size_t depth() const override { return 4; }

  void submit(std::span<const IoRequest> requests) override {
    pending_.insert(pending_.end(), requests.begin(), requests.end());
    if (pending_.size() > depth()) fail("a queue was given more than its depth");
  }

  void wait(std::vector<IoCompletion>& completions) override {
    if (pending_.empty()) fail("it hangs: an empty queue was waited on");
    if (random_.one_in(disk_.faults_.hiccups)) {
      disk_.tally_.add(Event::kDelayed);
      std::this_thread::sleep_for(std::chrono::microseconds(1 << random_.below(12)));
    }
    do {
      const size_t index = random_.below(pending_.size());
      if (index > 0) disk_.tally_.add(Event::kReordered);
      completions.push_back({pending_[index].tag, disk_.perform(pending_[index])});
      pending_.erase(pending_.begin() + static_cast<ptrdiff_t>(index));
    } while (!pending_.empty() && random_.one_in(2));
  }

 private:
  SimulatedDisk& disk_;
  Random random_;
  std::vector<IoRequest> pending_;
};

SimulatedDisk::SimulatedDisk(uint64_t seed, Faults faults, Tally& tally)
    : random_(seed), faults_(faults), tally_(tally), has_links_(!random_.one_in(8)) {}

std::unique_ptr<IoQueue> SimulatedDisk::new_queue() {
  const std::scoped_lock lock(mutex_);
  return std::make_unique<Queue>(*this, random_.next());
}

int64_t SimulatedDisk::perform(const IoRequest& request) {
  const std::scoped_lock lock(mutex_);
  tally_.digest = tally_.digest * 31 + request.offset_bytes + request.size_bytes;
  const bool scratch = inode_of(request.descriptor) == nullptr;
  const bool writing = request.direction == Direction::kWrite;
  if (!scratch && dies_now()) return -EIO;
  const FaultRates rates = calm_ ? FaultRates{} : scratch ? faults_.scratch : faults_.checkpoints;
  if (scratch && writing && random_.one_in(refused_one_in_)) {
    tally_.add(Event::kEnospc);
    IoRequest part = request;  // the old contents need not survive
    part.size_bytes = round_down(random_.below(request.size_bytes), kIoAlignment);
    move_bytes(part);
    return -ENOSPC;
  }
  if (const int error = draw_error(rates, writing)) {
    harm_.scratch |= scratch && error != ENOSPC;
    harm_.checkpoint_errors += scratch ? 0 : 1;
    harm_.unreadable |= !scratch && !writing;
    return -error;
  }
  if (random_.one_in(rates.lies)) {
    (scratch ? harm_.scratch : harm_.lied) = true;
    return lie(request);
  }
  if (!random_.one_in(faults_.hiccups)) return move_bytes(request);
  if (random_.one_in(2)) {
    tally_.add(Event::kEintr);
    return -EINTR;
  }
  tally_.add(Event::kShortTransfer);
  const int64_t reported = 1 + static_cast<int64_t>(random_.below(request.size_bytes));
  IoRequest part = request;  // a real file may be open for direct I/O, which moves whole pages
  part.size_bytes =
      std::min<uint64_t>(part.size_bytes, round_up(reported, scratch ? kIoAlignment : 1));
  return std::min(move_bytes(part), reported);
}

int64_t SimulatedDisk::lie(IoRequest request) {
  const auto flip = [&, bit = random_.below(uint64_t{request.size_bytes} * 8)] {
    request.data[bit / 8] ^= std::byte{1} << (bit % 8);
  };
  const uint64_t kind = request.direction == Direction::kRead ? 0 : random_.below(3);
  tally_.add(std::array{Event::kFlippedBit, Event::kLostWrite, Event::kMisdirectedWrite}.at(kind));
  if (request.direction == Direction::kRead) {
    const int64_t result = move_bytes(request);
    flip();
    return result;
  }
  if (kind == 0) {
    flip();
    move_bytes(request);
    flip();
  } else if (kind == 2) {
    const uint64_t nearby_bytes = 2 * request.offset_bytes + 4 * kIoAlignment;
    request.offset_bytes = round_down(random_.below(nearby_bytes), kIoAlignment);
    move_bytes(request);
  }
  return request.size_bytes;
}

int SimulatedDisk::draw_error(FaultRates rates, bool needs_space) {
  if (!random_.one_in(rates.errors)) return 0;
  const bool full = needs_space && random_.one_in(2);
  tally_.add(full ? Event::kEnospc : Event::kEio);
  return full ? ENOSPC : EIO;
}

bool SimulatedDisk::dies_now() {
  if (!calm_ && calls_left_ && (*calls_left_)-- == 0) crashed_ = true;
  return crashed_;
}

void SimulatedDisk::enter(const char* verb, const Path& path, bool needs_space) {
  const int error = dies_now() ? EIO : calm_ ? 0 : draw_error(faults_.checkpoints, needs_space);
  if (error == 0) return;
  harm_.checkpoint_errors += 1;
  throw_storage_error(std::string(verb) + " " + path.string(), error);
}

SimulatedDisk::InodeRef SimulatedDisk::find(const Path& path) {
  InodeRef inode = root_;
  for (const Path& part : path.relative_path()) {
    if (part.empty()) continue;
    const auto found = inode->names.find(part);
    if (found == inode->names.end()) return nullptr;
    inode = found->second;
  }
  return inode;
}

SimulatedDisk::InodeRef SimulatedDisk::require(const Path& path) {
  InodeRef inode = find(path);
  if (!inode) throw_storage_error("find " + path.string(), ENOENT);
  return inode;
}

SimulatedDisk::InodeRef SimulatedDisk::inode_of(int descriptor) {
  const struct stat status = status_of(descriptor);
  const auto found = files_.find({status.st_dev, status.st_ino});
  return found == files_.end() ? nullptr : found->second;
}

namespace {

template <typename Names>
void apply(const Names& change, Names& names) {
  for (const auto& [name, inode] : change) {
    names[name] = inode;
    if (!inode) names.erase(name);
  }
}

}  // namespace

void SimulatedDisk::change(const Path& folder, const Names& names) {
  const InodeRef inode = require(folder);
  simulator::apply(names, inode->names);
  inode->changes.push_back(names);
}

FileSystem::Kind SimulatedDisk::kind_of(const Path& path) {
  const std::scoped_lock lock(mutex_);
  enter("examine", path);
  const InodeRef inode = find(path);
  if (!inode) return Kind::kMissing;
  return inode->file.valid() ? Kind::kFile : Kind::kFolder;
}

std::vector<std::string> SimulatedDisk::list(const Path& folder) {
  const std::scoped_lock lock(mutex_);
  enter("list", folder);
  std::vector<std::string> names;
  if (const InodeRef found = find(folder)) {
    for (const auto& [name, inode] : found->names) names.push_back(name);
  }
  return names;
}

File SimulatedDisk::open(const Path& path) {
  const std::scoped_lock lock(mutex_);
  enter("open", path);
  return handle_of(path, require(path)->file);
}

File SimulatedDisk::create(const Path& path, uint64_t size_bytes) {
  const std::scoped_lock lock(mutex_);
  enter("create", path, true);
  const auto inode = std::make_shared<Inode>();
  inode->file = Descriptor(memfd_create("simulated", 0));
  const int descriptor = inode->file.get();
  const struct stat status = status_of(descriptor);
  files_[{status.st_dev, status.st_ino}] = inode;
  change(path.parent_path(), {{path.filename(), inode}});
  enter("grow", path, true);
  if (ftruncate(descriptor, static_cast<off_t>(size_bytes)) != 0) fail("cannot grow a file");
  return handle_of(path, inode->file);
}

void SimulatedDisk::sync(const File& file) {
  const std::scoped_lock lock(mutex_);
  enter("flush", file.name(), true);
  const InodeRef inode = inode_of(file.buffered_descriptor());
  inode->synced_bytes = bytes_of(inode->file);
}

void SimulatedDisk::make_folder(const Path& path) {
  const std::scoped_lock lock(mutex_);
  enter("create the folder", path, true);
  if (!find(path)) change(path.parent_path(), {{path.filename(), std::make_shared<Inode>()}});
}

void SimulatedDisk::sync_folder(const Path& path) {
  const std::scoped_lock lock(mutex_);
  enter("flush", path);
  const InodeRef folder = require(path);
  folder->synced_names = folder->names;
  folder->changes.clear();
}

void SimulatedDisk::rename(const Path& from, const Path& to) {
  const std::scoped_lock lock(mutex_);
  enter("put in place", to, true);
  change(to.parent_path(), {{from.filename(), nullptr}, {to.filename(), require(from)}});
  enter("put in place", to);  // a network file system may do it, and still report an error
}

bool SimulatedDisk::link(const Path& from, const Path& to) {
  const std::scoped_lock lock(mutex_);
  const InodeRef inode = find(from);
  if (dies_now() || !has_links_ || !inode) return false;
  change(to.parent_path(), {{to.filename(), inode}});
  return true;
}

void SimulatedDisk::remove(const Path& path) {
  const std::scoped_lock lock(mutex_);
  enter("remove", path);
  const InodeRef inode = find(path);
  if (inode && !inode->names.empty()) throw_storage_error("remove " + path.string(), ENOTEMPTY);
  if (inode) change(path.parent_path(), {{path.filename(), nullptr}});
}

std::shared_ptr<void> SimulatedDisk::try_lock(const Path& folder) {
  const std::scoped_lock lock(mutex_);
  enter("open", folder);
  if (!locked_.insert(folder).second) return nullptr;
  return {this, [this, folder](void*) {
            const std::scoped_lock relocked(mutex_);
            locked_.erase(folder);
          }};
}

void SimulatedDisk::crash_after(uint64_t calls) {
  const std::scoped_lock lock(mutex_);
  calls_left_ = calls;
}

bool SimulatedDisk::crashed() {
  const std::scoped_lock lock(mutex_);
  return crashed_;
}

void SimulatedDisk::reboot(bool power_lost) {
  const std::scoped_lock lock(mutex_);
  tally_.add(power_lost ? Event::kPowerLoss : Event::kKill);
  crashed_ = false;
  calls_left_.reset();
  std::set<Inode*> done;
  if (power_lost) lose_power(*root_, done);
}

void SimulatedDisk::lose_power(Inode& inode, std::set<Inode*>& done) {
  if (!done.insert(&inode).second) return;
  const auto survives = [&, odds = random_.pick<uint64_t>({0, 2, 2})] {
    return random_.one_in(odds);
  };
  if (inode.file.valid()) {
    const std::string written = bytes_of(inode.file);
    std::string& kept = inode.synced_bytes;
    if (written == kept) return;
    if (survives()) kept.resize(written.size());
    for (size_t at = 0; at < std::min(kept.size(), written.size()); at += kSectorBytes) {
      if (survives()) written.copy(&kept[at], std::min(kSectorBytes, kept.size() - at), at);
    }
    return set_bytes(inode.file, kept);
  }
  for (const Names& names : std::exchange(inode.changes, {})) {
    if (survives()) simulator::apply(names, inode.synced_names);
  }
  inode.names = inode.synced_names;
  for (const auto& [name, child] : inode.names) lose_power(*child, done);
}

void SimulatedDisk::refuse_scratch_writes(uint64_t one_in) {
  const std::scoped_lock lock(mutex_);
  refused_one_in_ = one_in;
}

void SimulatedDisk::set_calm(bool calm) {
  const std::scoped_lock lock(mutex_);
  calm_ = calm;
}

void SimulatedDisk::files_under(const Inode& folder, std::vector<InodeRef>& files) {
  for (const auto& [name, inode] : folder.names) {
    inode->file.valid() ? files.push_back(inode) : files_under(*inode, files);
  }
}

void SimulatedDisk::rot() {
  const std::scoped_lock lock(mutex_);
  std::vector<InodeRef> files;
  files_under(*root_, files);
  if (files.empty()) return;
  Inode& inode = *files[random_.below(files.size())];
  std::string bytes = bytes_of(inode.file);
  if (bytes.empty()) return;
  const size_t at = random_.below(bytes.size());
  if (random_.one_in(4)) {
    bytes.resize(at);
  } else {
    bytes[at] = static_cast<char>(bytes[at] ^ (1 << random_.below(8)));
    tally_.add(Event::kFlippedBit);
  }
  set_bytes(inode.file, inode.synced_bytes = bytes);
  harm_.lied = true;
}

Harm SimulatedDisk::harm() {
  const std::scoped_lock lock(mutex_);
  return harm_;
}

void SimulatedDisk::forget_scratch_harm() {
  const std::scoped_lock lock(mutex_);
  harm_.scratch = false;
}

}  // namespace overspill::simulator

// The scratch files are real ones, whose growth passes no seam.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int fstatvfs(int /*descriptor*/, struct statvfs* status) noexcept {
  *status = {};
  status->f_frsize = overspill::kIoAlignment;
  status->f_blocks = 1 << 20;
  status->f_bavail = overspill::simulator::scratch_is_full ? 0 : 768;
  return 0;
}
