#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernels/step.h"

namespace troupe {

// A guess at how an answer goes on.
struct Proposal {
  std::vector<kernels::TokenId> tokens;
  int matched = 0;              // how many of the latest tokens the source matched; more is likelier
  std::optional<float> chance;  // of each token, from a source that knows it
};

// Guesses for one request. A wrong guess costs time, and changes no answer.
class DraftSource {
 public:
  virtual ~DraftSource() = default;
  // `tokens` is the prompt and the answer so far, and only ever grows.
  virtual Proposal propose(std::span<const kernels::TokenId> tokens, int most) = 0;
};

}  // namespace troupe
