#include "runtime/text/deadline/deadline.h"

#include <ctime>

namespace troupe {
namespace {

std::chrono::nanoseconds read_clock(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

CpuDeadline::CpuDeadline(std::chrono::nanoseconds time)
    : deadline_(read_clock(CLOCK_THREAD_CPUTIME_ID) + time),
      earliest_(read_clock(CLOCK_MONOTONIC_COARSE) + time) {}

bool CpuDeadline::check_clocks() {
  unchecked_work_ = 0;
  const std::chrono::nanoseconds now = read_clock(CLOCK_MONOTONIC_COARSE);
  if (now < earliest_) return false;
  earliest_ = now + (deadline_ - read_clock(CLOCK_THREAD_CPUTIME_ID));
  return earliest_ <= now;
}

}  // namespace troupe
