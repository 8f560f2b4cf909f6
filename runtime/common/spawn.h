#pragma once

#include <array>
#include <string>
#include <vector>

namespace troupe {

// Starts a process and returns its id. `streams` become its stdin, stdout and stderr, and it inherits no
// other descriptor and no signal settings. `flags` are posix_spawn's.
int spawn(const std::vector<std::string>& command, const std::array<int, 3>& streams, short flags);

}  // namespace troupe
