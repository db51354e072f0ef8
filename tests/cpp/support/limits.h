// Runs a test as if on a more restrictive machine.
#pragma once

#include <gtest/gtest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <cstddef>
#include <exception>
#include <functional>
#include <thread>
#include <vector>

namespace overspill {

// A system call that fails with `error`: always, or if its third argument has any of `flags`.
struct Refusal {
  uint32_t call;
  uint32_t error;
  uint32_t flags = 0;
};

// Runs `body` on a thread whose system calls the kernel refuses, as a container's seccomp profile
// or an odd file system would. Other threads are not affected.
inline void with_refusals(const std::vector<Refusal>& refusals, const std::function<void()>& body) {
  std::vector<sock_filter> code;
  for (const auto [call, error, flags] : refusals) {
    const uint8_t if_no_flag = flags != 0 ? 1 : 0;
    code.insert(code.end(), {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                             BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3),
                             BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
                             BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, flags, 0, if_no_flag),
                             BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error)});
  }
  code.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  const sock_fprog program{static_cast<uint16_t>(code.size()), code.data()};
  std::thread([&] {
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) {
      GTEST_SKIP() << "This kernel does not allow seccomp filters.";
    }
    try {
      body();
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
  }).join();
}

// Runs `body` under `ulimit -f`. SIGXFSZ keeps its default action, which would end the tests.
inline void with_file_size_limit(uint64_t size_bytes, const std::function<void()>& body) {
  struct Restore {
    rlimit limit{};
    ~Restore() { setrlimit(RLIMIT_FSIZE, &limit); }
  } previous;
  getrlimit(RLIMIT_FSIZE, &previous.limit);
  const rlimit lowered{size_bytes, previous.limit.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &lowered), 0);
  body();
}

}  // namespace overspill
