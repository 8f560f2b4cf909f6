#pragma once

// Other machines, through the user's own ssh.

#include <mutex>
#include <string>
#include <vector>

#include "cluster/host/process.h"
#include "cluster/host/records.h"

namespace troupe {

std::vector<std::string> ssh_command(const std::vector<std::string>& options, const std::string& destination);
std::vector<std::string> ssh_command(const std::vector<std::string>& options, const NodeConfig& node);

// As one word for the shell at the far end.
std::string shell_quoted(const std::string& text);

// Returns the last line that the script printed. Throws if it fails.
std::string run_remotely(std::vector<std::string> ssh, const std::string& script, std::string_view input = {},
                         Deadline deadline = Deadline::max());

// Puts this very program on other machines. Any thread may use it.
class Installer {
 public:
  explicit Installer(std::filesystem::path scratch) : scratch_(std::move(scratch)) {}

  // Creates `state_dir`, which may be relative to the home folder, and copies the program if it isn't there.
  HostAccess prepare(const std::vector<std::string>& ssh, const std::string& state_dir);

 private:
  const std::string& folder_name();
  const std::string& archive();

  std::filesystem::path scratch_;
  std::mutex mutex_;
  std::string folder_name_;
  std::string archive_;
};

}  // namespace troupe
