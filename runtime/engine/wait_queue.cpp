#include "runtime/engine/wait_queue.h"

#include <limits>

namespace troupe {
namespace {

using State = Sequence::State;

WaitQueue::Turns::Place place_of(const Sequence& sequence, State state) {
  return {state == State::running ? std::numeric_limits<int64_t>::min() : sequence.request.priority,
          sequence.arrival};
}

}  // namespace

void WaitQueue::update(Sequence& sequence) {
  const State was = sequence.queued_as;
  // A request that only decodes leaves the queue, since decodes need no turn.
  const bool decodes =
      sequence.state == State::running && was != State::waiting && sequence.uncomputed() <= 1;
  const State now = sequence.queued_as = decodes ? State::ended : sequence.state;

  const int joined = (now == State::waiting ? 1 : 0) - (was == State::waiting ? 1 : 0);
  size_ += joined;
  tokens_ += int64_t{joined} * sequence.known();
  // Added before it is removed, since a tenant whose line is empty loses the credit that it has.
  if (now != State::ended)
    turns_.add(sequence.share, place_of(sequence, now), &sequence,
               std::min(sequence.uncomputed(), step_tokens_));
  if (was != State::ended && was != now) turns_.remove(sequence.share, place_of(sequence, was));
}

void WaitQueue::charge(const Sequence& sequence, int tokens) {
  // The tenant may keep credit for the rest of a step, since its turn may have come when the step's budget
  // was nearly spent, or the batch was full.
  if (sequence.queued()) return turns_.serve(sequence.share, tokens, step_tokens_ - tokens);
  turns_.charge(sequence.share, tokens);
}

}  // namespace troupe
