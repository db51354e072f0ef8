#include "launch/host.h"

#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include <string>
#include <thread>

#include "base/threads.h"
#include "launch/cores.h"
#include "launch/environment.h"
#include "launch/lines.h"
#include "launch/process.h"
#include "launch/supervisor.h"
#include "overspill/error.h"

namespace overspill::launch {
namespace {

// Copies the ranks' output to the connection, or drops it if that is gone: a rank that met a
// broken pipe would die before it had saved. Nor can a rank's stray child hold the connection open.
class Relay {
 public:
  explicit Relay(int destination) {
    const BlockedSignals blocked;
    thread_ = std::jthread([this, destination](const std::stop_token& stop) {
      for (bool last = false; !last;) {
        last = stop.stop_requested();
        pollfd input{pipe_.reader(), POLLIN, 0};
        if (poll(&input, 1, last ? 0 : 50) > 0) copy_to(destination);
      }
    });
  }

  [[nodiscard]] int writer() const { return pipe_.writer(); }

 private:
  void copy_to(int destination) {
    const ssize_t size = read(pipe_.reader(), buffer_.data(), buffer_.size());
    for (ssize_t done = 0; done < size;) {
      const ssize_t written = write(destination, buffer_.data() + done, size - done);
      if (written <= 0) return;
      done += written;
    }
  }

  Pipe pipe_;
  std::string buffer_ = std::string(size_t{1} << 20U, '\0');  // as much as a pipe can hold
  std::jthread thread_;
};

}  // namespace

int run_host(const Words& arguments) {
  const int ranks = arguments.size() > 2 ? whole_number(arguments[0]).value_or(0) : 0;
  if (ranks == 0) {
    throw ConfigError(fmt::format("Only `overspill launch` can start {}. Run that.", kHostCommand));
  }
  Command torchrun{"", {arguments.begin() + 2, arguments.end()}, {}};
  if (!current_environment().contains("OMP_NUM_THREADS")) {
    torchrun.variables["OMP_NUM_THREADS"] = std::to_string(threads_per_rank(arguments[1], ranks));
  }
  Pipe no_input;
  no_input.close_writer();
  const Relay output(STDOUT_FILENO);
  const Relay errors(STDERR_FILENO);
  const Outcome outcome = supervise(
      {torchrun}, {{no_input.reader(), output.writer(), errors.writer()}, {}, STDIN_FILENO});
  if (outcome.signal != 0) return 128 + outcome.signal;
  return outcome.failures.empty() ? 0 : outcome.failures[0].status;
}

}  // namespace overspill::launch
