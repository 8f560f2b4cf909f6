#include "cluster/host/ssh.h"

#include <spdlog/spdlog.h>

#include "cluster/host/process.h"
#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/common/sha256.h"
#include "runtime/engine/memory_plan.h"

namespace troupe {

std::vector<std::string> ssh_command(const std::vector<std::string>& options,
                                     const std::string& destination) {
  // Of two values for an option ssh takes the first, so the user's win.
  std::vector<std::string> command = {"ssh"};
  command.insert(command.end(), options.begin(), options.end());
  command.insert(command.end(), {"-T", "-oBatchMode=yes", "-oConnectTimeout=10", "-oServerAliveInterval=5",
                                 "--", destination});
  return command;
}

std::string shell_quoted(const std::string& text) {
  std::string quoted = "'";
  for (const char c : text) quoted += c == '\'' ? "'\\''" : std::string(1, c);
  return quoted + "'";
}

std::string run_remotely(std::vector<std::string> ssh, const std::string& script, std::string_view input) {
  const std::string destination = ssh.back();
  ssh.push_back("sh -c " + shell_quoted(script));
  auto [failure, output] = run_command(ssh, input);
  if (!failure.empty()) fail(ErrorKind::unavailable, "ssh to {} {}", destination, failure);
  if (output.ends_with('\n')) output.pop_back();
  return output.substr(output.rfind('\n') + 1);
}

HostAccess Installer::prepare(const std::vector<std::string>& ssh, const std::string& state_dir) {
  const std::string& folder = folder_name();
  const std::string place = shell_quoted(state_dir.starts_with("~/") ? state_dir.substr(2) : state_dir);
  const std::string enter = fmt::format("umask 077 && mkdir -p -- {0} && cd -- {0}", place);
  std::string root =
      run_remotely(ssh, fmt::format("{} && if [ -d {} ]; then pwd; else echo; fi", enter, folder));
  if (root.empty()) {
    const std::string& bytes = archive();
    spdlog::info("copying the program ({}) to {}", describe_bytes(bytes.size()), ssh.back());
    // It takes its name only once it is whole and has been seen to run there.
    root = run_remotely(ssh,
                        fmt::format("{} && rm -rf arriving && mkdir arriving && "
                                    "tar -x -C arriving --strip-components=1 --no-same-owner && "
                                    "arriving/bin/cluster --version && mv arriving {} && pwd",
                                    enter, folder),
                        bytes);
  }
  return {ssh, root, std::filesystem::path(root) / folder / "bin/cluster"};
}

const std::string& Installer::folder_name() {
  const std::lock_guard lock(mutex_);
  if (folder_name_.empty())
    folder_name_ = "program-" + sha256_hex(MappedFile(this_program()).bytes()).substr(0, 12);
  return folder_name_;
}

const std::string& Installer::archive() {
  const std::lock_guard lock(mutex_);
  if (!archive_.empty()) return archive_;
  const ScratchFolder scratch(scratch_);
  const std::filesystem::path file = scratch.path() / "troupe.tar";
  const std::filesystem::path root = this_program().parent_path().parent_path();
  const std::filesystem::path script = root.parent_path() / "scripts/bundle";

  std::vector<std::string> command;
  if (std::filesystem::exists(root / "lib/BUNDLE")) {
    command = {"tar", "-cf", file, "-C", root, "./bin", "./lib"};
  } else if (std::filesystem::exists(script)) {
    command = {script, "--from", root, file};
  } else {
    refuse("to start other machines, run the `cluster` of a checkout's build folder or of a bundle");
  }
  if (const std::string failure = run_command(command).failure; !failure.empty()) {
    fail(ErrorKind::unavailable, "cannot pack the program: {} {}", command[0], failure);
  }
  archive_ = read_file(file, SIZE_MAX);
  return archive_;
}

}  // namespace troupe
