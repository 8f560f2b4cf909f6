#include "runtime/common/spawn.h"

#include <spawn.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

#include "runtime/common/error.h"

namespace troupe {

int spawn(const std::vector<std::string>& command, const std::array<int, 3>& streams, short flags) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int number = 0; number < 3; ++number)
    posix_spawn_file_actions_adddup2(&actions, streams[number], number);
  posix_spawn_file_actions_addclosefrom_np(&actions, 3);

  sigset_t signals;
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes, flags | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  int pid = 0;
  const int error = posix_spawnp(&pid, arguments[0], &actions, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error) fail(ErrorKind::unavailable, "cannot run {}: {}", command[0], std::strerror(error));
  return pid;
}

}  // namespace troupe
