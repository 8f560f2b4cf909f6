#pragma once

#include <chrono>
#include <span>

#include "kernels/step.h"

namespace troupe {

// Follows one answer through its grammar. It works elsewhere, so no call but wait() takes long.
class Guide {
 public:
  virtual ~Guide() = default;
  // The answer has gone on by these tokens. The first call, which may have none, sets it to work.
  virtual void advance(std::span<const kernels::TokenId> tokens) = 0;
  // Whether the next token's mask is known by the deadline, or that there will be none.
  virtual bool wait(std::chrono::steady_clock::time_point deadline) = 0;
  // After that: sets `mask`, in which no stop token is allowed yet, and returns whether the answer may end.
  // Throws an Error if the grammar has failed.
  virtual bool fill(std::span<kernels::MaskWord> mask) = 0;
};

}  // namespace troupe
