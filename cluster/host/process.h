#pragma once

// Processes and signals. No command passes through a shell.

#include <atomic>
#include <chrono>
#include <filesystem>
#include <string>
#include <vector>

#include "runtime/store/disk.h"

namespace troupe {

using Deadline = std::chrono::steady_clock::time_point;

inline Deadline from_now(std::chrono::milliseconds wait) { return std::chrono::steady_clock::now() + wait; }
inline bool has_passed(Deadline deadline) { return std::chrono::steady_clock::now() >= deadline; }

// From now on SIGINT, SIGTERM and SIGHUP set the flag below instead of ending the process.
void catch_stop_signals();
std::atomic<bool>& stop_requested();
void throw_if_stop_requested();
// Sleeps, but not past a signal.
void nap(std::chrono::milliseconds time);

const std::filesystem::path& this_program();

// Opens a log for appending.
Descriptor open_log(const std::filesystem::path& file);

// Starts a process in a session of its own, which writes to `log`. Returns its id.
int spawn_daemon(const std::vector<std::string>& command, const std::filesystem::path& log);

struct CommandResult {
  std::string failure;  // how it ended; empty if with status 0
  std::string output;

  // A login or a library may have printed others before it.
  std::string last_line() const;
};

// Runs a command to its end. Its stderr is this process's. Throws if a stop is requested meanwhile.
CommandResult run_command(const std::vector<std::string>& command, std::string_view input = {},
                          Deadline deadline = Deadline::max());

// Of a status from waitpid, such as "was killed by signal 9 (Killed)".
std::string describe_exit(int status);

// Whether the process has ended. Reaps it if it is a child.
bool has_ended(int pid);

}  // namespace troupe
