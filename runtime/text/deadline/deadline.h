#pragma once

#include <chrono>
#include <cstddef>

namespace troupe {

// A limit on this thread's processor time, which a busy machine doesn't use up. Cheap enough for inner loops.
class CpuDeadline {
 public:
  explicit CpuDeadline(std::chrono::nanoseconds time);

  // `work` is roughly the bytes or steps since the last call.
  bool has_passed(size_t work) { return (unchecked_work_ += work) >= kWorkBetweenChecks && check_clocks(); }

 private:
  static constexpr size_t kWorkBetweenChecks = 32;
  bool check_clocks();

  std::chrono::nanoseconds deadline_;
  // The thread's clock costs a system call, and can't reach the deadline before the wall clock reaches this.
  std::chrono::nanoseconds earliest_;
  size_t unchecked_work_ = 0;
};

}  // namespace troupe
