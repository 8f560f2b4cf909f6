#pragma once

#include <chrono>
#include <span>
#include <vector>

#include "kernels/step.h"

namespace troupe {

// Asks a guide for a draft: as much of the proposal as the grammar allows, and then what the grammar forces.
struct Lookahead {
  std::vector<kernels::TokenId> proposal;
  int most = 0;
};

// Follows one answer through its grammar. It works elsewhere, so no call but wait() takes long.
class Guide {
 public:
  virtual ~Guide() = default;
  // The answer has gone on by these tokens. The first call, which may have none, sets it to work.
  virtual void advance(std::span<const kernels::TokenId> tokens, const Lookahead& ahead) = 0;
  // Whether the next token's mask and the draft are known by the deadline, or that there will be none.
  virtual bool wait(std::chrono::steady_clock::time_point deadline) = 0;

  // Call these two only after wait() has returned true.
  virtual std::vector<kernels::TokenId> draft() = 0;
  // Sets `mask` for the token after so many of the draft's, and returns whether the answer may end there. No
  // stop token is allowed in it yet. Throws an Error if the grammar has failed.
  virtual bool fill(int drafted, std::span<kernels::MaskWord> mask) = 0;
};

}  // namespace troupe
