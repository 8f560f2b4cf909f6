#pragma once

#include <chrono>
#include <cstddef>

namespace troupe::tokenizer {

// What encoding a text may cost. An adapter's tokenizer is untrusted: its regexes can take exponential time,
// and its replacements can grow a text without bound.
class Allowance {
 public:
  explicit Allowance(size_t text_bytes);

  // Reports roughly how many bytes were looked at. False once the time is up.
  bool try_spend(size_t work) { return (unchecked_work_ += work) < kWorkBetweenChecks || has_time(); }
  void spend(size_t work);
  // Refuses a text, or a list of tokens, that has grown too much.
  void check_size(size_t size) const;

 private:
  static constexpr size_t kWorkBetweenChecks = 1 << 14;
  bool has_time();

  size_t max_size_;
  std::chrono::nanoseconds
      deadline_;  // on this thread's processor clock, which a busy machine doesn't advance
  size_t unchecked_work_ = 0;
};

}  // namespace troupe::tokenizer
