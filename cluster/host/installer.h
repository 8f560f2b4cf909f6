#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "cluster/host/records.h"

namespace troupe {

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
