// Finding, starting and looking at other processes. One that cannot start throws Error.
#pragma once

#include <sys/types.h>

#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/descriptor.h"
#include "launch/options.h"

namespace overspill::launch {

std::filesystem::path this_program();

// Absolute. A name with a slash is a path; any other is looked for in `first`, then on PATH.
std::optional<std::filesystem::path> find_program(const std::string& name,
                                                  const std::filesystem::path& first = {});

// Both ends are closed in programs that this one starts.
class Pipe {
 public:
  Pipe();  // throws Error

  [[nodiscard]] int reader() const { return reader_.get(); }
  [[nodiscard]] int writer() const { return writer_.get(); }
  void close_reader() { reader_ = Descriptor(); }
  void close_writer() { writer_ = Descriptor(); }

 private:
  Descriptor reader_;
  Descriptor writer_;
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
