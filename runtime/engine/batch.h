#pragma once

#include <vector>

#include "runtime/engine/state_keeper.h"
#include "runtime/engine/wait_queue.h"

namespace troupe {

// Which requests hold pages. Every move between the queue and the batch, and so every page that a request
// takes or gives back, goes through here.
class Batch {
 public:
  Batch(Pool& pool, AdapterTable& adapters, WaitQueue& queue, bool prefix_cache)
      : pool_(pool),
        adapters_(adapters),
        queue_(queue),
        prefix_cache_(prefix_cache),
        states_(pool, prefix_cache) {}

  // Oldest first.
  const std::vector<Sequence*>& running() const { return running_; }

  // Reserves the adapter's pages and the KV of all known tokens together, or else nothing. A cache group with
  // a window needs only the window's pages.
  bool try_admit(Sequence& sequence);
  // Gives a running request the pages for its next tokens, as far as they are available.
  bool try_grow(Sequence& sequence);
  // The same for a draft, from what the pool can spare. Returns how many of its tokens have pages.
  int grow_by(Sequence& sequence, int tokens);
  // Offers the pages that the first `computed` tokens fill to the prefix cache, and lets go of those that
  // have left their windows.
  void advance(Sequence& sequence, int computed);
  void take_back_state(Sequence& sequence, const StatePages& left, int position) {
    states_.take_back(sequence, left, position);
  }
  // Back to the queue; its KV will be found in the prefix cache or computed again. No step may refer to it.
  void preempt(Sequence& sequence);
  // Out of the batch, with its pages still held.
  void remove(Sequence& sequence);
  void release(Sequence& sequence);

 private:
  struct CachedPages {
    int usable = 0;
    int with_kv = 0;  // whether or not there is a snapshot of the recurrent state
  };

  CachedPages cached_pages(Sequence& sequence) const;
  // Pages to leave available, so that each running request can grow by one in each cache group.
  int headroom(const Sequence& sequence) const {
    return static_cast<int>(running_.size()) * sequence.layout.groups();
  }
  void release_tables(Sequence& sequence);

  Pool& pool_;
  AdapterTable& adapters_;
  WaitQueue& queue_;
  bool prefix_cache_;
  StateKeeper states_;
  std::vector<Sequence*> running_;
};

}  // namespace troupe
