#include "launch/supervisor.h"

#include <poll.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <list>

#include "base/clock.h"

namespace overspill::launch {
namespace {

using namespace std::chrono_literals;

constexpr Clock::time_point kNever = Clock::time_point::max();
constexpr timespec kTick{0, 50'000'000};
// One key press can arrive twice: from the terminal, and from a wrapper that passes it on.
constexpr auto kEcho = 1s;
// A failure spreads to other hosts, and the first to end need not be where it began. So each gets
// a moment to end by itself and say why.
constexpr auto kLastWords = 2s;
// With a host gone, ranks may be stuck in a collective, and can hardly save.
constexpr auto kGraceAfterFailure = 30s;
constexpr auto kSshAnswer = 5s;

// A torchrun, or the ssh that leads to one. If the launcher dies, the first gets SIGTERM from the
// kernel and the second sees its input end.
class Child {
 public:
  Child(const Command& command, Streams streams) : host_(command.host) {
    if (command.over_ssh) streams[0] = orders_.emplace().reader();
    pid_ = spawn(command.words, command.variables, streams, orders_ ? 0 : SIGTERM);
    if (orders_) orders_->close_reader();
  }

  [[nodiscard]] const std::string& host() const { return host_; }

  void send(int signal) {
    stopping_ = true;
    if (orders_) {
      const char order = static_cast<char>(signal);
      const bool sent = write(orders_->writer(), &order, 1) == 1;
      if (!sent || signal == SIGKILL) give_up_ = std::min(give_up_, Clock::now() + kSshAnswer);
    } else if (signal == SIGKILL || children_of(pid_).empty()) {
      kill_all();
    } else {
      kill(pid_, signal);
    }
  }

  // The exit status, once there is one.
  std::optional<int> poll() {
    int status = 0;
    if (waitpid(pid_, &status, WNOHANG) == pid_) return exit_status(status);
    // With no ranks there is nothing to save, and torchrun heeds no signal while it waits for
    // other hosts.
    if (stopping_ && !orders_ && give_up_ == kNever && children_of(pid_).empty()) {
      give_up_ = Clock::now() + kLastWords;
    }
    if (Clock::now() >= give_up_) kill_all();
    return std::nullopt;
  }

 private:
  // Each rank leads a process group, which has its own children too.
  void kill_all() const {
    if (!orders_) {
      for (const pid_t rank : children_of(pid_)) kill(-rank, SIGKILL);
    }
    kill(-pid_, SIGKILL);
  }

  std::string host_;
  std::optional<Pipe> orders_;
  pid_t pid_ = 0;
  bool stopping_ = false;
  Clock::time_point give_up_ = kNever;
};

class Supervisor {
 public:
  explicit Supervisor(const Supervision& supervision) : settings_(supervision) {
    sigemptyset(&signals_);
    for (const int signal : {SIGINT, SIGTERM, SIGQUIT, SIGPIPE}) sigaddset(&signals_, signal);
    struct sigaction hangup{};
    sigaction(SIGHUP, nullptr, &hangup);
    if (hangup.sa_handler != SIG_IGN) sigaddset(&signals_, SIGHUP);  // as it is under nohup
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  }

  Outcome run(const std::vector<Command>& commands) {
    for (const Command& command : commands) children_.emplace_back(command, settings_.streams);
    while (!children_.empty()) {
      const int signal = sigtimedwait(&signals_, nullptr, &kTick);
      if (signal > 0 && signal != SIGPIPE) take_signal(signal);
      take_order();
      children_.remove_if([this](Child& child) { return has_ended(child); });
      if (Clock::now() >= stop_at_) stop(SIGTERM, kGraceAfterFailure);
      if (Clock::now() >= kill_at_) kill_ranks();
    }
    return outcome_;
  }

 private:
  void take_signal(int signal) {
    if (outcome_.signal == 0) {
      outcome_.signal = signal;
      signalled_at_ = Clock::now();
      stop(signal, settings_.grace);
    } else if (signal == SIGINT && Clock::now() - signalled_at_ >= kEcho) {
      kill_ranks();
    }
  }

  void take_order() {
    pollfd orders{settings_.orders, POLLIN, 0};
    if (::poll(&orders, 1, 0) <= 0) return;
    char order = SIGTERM;
    if (read(settings_.orders, &order, 1) != 1) settings_.orders = -1;
    if (order == SIGKILL) {
      kill_ranks();
    } else if (outcome_.signal == 0) {
      take_signal(order);
    }
  }

  bool has_ended(Child& child) {
    const std::optional<int> status = child.poll();
    if (status.value_or(0) != 0 && !stopping_) {
      outcome_.failures.push_back({child.host(), *status});
      stop_at_ = std::min(stop_at_, Clock::now() + kLastWords);
    }
    return status.has_value();
  }

  void stop(int signal, std::optional<std::chrono::seconds> grace) {
    if (stopping_) return;
    stopping_ = true;
    if (grace) kill_at_ = Clock::now() + std::min(*grace, settings_.grace.value_or(*grace));
    for (Child& child : children_) child.send(signal);
  }

  void kill_ranks() {
    outcome_.killed = outcome_.killed || !children_.empty();
    kill_at_ = kNever;
    for (Child& child : children_) child.send(SIGKILL);
  }

  Supervision settings_;
  sigset_t signals_{};
  std::list<Child> children_;
  Outcome outcome_;
  bool stopping_ = false;
  Clock::time_point signalled_at_;
  Clock::time_point stop_at_ = kNever;
  Clock::time_point kill_at_ = kNever;
};

}  // namespace

Outcome supervise(const std::vector<Command>& commands, const Supervision& supervision) {
  return Supervisor(supervision).run(commands);
}

}  // namespace overspill::launch
