#pragma once

#include <algorithm>
#include <limits>
#include <optional>
#include <vector>

#include "runtime/drafts/drafter.h"
#include "runtime/engine/adapter_table.h"
#include "runtime/engine/cache_layout.h"
#include "runtime/engine/token_history.h"
#include "runtime/policy/share.h"

namespace troupe {

// A sequence's pages in one cache group.
struct PageTable {
  int skipped = 0;  // that have left the window
  std::vector<PageId> pages;

  int end() const { return skipped + static_cast<int>(pages.size()); }
};

struct StatePages {
  std::vector<PageId> pages;
  bool shared = false;  // they are a snapshot in the prefix cache, and so are never written
};

// A request inside the engine. The token at position p is computed to choose or score the one at p + 1.
struct Sequence {
  enum class State {
    waiting,  // holds no page and no pin
    running,
    ended,  // holds its pages until no step in flight refers to them
  };

  Sequence(EngineRequest submitted, uint64_t arrival, int max_context, const CacheLayout& layout);

  int known() const { return static_cast<int>(request.tokens.size()); }
  // Counting a token that is chosen but still on the device.
  int length() const { return known() + (pending_row ? 1 : 0); }
  // Tokens that could be launched now. The last of all is never computed.
  int uncomputed() const { return std::min(length(), end - 1) - launched; }
  bool pools() const { return request.output != Output::tokens; }
  bool queued() const { return queued_as != State::ended; }
  bool scores(int position) const { return position >= next_to_deliver && position < request.prompt_length; }
  // The adapter that applies to the token at `position`, or null.
  const AdapterEntry* adapter_at(int position) const { return position >= adapter_start ? adapter : nullptr; }

  // Whether the next step must write its recurrent state to other pages: it must change neither a snapshot,
  // nor a state that a late mask may send it back to.
  bool must_move_state() const { return state_pages.shared || (request.guide && launched + 1 == length()); }
  bool wants_snapshot(int position) const {
    return position > 0 && position % kernels::kPageTokens == 0 &&
           (position == branch_point || position >= turn_point);
  }

  // Call once the adapter is at hand.
  void find_adapter_start();
  void use_long_rope(bool wanted);
  // The page's key in the prefix cache. All its tokens must be known.
  PrefixKey prefix_key(int page, int group);

  EngineRequest request;  // `tokens` grows
  const CacheLayout& layout;
  Share share;
  uint64_t arrival;
  int end;              // the length at which it is complete; scores or a vector count as a token
  int next_to_deliver;  // a position
  TokenHistory history;
  State state = State::waiting;
  State queued_as = State::ended;  // the state that the WaitQueue knows; ended: it is not in there

  AdapterEntry* adapter = nullptr;
  int adapter_start = 0;
  bool long_rope = false;
  bool checked = false;              // against its adapter's vocabulary and size
  std::optional<int> cached_tokens;  // at its first admission
  std::vector<PageTable> tables;     // by cache group, while it holds pages
  int launched = 0;                  // tokens whose KV is there, or will be before the next step runs
  int published_pages = 0;
  int steps_in_flight = 0;
  std::optional<int> pending_row;  // the last step's sample that chooses its next token, until that is read
  std::optional<Error> dead_end;   // why that step's mask allows no token
  bool mask_is_late = false;       // it sits out the steps until its guide is ready

  // Speculator explains these.
  std::unique_ptr<Drafter> drafter;
  Draft draft;               // for its next step
  bool looks_ahead = false;  // that step waits for its guide before it is planned
  bool verifying = false;    // its step in flight has a draft

  // With recurrent layers. StateKeeper explains them.
  StatePages state_pages;
  std::vector<PageId> spare_state;
  int branch_point = 0;
  int turn_point = std::numeric_limits<int>::max();
  std::optional<PrefixKey> latest_snapshot;

 private:
  std::vector<PrefixKey> prefix_keys_;
};

}  // namespace troupe
