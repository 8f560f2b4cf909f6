#pragma once

#include <vector>

#include "runtime/engine/sequence.h"

namespace troupe {

// A request's part in one step.
struct Work {
  Sequence* sequence = nullptr;
  int first_position = 0;
  int tokens = 0;  // without the draft's
  Draft draft;

  int first_sample = 0;  // among the step's results
  int samples = 0;
  int masked_rows = 0;    // so many of the samples that choose a token have a mask, from the first on
  int vocab = 0;          // the vocabulary that those masks cover
  StatePages left_state;  // the recurrent state that the step reads, if it writes other pages

  // How many of the sequence's tokens are computed, once `results` of this step's results count. A recurrent
  // state does not advance over a draft, so with one the accepted tokens must be computed again.
  int computed_with(size_t results) const {
    const bool keeps_accepted = draft.size() > 0 && sequence->layout.state_pages == 0;
    return first_position + tokens + (keeps_accepted ? static_cast<int>(results) - 1 : 0);
  }
};

// The most that the sequence can do next, which is subtracted from `budget`. The result may have no tokens.
Work take_work(Sequence& sequence, kernels::StepLimits& budget);

// Groups the work by adapter, notes each part's samples, and marks the sequences' tokens as launched.
kernels::StepPlan make_plan(std::vector<Work>& work, const Pool& pool, int base_vocab);

// The masks that such a plan awaits, in the order of the work. All earlier steps must have been read. If a
// guide misses the deadline, its sequence's last token is taken back, so that it holds up no other.
std::vector<kernels::MaskWord> masks_for(std::vector<Work>& work,
                                         std::chrono::steady_clock::time_point deadline);

}  // namespace troupe
