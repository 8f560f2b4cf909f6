#pragma once

#include <vector>

#include "runtime/engine/sequence.h"

namespace troupe {

// A request's part in one step.
struct Work {
  Sequence* sequence = nullptr;
  int first_position = 0;
  int tokens = 0;

  int first_sample = 0;  // in the plan
  int samples = 0;
  int masked_vocab = 0;   // of its last sample, if that has a mask
  StatePages left_state;  // that the step reads, if it writes another
};

// The most that the sequence can do next within `budget`, which it then lessens. `tokens` may be 0.
Work take_work(Sequence& sequence, kernels::StepLimits& budget);

// Groups the work by adapter, notes each part's samples, and marks the sequences' tokens as launched.
kernels::StepPlan make_plan(std::vector<Work>& work, const Pool& pool, int base_vocab);

// The masks that such a plan awaits, in the order of the work. No token of its sequences is on the device. A
// sequence whose guide misses the deadline loses its last token's work, so that it holds up no other.
std::vector<kernels::MaskWord> masks_for(std::vector<Work>& work,
                                         std::chrono::steady_clock::time_point deadline);

}  // namespace troupe
