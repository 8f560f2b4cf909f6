#pragma once

#include "runtime/engine/sequence.h"

namespace troupe {

// The pages of sequences' recurrent states, and the snapshots of them in the prefix cache.
//
// A step usually updates a state in place. Given spare pages it writes those, and the state that it read is
// left over as a snapshot, with no copy. Snapshots are taken between pages of KV:
//   - at the turn point, just short of the prompt's end, for the same prompt and for a chat's next turn;
//   - at the branch point, up to which another prompt was the same;
//   - at each page of the answer, in place of the one before.
class StateKeeper {
 public:
  StateKeeper(Pool& pool, bool prefix_cache) : pool_(pool), prefix_cache_(prefix_cache) {}

  // Whether the state after so many pages of tokens is cached. Always true with no recurrent layers.
  bool has_snapshot(Sequence& sequence, int pages) const;
  // Holds that snapshot, if `pages` is not 0, and returns how many pages begin() will take.
  int hold_snapshot(Sequence& sequence, int pages);
  // `pages_with_kv` is how far the prefix cache would have reached with no recurrent layers.
  void begin(Sequence& sequence, int pages_with_kv);
  // Gives it spare pages, if its next step needs them, or can use them and leave `headroom`.
  bool try_prepare(Sequence& sequence, int headroom);
  // Takes what a collected step has left over. `position` is how many tokens it stands for; 0: none.
  void take_back(Sequence& sequence, const StatePages& left, int position);
  void release(Sequence& sequence);

 private:
  std::vector<PageId> take_pages(const Sequence& sequence);

  Pool& pool_;
  bool prefix_cache_;
};

}  // namespace troupe
