#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstring>
#include <fstream>
#include <map>
#include <random>

#include "overspill/io_queue.h"
#include "overspill/size.h"
#include "support/errors.h"
#include "support/faulty_queue.h"
#include "support/limits.h"
#include "support/temp_folder.h"

namespace overspill {
namespace {

using enum Direction;
using enum IoBackend;

constexpr size_t kDepth = 8;
constexpr uint64_t kPage = kIoAlignment;

// Random bytes that start `shift_bytes` past a page boundary, with zeros on both sides.
class Buffer {
 public:
  explicit Buffer(uint64_t size_bytes, uint64_t shift_bytes = 0)
      : words_((size_bytes + shift_bytes + 3 * kPage) / 8), size_bytes_(size_bytes) {
    const auto address = reinterpret_cast<uintptr_t>(words_.data());
    data_ = reinterpret_cast<std::byte*>(round_up(address + 1, kPage) + shift_bytes);
    static std::atomic<uint64_t> next_seed = 0;
    std::mt19937_64 random(next_seed++);
    for (uint64_t at = 0; at < size_bytes; at += 8) {
      const uint64_t word = random();
      std::memcpy(data_ + at, &word, std::min<uint64_t>(8, size_bytes - at));
    }
  }

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] Transfer at(Direction direction, const File& file, uint64_t offset_bytes) const {
    return {direction, &file, data_, size_bytes_, offset_bytes};
  }
  // Includes a byte on each side, to catch overruns.
  [[nodiscard]] bool equals(const Buffer& other) const {
    return std::memcmp(data_ - 1, other.data_ - 1, size_bytes_ + 2) == 0;
  }

 private:
  std::vector<uint64_t> words_;
  uint64_t size_bytes_;
  std::byte* data_;
};

void run(IoQueue& queue, const Transfer& one) { transfer(queue, {&one, 1}); }

std::map<uint64_t, int64_t> results(IoQueue& queue, size_t count) {
  std::vector<IoCompletion> completions;
  while (completions.size() < count) queue.wait(completions);
  std::map<uint64_t, int64_t> by_tag;
  for (const IoCompletion& completion : completions) by_tag[completion.tag] = completion.result;
  return by_tag;
}

class QueueTest : public testing::TestWithParam<IoBackend> {
 protected:
  void SetUp() override {
    try {
      choose_backend(GetParam());
    } catch (const ConfigError& error) {
      // A kernel may forbid the other two, but a fault of ours must not pass for that.
      const bool forbidden = GetParam() == kUring
                                 ? syscall(SYS_io_uring_setup, 0, nullptr) < 0 && errno != EFAULT
                                 : syscall(SYS_io_setup, 0, nullptr) < 0 && errno != EFAULT;
      if (GetParam() == kThreads || !forbidden) throw;
      GTEST_SKIP() << error.what();
    }
    queue_ = make_queue(GetParam(), kDepth);
  }

  FaultyQueue faulty(FaultyQueue::Hook hook) { return {std::move(queue_), std::move(hook)}; }

  // Checks each direction against the kernel, since equal mistakes in both would cancel out.
  void round_trip(IoQueue& queue, uint64_t size_bytes, uint64_t offset_bytes,
                  uint64_t shift_bytes) const {
    SCOPED_TRACE(testing::Message()
                 << size_bytes << " bytes at " << offset_bytes << ", address " << shift_bytes);
    const Buffer written(size_bytes, shift_bytes);
    const Buffer read(size_bytes, shift_bytes);
    run(queue, written.at(kWrite, file_, offset_bytes));
    ASSERT_EQ(pread(file_.buffered_descriptor(), read.data(), size_bytes, offset_bytes),
              size_bytes);
    EXPECT_TRUE(read.equals(written));
    std::memset(read.data(), 0, size_bytes);
    run(queue, read.at(kRead, file_, offset_bytes));
    EXPECT_TRUE(read.equals(written));
  }

  [[nodiscard]] IoRequest write_request(const Buffer& page, uint64_t index) const {
    const int descriptor = file_.direct() ? file_.direct_descriptor() : file_.buffered_descriptor();
    return {kWrite, descriptor, page.data(), kPage, index * kPage, index};
  }

