#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "cluster/config/config.h"
#include "cluster/host/state_dir.h"

namespace troupe {

// Sends spdlog's default logger to stderr, as text or as one JSON object a line.
void start_logging(const std::string& source, const SharedConfig& settings);

void set_log_level(const SharedConfig& settings);

// For a process whose stderr is `file`: once that is large, renames it to `file`.1 and begins it anew.
void rotate_log(const std::filesystem::path& file);
// For a process that shares that file: goes on in the new one, if there is one.
void follow_rotated_log(const std::filesystem::path& file);

// Copies what the nodes of this machine log from now on to stderr, in whole lines.
class LogFollower {
 public:
  explicit LogFollower(StateDir state);
  void show_news();

 private:
  StateDir state_;
  std::map<std::string, uintmax_t> shown_;  // bytes of each node's log
};

}  // namespace troupe
