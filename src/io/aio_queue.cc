#include <dlfcn.h>
#include <fmt/format.h>
#include <libaio.h>

#include <system_error>

#include "io/failure.h"
#include "io/queues.h"

namespace overspill {
namespace {

// libaio is opened at run time, so that a machine without it still has the other back ends.
class Library {
 public:
  static const Library& get() {
    static const Library kLibrary;
    return kLibrary;
  }

  decltype(&io_setup) setup;
  decltype(&io_destroy) destroy;
  decltype(&io_submit) submit;
  decltype(&io_getevents) get_events;

 private:
  Library() {
    void* handle = dlopen("libaio.so.1", RTLD_NOW);
    if (handle == nullptr) handle = dlopen("libaio.so.1t64", RTLD_NOW);  // Debian 13, Ubuntu 24.04
    const auto find = [handle]<typename Function>(Function& function, const char* name) {
      void* address = handle == nullptr ? nullptr : dlsym(handle, name);
      if (address == nullptr) throw std::system_error(ELIBACC, std::generic_category());
      function = reinterpret_cast<Function>(address);
    };
    find(setup, "io_setup");
    find(destroy, "io_destroy");
    find(submit, "io_submit");
    find(get_events, "io_getevents");
  }
};

// Only direct requests overlap: io_submit carries out a buffered one before it returns.
class AioQueue final : public BoundedQueue {
 public:
  explicit AioQueue(size_t depth)
      : BoundedQueue(depth), blocks_(depth), block_addresses_(depth), events_(depth) {
    for (size_t i = 0; i < depth; ++i) block_addresses_[i] = &blocks_[i];
    const int result = aio_.setup(static_cast<int>(depth), &context_);
    if (result < 0) throw std::system_error(-result, std::generic_category());
  }

  ~AioQueue() override { aio_.destroy(context_); }  // waits for requests in flight

 private:
  void start(std::span<const IoRequest> requests) override {
    // The kernel copies each block as it takes it, so the next call may reuse them.
    for (size_t i = 0; i < requests.size(); ++i) {
      const IoRequest& request = requests[i];
      const auto prepare = request.direction == Direction::kRead ? io_prep_pread : io_prep_pwrite;
      prepare(&blocks_[i], request.descriptor, request.data, request.size_bytes,
              static_cast<long long>(request.offset_bytes));
      blocks_[i].data = reinterpret_cast<void*>(request.tag);
    }
    // io_submit stops at the first request that it refuses, and says why only if that came first.
    for (size_t next = 0; next < requests.size();) {
      const int result =
          aio_.submit(context_, static_cast<long>(requests.size() - next), &block_addresses_[next]);
      if (result > 0) {
        next += result;
      } else {
        refuse(requests.subspan(next++, 1), result == 0 ? EAGAIN : -result);
      }
    }
  }

  void reap(std::vector<IoCompletion>& completions) override {
    int count = 0;
    while (count == 0 || count == -EINTR) {
      count =
          aio_.get_events(context_, 1, static_cast<long>(events_.size()), events_.data(), nullptr);
    }
    if (count < 0) {
      throw StorageError(fmt::format(
          R"(Cannot wait for libaio: {}. Set "io" to "threads" in the "overspill" section.)",
          describe_errno(-count)));
    }
    for (const io_event& event : std::span(events_).first(count)) {
      completions.push_back(
          {reinterpret_cast<uint64_t>(event.data), static_cast<int64_t>(event.res)});
    }
  }

  const Library& aio_ = Library::get();
  io_context_t context_ = nullptr;
  std::vector<iocb> blocks_;
  std::vector<iocb*> block_addresses_;
  std::vector<io_event> events_;
};

}  // namespace

std::unique_ptr<IoQueue> make_aio_queue(size_t depth) { return std::make_unique<AioQueue>(depth); }

}  // namespace overspill
