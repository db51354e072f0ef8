// Finding, starting and looking at other processes.
#pragma once

#include <sys/types.h>

#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "launch/options.h"

namespace overspill::launch {

std::filesystem::path this_program();

// Absolute. A name with a slash is a path; any other is looked for in `first`, then on PATH.
std::optional<std::filesystem::path> find_program(const std::string& name,
                                                  const std::filesystem::path& first = {});

// Both ends are closed in programs that this one starts.
class Pipe {
 public:
  Pipe();
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  ~Pipe();

  [[nodiscard]] int reader() const { return ends_[0]; }
  [[nodiscard]] int writer() const { return ends_[1]; }
  void close_reader();
  void close_writer();

 private:
  std::array<int, 2> ends_{};
};

// What a child gets as standard input, output and error.
using Streams = std::array<int, 3>;

// The child has a session of its own, so that a terminal's signals reach only this process, which
// passes them on once. It gets `orphan_signal`, unless that is 0, when the calling thread ends.
pid_t spawn(const Words& command, const Environment& added, const Streams& streams,
            int orphan_signal);

// Replaces this process, or throws Error.
[[noreturn]] void become(const Words& command);

// As a shell gives it: 128 plus the number of a signal.
int exit_status(int wait_status);

// The standard output of a command, or nothing if it fails.
std::optional<std::string> output_of(const Words& command);

// Those that have not ended.
std::vector<pid_t> children_of(pid_t parent);

}  // namespace overspill::launch