  TempFolder folder_;
  File file_ = File::scratch(folder_.path());
  std::unique_ptr<IoQueue> queue_;
};

INSTANTIATE_TEST_SUITE_P(, QueueTest, testing::Values(kUring, kAio, kThreads),
                         [](const auto& test) { return std::string(to_string(test.param)); });

TEST_P(QueueTest, EachRequestHasItsOwnResult) {
  const Buffer page(kPage);
  std::array requests{write_request(page, 0), write_request(page, 1), write_request(page, 2),
                      write_request(page, 3)};
  requests[0].descriptor = requests[2].descriptor = -1;
  requests[3].tag = UINT64_MAX;
  queue_->submit(requests);
  const std::map<uint64_t, int64_t> expected{
      {0, -EBADF}, {1, kPage}, {2, -EBADF}, {UINT64_MAX, kPage}};
  EXPECT_EQ(results(*queue_, 4), expected);
}

TEST_P(QueueTest, ARefusedSubmissionCompletesAndNeverRuns) {
  const Buffer page(kPage);
  constexpr int kClone3 = 435;  // on every architecture; glibc 2.28's headers lack it
  const std::vector<Refusal> refusals{
      {SYS_io_uring_enter, EPERM}, {SYS_io_submit, EPERM}, {SYS_clone, EPERM}, {kClone3, EPERM}};
  with_refusals(refusals, [&] {
    queue_->submit(std::array{write_request(page, 5), write_request(page, 6)});
    EXPECT_EQ(results(*queue_, 2), (std::map<uint64_t, int64_t>{{5, -EPERM}, {6, -EPERM}}));
  });
  round_trip(*queue_, kPage, 0, 0);
  queue_.reset();
  EXPECT_EQ(file_.size_bytes(), kPage);
}

TEST_P(QueueTest, MisuseThrowsAndDoesNotHang) {
  const Buffer page(kPage);
  std::vector<IoCompletion> completions;
  EXPECT_THROW(queue_->wait(completions), Error);
  EXPECT_THROW(queue_->submit(std::vector(kDepth + 1, write_request(page, 0))), Error);
  EXPECT_THROW(make_queue(GetParam(), 0), ConfigError);
  EXPECT_THROW(make_queue(kAuto, kDepth), Error);
}

TEST_P(QueueTest, DestructionWaitsForRequests) {
  const Buffer written(8 * kMiB);
  IoRequest request = write_request(written, 0);
  request.size_bytes = 8 * kMiB;
  queue_->submit({&request, 1});
  queue_.reset();
  EXPECT_EQ(file_.size_bytes(), 8 * kMiB);
}

TEST_P(QueueTest, MovesEveryLengthAroundTheAlignments) {
  for (const uint64_t unit : {uint64_t{1}, uint64_t{512}, kPage, 2 * kPage, 512 * kKiB}) {
    for (const uint64_t size_bytes : {unit - 1, unit, unit + 1}) {
      for (const uint64_t offset_bytes : {0, 1, 512, 4095, 4096, 4097}) {
        round_trip(*queue_, size_bytes, offset_bytes, offset_bytes % kPage);
        if (unit <= 2 * kPage) round_trip(*queue_, size_bytes, offset_bytes, 2);
      }
    }
  }
}

// 14,412,000 fp16 values, which DeepSpeed wrote as 28,311,552 bytes with no error.
TEST_P(QueueTest, MovesAllOfAShardThatIsNoMultipleOfABlock) {
  round_trip(*queue_, 28'824'000, 0, 0);
  EXPECT_EQ(file_.size_bytes(), 28'824'000);
}

TEST_P(QueueTest, ReachesOffsetsPast32Bits) {
  for (const uint64_t edge : {2 * kGiB, 4 * kGiB, 5 * kGiB}) {
    round_trip(*queue_, 5 * kPage, edge - 2 * kPage + 3, 3);
    round_trip(*queue_, 4 * kPage, edge + kPage, 0);
    EXPECT_EQ(file_.size_bytes(), edge + 5 * kPage);
  }
}

TEST_P(QueueTest, CutsAHugeTransferIntoRequestsOfAGibibyte) {
  constexpr uint64_t kSizeBytes = 4 * kGiB + kPage;
  void* memory = mmap(nullptr, kSizeBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  auto* data = static_cast<std::byte*>(memory);
  uint64_t end_bytes = 0;
  FaultyQueue queue = faulty([&](const IoRequest& request) {
    EXPECT_LE(request.size_bytes, kGiB);
    EXPECT_EQ(request.offset_bytes, end_bytes);
    EXPECT_EQ(request.data, data + end_bytes);
    end_bytes += request.size_bytes;
    return Fault{.drop = true};
  });
  run(queue, {kWrite, &file_, data, kSizeBytes, 0});
  EXPECT_EQ(end_bytes, kSizeBytes);
  munmap(memory, kSizeBytes);
}

TEST_P(QueueTest, RunsMoreNeighbouringTransfersThanItsDepth) {
  const Buffer written(kMiB);
  const Buffer read(kMiB);
  std::mt19937 random(1);
  for (const Direction direction : {kWrite, kRead}) {
    std::byte* data = direction == kWrite ? written.data() : read.data();
    std::vector<Transfer> transfers{{direction, &file_, nullptr, 0, 9 * kGiB}};
    for (uint64_t at = 0; at < kMiB; at += transfers.back().size_bytes) {
      transfers.push_back(
          {direction, &file_, data + at, std::min(random() % 20000, kMiB - at), at});
    }
    std::ranges::shuffle(transfers, random);
    transfer(*queue_, transfers);
  }
  transfer(*queue_, {});
  EXPECT_TRUE(read.equals(written));
  EXPECT_EQ(file_.size_bytes(), kMiB);
}

TEST_P(QueueTest, AlignedBodiesGoDirectAndFinishBeforeAnythingBuffered) {
  if (!file_.direct()) GTEST_SKIP() << folder_.path() << " has no direct I/O.";
  std::vector<std::array<uint64_t, 4>> seen;  // direct, offset, size, in flight
  FaultyQueue queue = faulty([&](const IoRequest& request) {
    seen.push_back({request.descriptor == file_.direct_descriptor(), request.offset_bytes,
                    request.size_bytes, queue.in_flight()});
    return Fault{};
  });
  const Buffer ragged(3 * kPage, 96);
  const Buffer misaligned(kPage, 8);
  const Buffer aligned(kPage);
  transfer(queue, std::array{ragged.at(kWrite, file_, 96), misaligned.at(kWrite, file_, 8 * kPage),
                             aligned.at(kWrite, file_, 9 * kPage)});
  const decltype(seen) expected{{1, kPage, 2 * kPage, 0},
                                {1, 9 * kPage, kPage, 1},
                                {0, 96, 4000, 0},
                                {0, 3 * kPage, 96, 1},
                                {0, 8 * kPage, kPage, 2}};
  EXPECT_EQ(seen, expected);
}

TEST_P(QueueTest, WorksWithoutDirectIo) {
  with_refusals({{SYS_openat, EINVAL, O_DIRECT}}, [&] {
    file_ = File::scratch(folder_.path());
    ASSERT_FALSE(file_.direct());
    round_trip(*queue_, 16 * kPage, 0, 0);
  });
}

TEST_P(QueueTest, ResumesShortAndInterruptedRequests) {
  std::mt19937 random(2);
  FaultyQueue queue = faulty([&](const IoRequest& /*request*/) -> Fault {
    const uint32_t roll = random() % 20;
    if (roll < 4) return {.error = roll < 2 ? EINTR : EAGAIN};
    return {.limit_bytes = 1 + (roll == 4 ? random() % 9000 : kPage - 1)};
  });
  for (uint64_t i = 0; i < 20; ++i) round_trip(queue, 40 * kPage + i, i * 512, i * 512);
}

TEST_P(QueueTest, ProgressExcusesAnyNumberOfInterruptions) {
  int requests = 0;
  FaultyQueue queue = faulty([&](const IoRequest& /*request*/) {
    return ++requests % 2 == 0 ? Fault{.error = EAGAIN} : Fault{.limit_bytes = 1};
  });
  round_trip(queue, 200, 0, 0);
}

TEST_P(QueueTest, AFailureNamesThePlaceAndLeavesNothingInFlight) {
  const Buffer page(kPage);
  std::vector<Transfer> transfers;
  transfers.reserve(40);
  for (uint64_t i = 0; i < 40; ++i) transfers.push_back(page.at(kWrite, file_, i * kPage));
  FaultyQueue queue = faulty([](const IoRequest& request) {
    return Fault{.error = request.offset_bytes == 3 * kPage ? EIO : 0};
  });
  EXPECT_TRUE(fails_with([&] { transfer(queue, transfers); },
                         {"write", "offset 12288", folder_.path(), "Input/output", "dmesg"}));
  EXPECT_EQ(queue.in_flight(), 0);
  EXPECT_EQ(file_.size_bytes(), kDepth * kPage) << "requests were started after the failure";
  round_trip(queue, kPage, 0, 0);
}

TEST_P(QueueTest, ReadingPastTheEndFails) {
  round_trip(*queue_, kPage + 100, 0, 0);
  const Buffer read(2 * kPage);
  EXPECT_TRUE(fails_with([&] { run(*queue_, read.at(kRead, file_, 0)); },
                         {"read", "offset 4196", folder_.path(), "past the end"}));
  // io_uring would take an offset of -1 for the file's current position.
  for (const uint64_t offset_bytes : {kGiB, UINT64_MAX}) {
    EXPECT_TRUE(fails_with([&] { run(*queue_, {kRead, &file_, read.data(), 1, offset_bytes}); },
                           {"past the end"}));
  }
}

TEST_P(QueueTest, WritingAReadOnlyFileFails) {
  const std::filesystem::path path = folder_.path() / "data";
  std::ofstream(path) << "kept";
  const File file = File::open(path, File::Mode::kRead);
  EXPECT_TRUE(fails_with([&] { run(*queue_, Buffer(kPage).at(kWrite, file, 0)); }, {path}));
}

TEST_P(QueueTest, TheFileSizeLimitIsAnErrorAndNotASignal) {
  with_file_size_limit(kMiB, [&] {
    round_trip(*queue_, kPage, kMiB - kPage, 0);
    EXPECT_TRUE(fails_with([&] { run(*queue_, Buffer(kPage).at(kWrite, file_, kMiB)); },
                           {folder_.path(), "too large", "ulimit -f"}));
  });
}

TEST_P(QueueTest, WorkersShareAFileWhileSignalsArrive) {
  struct sigaction interrupting{};  // no SA_RESTART
  struct sigaction previous{};
  interrupting.sa_handler = [](int) {};
  sigaction(SIGUSR1, &interrupting, &previous);
  std::atomic<int> working = 4;
  std::vector<std::thread> workers;
  workers.reserve(4);
  for (uint64_t i = 0; i < 4; ++i) {
    workers.emplace_back([&, i, queue = make_queue(GetParam(), kDepth)] {
      for (int round = 0; round < 20; ++round) round_trip(*queue, 64 * kKiB, i * 64 * kKiB, 0);
      --working;
    });
  }
  while (working > 0) {
    for (std::thread& worker : workers) pthread_kill(worker.native_handle(), SIGUSR1);
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  for (std::thread& worker : workers) worker.join();
  sigaction(SIGUSR1, &previous, nullptr);
}

TEST(Transfer, GivesUpWhenNothingMoves) {
  const TempFolder folder;
  const File file = File::scratch(folder.path());
  int requests = 0;
  FaultyQueue queue(make_queue(kThreads, 1), [&](const IoRequest& /*request*/) {
    return ++requests % 3 == 0 ? Fault{.error = EAGAIN} : Fault{.limit_bytes = 0};
  });
  EXPECT_TRUE(fails_with([&] { run(queue, Buffer(kPage).at(kWrite, file, 0)); }, {folder.path()}));
  EXPECT_GT(requests, 10);
}

TEST(FaultyQueue, DropsWritesAndFlipsBits) {
  const TempFolder folder;
  const File file = File::scratch(folder.path());
  file.allocate(kPage);
  FaultyQueue queue(make_queue(kThreads, 1), [](const IoRequest& request) {
    return request.direction == kWrite ? Fault{.drop = true} : Fault{.flip_bit = 8 * kPage + 10};
  });
  const Buffer page(kPage);
  run(queue, page.at(kWrite, file, 0));
  run(queue, page.at(kRead, file, 0));
  EXPECT_EQ(page.data()[1], std::byte{4});
  EXPECT_EQ(std::count(page.data(), page.data() + kPage, std::byte{0}), kPage - 1);
}

// The blocked signals of each of the pool's threads.
std::vector<uint64_t> pool_signal_masks() {
  std::vector<uint64_t> masks;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream status(task.path() / "status");
    std::string line;
    if (!std::getline(status, line) || !line.ends_with("overspill-io")) continue;
    while (std::getline(status, line)) {
      if (line.starts_with("SigBlk:")) masks.push_back(std::stoull(line.substr(7), nullptr, 16));
    }
  }
  return masks;
}

TEST(ThreadQueue, StartsThreadsAsNeededWithSignalsBlocked) {
  const TempFolder folder;
  const File file = File::scratch(folder.path());
  const std::unique_ptr<IoQueue> queue = make_queue(kThreads, kDepth);
  for (int i = 0; i < 3; ++i) run(*queue, Buffer(kPage).at(kWrite, file, 0));
  const std::vector<uint64_t> masks = pool_signal_masks();
  ASSERT_EQ(masks.size(), 1);
  sigset_t own;
  pthread_sigmask(SIG_SETMASK, nullptr, &own);
  for (const int signal : {SIGINT, SIGTERM, SIGCHLD}) {
    EXPECT_EQ((masks[0] >> (signal - 1)) & 1, 1);
    EXPECT_EQ(sigismember(&own, signal), 0);
  }
}

TEST(ChooseBackend, HasANoteOnlyIfItPassedOverUring) {
  const BackendChoice choice = choose_backend(kAuto);
  EXPECT_EQ(choice.note.empty(), choice.backend == kUring) << choice.note;
  EXPECT_EQ(choose_backend(kThreads).backend, kThreads);
  EXPECT_EQ(choose_backend(kThreads).note, "");
}

TEST(ChooseBackend, PassesOverWhatTheKernelRefuses) {
  for (const Refusal uring : {Refusal{SYS_io_uring_setup, EPERM},
                              {SYS_io_uring_setup, ENOSYS},
                              {SYS_io_uring_enter, EPERM},
                              {SYS_io_uring_enter, EINVAL}}) {
    with_refusals({uring}, [] {
      EXPECT_NE(choose_backend(kAuto).backend, kUring);
      EXPECT_TRUE(fails_with<ConfigError>([] { choose_backend(kUring); }, {"uring", "auto"}));
    });
  }
  for (const uint32_t aio_call : {SYS_io_setup, SYS_io_submit, SYS_io_getevents}) {
    with_refusals({{SYS_io_uring_setup, ENOSYS}, {aio_call, EPERM}}, [] {
      const BackendChoice choice = choose_backend(kAuto);
      EXPECT_EQ(choice.backend, kThreads);
      for (const char* part : {"\"uring\"", "seccomp", "\"aio\"", "Using \"threads\""}) {
        EXPECT_NE(choice.note.find(part), std::string::npos) << choice.note;
      }
    });
  }
}

TEST(ChooseBackend, NeedsNoMemoryFile) {
  const IoBackend best = choose_backend(kAuto).backend;
  IoBackend chosen = kAuto;
  with_file_size_limit(0, [&] { chosen = choose_backend(kAuto).backend; });
  EXPECT_EQ(chosen, best);
  with_refusals({{SYS_memfd_create, ENOSYS}},
                [&] { EXPECT_EQ(choose_backend(kAuto).backend, best); });
}

TEST(MakeQueue, NamesTheLimitThatWasReached) {
  with_refusals({{SYS_io_uring_setup, ENOMEM}, {SYS_io_setup, EAGAIN}}, [] {
    EXPECT_TRUE(fails_with([] { make_queue(kUring, kDepth); }, {"ulimit -l"}));
    EXPECT_TRUE(fails_with([] { make_queue(kAio, kDepth); }, {"fs.aio-max-nr"}));
  });
}

}  // namespace
}  // namespace overspill
