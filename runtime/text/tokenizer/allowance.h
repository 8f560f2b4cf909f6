#pragma once

#include <cstddef>

#include "runtime/text/deadline/deadline.h"

namespace troupe::tokenizer {

inline constexpr size_t kMaxTextBytes = 32 << 20;  // before and after each step
inline constexpr size_t kMaxTextTokens = 8 << 20;

// Ends an encoding as soon as it is certain to give more tokens than the caller can use.
struct TooManyTokens {};

// What reading a file or encoding a text may cost. An adapter's tokenizer is untrusted: its regexes can take
// exponential time, its replacements can grow a text without bound, and its tokens' hashes can collide.
class Allowance {
 public:
  explicit Allowance(size_t input_bytes, size_t max_tokens = kMaxTextTokens);

  // Reports roughly how many bytes were looked at. False once the time is up.
  bool try_spend(size_t work) { return !deadline_.has_passed(work); }
  void spend(size_t work);
  // Refuses a text, or a list of tokens, that has grown too much.
  void check_size(size_t size) const;
  void check_tokens(size_t at_least) const {
    if (at_least > max_tokens_) throw TooManyTokens();
  }

 private:
  size_t max_size_;
  size_t max_tokens_;
  CpuDeadline deadline_;
};

}  // namespace troupe::tokenizer
