#pragma once

#include <vector>

#include "runtime/engine/batch.h"
#include "runtime/engine/planning.h"

namespace troupe {

// Gives a step's decoding requests their drafts. A request's draft is guessed when its last token is read,
// and is cut to length when the next step's other rows are known.
class Speculator {
 public:
  Speculator(StepCosts costs, kernels::StepLimits limits, int vocab, int long_rope_after, bool prefix_cache);

  // After a step has added to the sequence's answer. Returns what to ask of its guide.
  Lookahead guess(Sequence& sequence);
  // Before a step is planned, for a sequence whose guide may have a draft.
  static void await_draft(Sequence& sequence, std::chrono::steady_clock::time_point deadline, bool alone);
  // Whether the step in flight must be read before another is planned. A draft can only follow a token that
  // has been read.
  static bool needs_its_token(const Sequence& sequence);
  // `may_draft` says that no step is in flight. `budget` is what `work` has left over.
  void add_drafts(std::vector<Work>& work, const kernels::StepLimits& budget, bool may_draft, Batch& batch);

  void remember(const Sequence& sequence);
  void forget(const std::string& adapter) { memory_.forget(adapter); }

 private:
  int most_for(const Sequence& sequence) const;
  void drop_unfit_tokens(const Sequence& sequence, Draft& draft) const;

  bool enabled_;
  DraftLengths lengths_;
  kernels::StepLimits limits_;
  int vocab_;
  int long_rope_after_;
  bool prefix_cache_;
  AnswerMemory memory_;
  StepLoad next_load_;  // judged by the last step
};

}  // namespace troupe
