#pragma once

#include <algorithm>
#include <utility>

#include "cluster/host/process.h"

namespace troupe {

// When to start a process again. The wait doubles for as long as it keeps failing soon after its start.
class RestartDelay {
 public:
  bool is_over() const { return has_passed(next_start_); }
  void started() { healthy_from_ = from_now(kHealthyLife); }

  // Returns the wait.
  std::chrono::milliseconds failed() {
    if (has_passed(healthy_from_)) delay_ = kFirst;
    next_start_ = from_now(delay_);
    return std::exchange(delay_, std::min(2 * delay_, kLongest));
  }

 private:
  static constexpr std::chrono::milliseconds kFirst{200};
  static constexpr std::chrono::milliseconds kLongest{30'000};
  static constexpr std::chrono::seconds kHealthyLife{10};

  Deadline healthy_from_;
  Deadline next_start_;
  std::chrono::milliseconds delay_ = kFirst;
};

}  // namespace troupe
