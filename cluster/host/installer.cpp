#include "cluster/host/installer.h"

#include <spdlog/spdlog.h>

#include "cluster/host/ssh.h"
#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/common/sha256.h"
#include "runtime/engine/memory_plan.h"

namespace troupe {
namespace {

// A build folder, an installation or a bundle.
std::filesystem::path program_root() { return this_program().parent_path().parent_path(); }

void pack_with(const std::vector<std::string>& command) {
  if (const std::string failure = run_command(command).failure; !failure.empty()) {
    fail(ErrorKind::unavailable, "cannot pack the program: {} {}", command[0], failure);
  }
}

}  // namespace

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
  if (!folder_name_.empty()) return folder_name_;
  std::string hashes;
  for (const auto& file : {this_program(), program_root() / "lib/libtroupe_cuda.so"}) {
    if (std::filesystem::exists(file)) hashes += sha256_hex(MappedFile(file).bytes());
  }
  return folder_name_ = "program-" + sha256_hex(hashes).substr(0, 12);
}

const std::string& Installer::archive() {
  const std::lock_guard lock(mutex_);
  if (!archive_.empty()) return archive_;
  const ScratchFolder scratch(scratch_);
  const std::filesystem::path file = scratch.path() / "troupe.tar";
  std::filesystem::path bundle = program_root();
  if (!std::filesystem::exists(bundle / "lib/BUNDLE")) {
    bundle = scratch.path() / "troupe";
    pack_with({program_root() / "share/troupe/make-portable", program_root(), bundle});
  }
  pack_with({"tar", "-cf", file, "-C", bundle, "./bin", "./lib"});
  archive_ = read_file(file, SIZE_MAX);
  return archive_;
}

}  // namespace troupe
