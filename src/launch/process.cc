#include "launch/process.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <fstream>
#include <sstream>
#include <system_error>
#include <utility>

#include "io/failure.h"
#include "launch/environment.h"
#include "launch/lines.h"
#include "overspill/error.h"

namespace overspill::launch {
namespace {

namespace fs = std::filesystem;

std::vector<char*> pointers(const Words& words) {
  std::vector<char*> result;
  for (const std::string& word : words) result.push_back(const_cast<char*>(word.c_str()));
  result.push_back(nullptr);
  return result;
}

[[noreturn]] void cannot_start(const std::string& program, int error) {
  throw Error(fmt::format("Cannot start {}: {}. Check that it is installed on every host.", program,
                          describe_errno(error)));
}

}  // namespace

fs::path this_program() { return fs::read_symlink("/proc/self/exe"); }

std::optional<fs::path> find_program(const std::string& name, const fs::path& first) {
  std::vector<fs::path> candidates;
  if (name.find('/') != std::string::npos) {
    candidates.emplace_back(name);
  } else {
    if (!first.empty()) candidates.push_back(first / name);
    const std::string path = value_of(current_environment(), "PATH");
    for (const fs::path folder : split(path, ":")) candidates.push_back(folder / name);
  }
  for (const fs::path& program : candidates) {
    std::error_code error;
    if (fs::is_regular_file(program, error) && access(program.c_str(), X_OK) == 0) {
      return fs::absolute(program);
    }
  }
  return std::nullopt;
}

Pipe::Pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) {
    throw Error(fmt::format("Cannot open a pipe: {}. Raise the limit with `ulimit -n`.",
                            describe_errno(errno)));
  }
  reader_ = Descriptor(ends[0]);
  writer_ = Descriptor(ends[1]);
}

pid_t spawn(const Words& command, const Environment& added, const Streams& streams,
            int orphan_signal) {
  Environment variables = added;
  variables.merge(current_environment());
  Words assignments;
  for (const auto& [name, value] : variables) {
    assignments.push_back(fmt::format("{}={}", name, value));
  }
  const std::vector<char*> argv = pointers(command);
  const std::vector<char*> envp = pointers(assignments);
  Pipe failure;
  std::signal(SIGCHLD, SIG_DFL);  // If it came ignored, no exit status would be kept.
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) cannot_start(command[0], errno);
  if (child == 0) {
    setsid();
    prctl(PR_SET_PDEATHSIG, orphan_signal);
    if (getppid() != parent) _exit(1);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, nullptr);
    for (int stream = 0; stream < 3; ++stream) dup2(streams[stream], stream);
    execvpe(argv[0], argv.data(), envp.data());
    const int error = errno;
    _exit(write(failure.writer(), &error, sizeof error) > 0 ? 0 : 1);
  }
  failure.close_writer();
  int error = 0;
  if (read(failure.reader(), &error, sizeof error) <= 0) return child;
  waitpid(child, nullptr, 0);
  cannot_start(command[0], error);
}

void become(const Words& command) {
  const std::vector<char*> argv = pointers(command);
  execvp(argv[0], argv.data());
  cannot_start(command[0], errno);
}

int exit_status(int wait_status) {
  return WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 128 + WTERMSIG(wait_status);
}

std::optional<std::string> output_of(const Words& command) {
  Pipe input;
  Pipe output;
  const pid_t child = spawn(command, {}, {input.reader(), output.writer(), STDERR_FILENO}, SIGTERM);
  input.close_writer();
  output.close_writer();
  std::string text;
  std::array<char, 4096> buffer{};
  for (ssize_t size = 0; (size = read(output.reader(), buffer.data(), buffer.size())) > 0;) {
    text.append(buffer.data(), size);
  }
  int status = 0;
  if (waitpid(child, &status, 0) != child || status != 0) return std::nullopt;
  return text;
}

std::vector<pid_t> children_of(pid_t parent) {
  std::vector<pid_t> children;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc")) {
    const std::optional<int> pid = whole_number(entry.path().filename().string());
    if (!pid) continue;
    std::string stat;  // "pid (name) state parent ...", where the name can hold anything
    std::getline(std::ifstream(entry.path() / "stat"), stat, '\0');
    char state = 0;
    pid_t its_parent = 0;
    std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state >> its_parent;
    if (its_parent == parent && state != 'Z') children.push_back(*pid);
  }
  return children;
}

}  // namespace overspill::launch
