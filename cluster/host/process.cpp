#include "cluster/host/process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <fstream>

#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/common/spawn.h"

namespace troupe {
namespace {

using namespace std::chrono_literals;

std::atomic<bool> stop_flag = false;

// Unlike a pipe, it never fills up, and a grandchild that keeps it open blocks nobody.
Descriptor memory_file(std::string_view bytes) {
  Descriptor file(memfd_create("troupe", MFD_CLOEXEC));
  if (!file || pwrite(file.get(), bytes.data(), bytes.size(), 0) != std::ssize(bytes)) {
    fail(ErrorKind::unavailable, "cannot buffer a command's input: {}", std::strerror(errno));
  }
  return file;
}

}  // namespace

void catch_stop_signals() {
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, [](int) { stop_flag = true; });
  // Under nohup it stays ignored.
  if (std::signal(SIGHUP, [](int) { stop_flag = true; }) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);
  std::signal(SIGPIPE, SIG_IGN);
}

std::atomic<bool>& stop_requested() { return stop_flag; }

void throw_if_stop_requested() {
  if (stop_flag) fail(ErrorKind::unavailable, "interrupted");
}

void nap(std::chrono::milliseconds time) { poll(nullptr, 0, static_cast<int>(time.count())); }

const std::filesystem::path& this_program() {
  static const std::filesystem::path path = std::filesystem::read_symlink("/proc/self/exe");
  return path;
}

Descriptor open_log(const std::filesystem::path& file) {
  create_folders_durably(file.parent_path());
  Descriptor log(open(file.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
  if (!log) fail(ErrorKind::unavailable, "cannot write {}: {}", file.string(), std::strerror(errno));
  return log;
}

int spawn_daemon(const std::vector<std::string>& command, const std::filesystem::path& log) {
  const Descriptor output = open_log(log);
  return spawn(command, {memory_file({}).get(), output.get(), output.get()}, POSIX_SPAWN_SETSID);
}

std::string CommandResult::last_line() const {
  const std::string lines = output.substr(0, output.size() - output.ends_with('\n'));
  return lines.substr(lines.rfind('\n') + 1);
}

CommandResult run_command(const std::vector<std::string>& command, std::string_view input,
                          Deadline deadline) {
  const Descriptor output = memory_file({});
  const int pid = spawn(command, {memory_file(input).get(), output.get(), STDERR_FILENO}, 0);
  int status = 0;
  while (waitpid(pid, &status, WNOHANG) == 0) {
    if (stop_flag || has_passed(deadline)) kill(pid, SIGKILL);
    nap(10ms);
  }
  throw_if_stop_requested();
  CommandResult result{.output = read_file(fmt::format("/proc/self/fd/{}", output.get()), 64 << 20)};
  if (status != 0) result.failure = has_passed(deadline) ? "took too long" : describe_exit(status);
  return result;
}

std::string describe_exit(int status) {
  if (WIFEXITED(status)) return fmt::format("exited with status {}", WEXITSTATUS(status));
  return fmt::format("was killed by signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
}

bool has_ended(int pid) {
  waitpid(pid, nullptr, WNOHANG);
  // An orphan stays a zombie for as long as init pleases. Its state follows its name, in brackets.
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), line);
  if (!line.empty() && line[line.rfind(')') + 2] != 'Z') return false;
  waitpid(pid, nullptr, WNOHANG);
  return true;
}

}  // namespace troupe
