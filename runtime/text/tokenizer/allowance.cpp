#include "runtime/text/tokenizer/allowance.h"

#include <algorithm>

#include "runtime/common/error.h"

namespace troupe::tokenizer {
namespace {

constexpr std::chrono::microseconds kBaseTime = std::chrono::seconds(1);
constexpr std::chrono::microseconds kTimePerByte{5};
constexpr std::chrono::microseconds kMaxTime = std::chrono::seconds(10);
constexpr size_t kBaseSize = 4096;
constexpr size_t kMaxGrowth = 16;

}  // namespace

Allowance::Allowance(size_t input_bytes, size_t max_tokens)
    : max_size_(std::min(kBaseSize + kMaxGrowth * input_bytes, kMaxTextBytes)),
      max_tokens_(max_tokens),
      deadline_(std::min(kBaseTime + kTimePerByte * static_cast<int64_t>(input_bytes), kMaxTime)) {}

void Allowance::spend(size_t work) {
  if (!try_spend(work)) refuse("the tokenizer takes too long");
}

void Allowance::check_size(size_t size) const {
  if (size > max_size_) refuse("the tokenizer grows this text to over {} bytes", max_size_);
}

}  // namespace troupe::tokenizer
