#pragma once

// The meaning of the back ends' operations, as plain loops over doubles.

#include <vector>

#include "tests/kernels/plain_model.h"
#include "tests/kernels/subject.h"

namespace troupe::kernels::conformance {

using Values = std::vector<double>;

struct Sequence {
  std::vector<TokenId> tokens;
  const PlainAdapter* adapter = nullptr;
  bool long_rope = false;
};

// The logits after each token.
std::vector<Values> oracle_logits(const PlainModel& model, const Sequence& sequence, Rounding rounding);

double activated(Activation function, double x);
Values log_softmax(Values logits);

// The chance of each token. `history` is complete: no input is left to count.
Values oracle_distribution(Values logits, const Sampling& sampling,
                           const std::vector<TokenAdjustment>& history);

struct Draw {
  TokenId token = 0;
  double margin = 0;  // over the runner-up, in logits
};

// The choice by the rule in kernels/random.h.
Draw oracle_draw(const Values& distribution, uint64_t seed, int position);

}  // namespace troupe::kernels::conformance
