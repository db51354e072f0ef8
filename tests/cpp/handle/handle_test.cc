#include <fcntl.h>

#include <atomic>
#include <cstring>
#include <fstream>
#include <future>
#include <random>

#include "overspill/host_memory.h"
#include "overspill/io_handle.h"
#include "support/errors.h"
#include "support/faulty_queue.h"
#include "support/limits.h"
#include "support/temp_folder.h"

namespace overspill {
namespace {

class HandleTest : public testing::Test {
 protected:
  using Ticket = std::shared_ptr<IoTicket>;
  static constexpr uint64_t kBytes = 40 * kIoAlignment;

  HandleTest() {
    std::mt19937 random(1);
    for (std::byte& byte : bytes()) byte = static_cast<std::byte>(random());
  }

  [[nodiscard]] std::span<std::byte> bytes() const { return {memory_.data(), kBytes}; }
  [[nodiscard]] std::filesystem::path path(size_t number = 0) const {
    return folder_.path() / std::to_string(number);
  }
  [[nodiscard]] std::vector<std::byte> contents(size_t number = 0) const {
    std::vector<std::byte> all(file_size(path(number)));
    std::ifstream(path(number)).read(reinterpret_cast<char*>(all.data()), std::ssize(all));
    return all;
  }

  static IoHandleOptions with_faults(const FaultyQueue::Hook& hook) {
    return {.block_bytes = kIoAlignment, .depth = 8, .threads = 4, .wrap_queue = [hook](auto real) {
              return std::make_unique<FaultyQueue>(std::move(real), hook);
            }};
  }
  static Ticket start(IoHandle& handle, const IoOperation& operation) {
    auto ticket = std::make_shared<IoTicket>();
    handle.submit(operation, ticket);
    return ticket;
  }
  static void complete(IoHandle& handle, const Ticket& ticket) {
    if (const auto failure = handle.wait(*ticket)) std::rethrow_exception(failure);
  }

  // Reads and writes between one buffer and one file, all in flight at once.
  void follow_model(IoHandle& handle, size_t seed) const {
    SCOPED_TRACE("seed " + std::to_string(seed));
    std::mt19937_64 random(seed);
    const auto pick = [&](uint64_t most) {
      const uint64_t value = random() % (most + 1);
      return random() % 2 == 0 ? round_down(value, kIoAlignment) : value;
    };
    const HostMemory memory(kBytes);
    std::ranges::copy(bytes(), memory.data());
    std::vector<std::byte> model(bytes().begin(), bytes().end());
    std::vector<std::byte> file;
    std::vector<Ticket> tickets;
    for (uint64_t step = 0; step < 150; ++step) {
      const uint64_t size = pick(random() % 4 == 0 ? 100 : kBytes / 3);
      const bool reads = !file.empty() && size <= file.size() && random() % 2 == 0;
      const uint64_t at = pick(kBytes - size);
      const uint64_t offset = pick(reads ? file.size() - size : step * kIoAlignment);
      if (reads) {
        std::copy_n(file.data() + offset, size, model.data() + at);
      } else if (size > 0) {
        file.resize(std::max(file.size(), offset + size));
        std::copy_n(model.data() + at, size, file.data() + offset);
      }
      tickets.push_back(start(handle, {reads ? Direction::kRead : Direction::kWrite,
                                       path(seed),
                                       {memory.data() + at, size},
                                       offset,
                                       random() % 4 == 0,
                                       random() % 4 == 0,
                                       random() % 2 == 0}));
      if (random() % 16 == 0) complete(handle, tickets.back());
    }
    for (const Ticket& ticket : tickets) complete(handle, ticket);
    EXPECT_EQ(std::memcmp(memory.data(), model.data(), kBytes), 0);
    EXPECT_TRUE(contents(seed) == file);
  }

