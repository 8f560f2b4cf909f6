#pragma once

#include <chrono>

namespace troupe {

// Policies are told the time and never read it, so that tests and the simulator can supply their own.
using Instant = std::chrono::steady_clock::time_point;
using Milliseconds = std::chrono::milliseconds;
using Seconds = std::chrono::duration<double>;

}  // namespace troupe
