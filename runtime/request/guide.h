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
  // True once the next token's mask and the draft are ready, or the grammar has failed. False if the deadline
  // passes first.
  virtual bool wait(std::chrono::steady_clock::time_point deadline) = 0;

  // Call these two only after wait() has returned true.
  virtual std::vector<kernels::TokenId> draft() = 0;
  // Sets `mask` for the token that follows the first `drafted` of the draft. Returns whether the answer may
  // end there; the caller then adds the stop tokens. Throws an Error if the grammar has failed.
  virtual bool fill(int drafted, std::span<kernels::MaskWord> mask) = 0;
};

}  // namespace troupe