 private:
  TempFolder folder_;
  HostMemory memory_{kBytes};
};

TEST_F(HandleTest, ComesOutAsIfInCallOrderForSeveralThreads) {
  size_t seed = 0;
  for (const IoBackend backend : {IoBackend::kAuto, IoBackend::kThreads}) {
    IoHandle handle({.block_bytes = 5000,
                     .depth = 8,
                     .threads = 4,
                     .copy_bytes = 7 * kIoAlignment,
                     .backend = backend});
    std::vector<std::future<void>> callers(3);
    for (auto& caller : callers) {
      caller = std::async(std::launch::async, [&, own = seed++] { follow_model(handle, own); });
    }
    for (auto& caller : callers) caller.get();
  }
}

TEST_F(HandleTest, MisalignedMemoryBypassesTheCache) {
  if (!File::open(path(), File::Mode::kReadWrite).direct()) GTEST_SKIP() << "No direct I/O here.";
  std::atomic<uint64_t> cached_bytes = 0;
  IoHandle handle(with_faults([&](const IoRequest& request) {
    if ((fcntl(request.descriptor, F_GETFL) & O_DIRECT) == 0) cached_bytes += request.size_bytes;
    return Fault{};
  }));
  const auto part = bytes().subspan(64, 30 * kIoAlignment + 5);
  complete(handle, start(handle, {Direction::kWrite, path(), part}));
  EXPECT_EQ(cached_bytes, 5);
  EXPECT_TRUE(std::ranges::equal(contents(), part));
}

TEST_F(HandleTest, AFailureStaysWithItsOperation) {
  IoHandle handle(with_faults([](const IoRequest& request) {
    return Fault{.error = request.offset_bytes == kBytes + kIoAlignment ? EIO : 0};
  }));
  for (const bool copy_first : {false, true}) {
    const Ticket bad =
        start(handle, {Direction::kWrite, path(1), bytes(), kBytes, false, copy_first});
    const Ticket good = start(handle, {Direction::kWrite, path(), bytes(), 0, false, copy_first});
    EXPECT_TRUE(fails_with([&] { complete(handle, bad); }, {path(1), "Input/output error"}));
    complete(handle, good);
    EXPECT_TRUE(std::ranges::equal(contents(), bytes()));
  }
}

TEST_F(HandleTest, ValidationFindsALostWrite) {
  IoHandle handle(with_faults([](const IoRequest& request) {
    return Fault{.drop = request.direction == Direction::kWrite && request.offset_bytes == 8192};
  }));
  const Ticket ticket = start(handle, {Direction::kWrite, path(), bytes(), 0, true});
  EXPECT_TRUE(fails_with([&] { complete(handle, ticket); }, {"Validation", "byte 8192", path()}));
}

TEST_F(HandleTest, AnInterruptedWaitLeavesTheOperationRunningOnItsCopy) {
  std::atomic<bool> released = false;
  IoHandleOptions options = with_faults([&](const IoRequest&) {
    released.wait(false);
    return Fault{};
  });
  options.check_interrupt = [] { throw ConfigError("interrupted"); };
  const std::vector<std::byte> original(bytes().begin(), bytes().end());
  {
    IoHandle handle(options);
    const auto ticket = std::make_shared<IoTicket>();
    EXPECT_TRUE(fails_with<ConfigError>(
        [&] {
          handle.submit({Direction::kWrite, path(), bytes(), 0, false, true}, ticket);
          complete(handle, ticket);
        },
        {"interrupted"}));
    std::ranges::fill(bytes(), std::byte{0});
    released = true;
    released.notify_all();
  }
  EXPECT_TRUE(contents() == original);
}

TEST_F(HandleTest, RefusesAWritePastTheFileSizeLimit) {
  IoHandle handle;
  complete(handle, start(handle, {Direction::kWrite, path(), bytes()}));
  with_file_size_limit(kBytes, [&] {
    EXPECT_TRUE(
        fails_with([&] { start(handle, {Direction::kWrite, path(), bytes(), 1}); }, {"ulimit -f"}));
  });
  EXPECT_TRUE(std::ranges::equal(contents(), bytes()));
}

TEST_F(HandleTest, WorksWithTheQueuesThatItCanGet) {
  int made = 0;
  IoHandle handle({.wrap_queue = [&](std::unique_ptr<IoQueue> real) {
    if (++made > 2) throw StorageError("No room.");
    return real;
  }});
  EXPECT_TRUE(handle.note().ends_with("only 2 of its 8 threads. No room.")) << handle.note();
  follow_model(handle, 0);
}

}  // namespace
}  // namespace overspill
