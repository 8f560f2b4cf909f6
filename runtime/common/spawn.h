#pragma once

#include <array>
#include <string>
#include <vector>

namespace troupe {

// `streams` become its stdin, stdout and stderr. It inherits nothing else. `flags` are posix_spawn's.
int spawn(const std::vector<std::string>& command, const std::array<int, 3>& streams, short flags);

}  // namespace troupe
