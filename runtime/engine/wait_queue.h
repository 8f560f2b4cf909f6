#pragma once

#include "runtime/engine/sequence.h"
#include "runtime/policy/fair_queue.h"

namespace troupe {

// The requests that need a turn to go on: those that wait, and those of the batch whose prompts are not yet
// computed. A tenant's go in this order: those of the batch, the lowest priority number, the oldest.
class WaitQueue {
 public:
  using Turns = FairQueue<Sequence*>;

  explicit WaitQueue(int step_tokens) : step_tokens_(step_tokens) {}

  Turns::Walk walk() { return turns_.walk(); }
  // For fetching adapters, where short prompts must not count for less.
  Turns::Walk walk_by_count() { return turns_.walk(/*by_count=*/true); }
  // How many requests wait for a place in the batch, and their tokens.
  int size() const { return size_; }
  int64_t tokens() const { return tokens_; }

  // Call it when a request arrives, changes state, or has had a turn.
  void update(Sequence& sequence);
  // Counts a request's part in a step.
  void charge(const Sequence& sequence, int tokens);
  void forgive() { turns_.forgive(); }

 private:
  const int step_tokens_;
  Turns turns_;
  int size_ = 0;
  int64_t tokens_ = 0;
};

}  // namespace troupe
