#include "runtime/text/tokenizer/allowance.h"

#include <ctime>

#include "runtime/common/error.h"

namespace troupe::tokenizer {
namespace {

constexpr std::chrono::seconds kBaseTime{1};
constexpr std::chrono::microseconds kTimePerByte{5};
constexpr size_t kBaseSize = 4096;
constexpr size_t kMaxGrowth = 16;

std::chrono::nanoseconds thread_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

Allowance::Allowance(size_t text_bytes)
    : max_size_(kBaseSize + kMaxGrowth * text_bytes),
      deadline_(thread_time() + kBaseTime + kTimePerByte * static_cast<int64_t>(text_bytes)) {}

bool Allowance::has_time() {
  if (thread_time() > deadline_) return false;
  unchecked_work_ = 0;
  return true;
}

void Allowance::spend(size_t work) {
  if (!try_spend(work)) refuse("the tokenizer takes too long on this text");
}

void Allowance::check_size(size_t size) const {
  if (size > max_size_) refuse("the tokenizer grows this text to over {} times its size", kMaxGrowth);
}

}  // namespace troupe::tokenizer
