#include "runtime/engine/state_keeper.h"

namespace troupe {
namespace {

using kernels::kPageTokens;

// The turn point lies at least this far before the prompt's end. A chat template may end a prompt with tokens
// that the next turn leaves out, such as an empty thought.
constexpr int kPassingTokens = 5;
// A snapshot at the branch point costs an extra step, so it must save at least this many pages.
constexpr int kLeastBranchPages = 4;

PrefixKey snapshot_key(Sequence& sequence, int pages) { return sequence.prefix_key(pages - 1, 0); }

// Changes bytes 2 to 4 of the key, since bytes 0 and 1 tell the cache groups apart.
PrefixKey key_of_page(PrefixKey snapshot, int index) {
  for (int byte = 0; byte < 3; ++byte) snapshot[2 + byte] ^= (index + 1) >> 8 * byte;
  return snapshot;
}

}  // namespace

bool StateKeeper::has_snapshot(Sequence& sequence, int pages) const {
  for (int index = 0; index < sequence.layout.state_pages; ++index) {
    if (!pool_.has_prefix(key_of_page(snapshot_key(sequence, pages), index))) return false;
  }
  return true;
}

int StateKeeper::hold_snapshot(Sequence& sequence, int pages) {
  const int size = sequence.layout.state_pages;
  if (size == 0) return 0;
  if (pages == 0) return sequence.request.guide ? 2 * size : size;
  sequence.state_pages.shared = true;
  for (int index = 0; index < size; ++index)
    sequence.state_pages.pages.push_back(
        *pool_.hold_prefix(key_of_page(snapshot_key(sequence, pages), index)));
  return size;
}

void StateKeeper::begin(Sequence& sequence, int pages_with_kv) {
  if (sequence.layout.state_pages == 0) return;
  if (!sequence.state_pages.shared) sequence.state_pages.pages = take_pages(sequence);
  if (sequence.state_pages.shared || sequence.request.guide) sequence.spare_state = take_pages(sequence);
  if (!prefix_cache_) return;
  sequence.turn_point =
      std::max(sequence.request.prompt_length - kPassingTokens, 0) / kPageTokens * kPageTokens;
  const bool branches = pages_with_kv >= sequence.launched / kPageTokens + kLeastBranchPages;
  sequence.branch_point = branches ? pages_with_kv * kPageTokens : 0;
}

bool StateKeeper::try_prepare(Sequence& sequence, int headroom) {
  const int size = sequence.layout.state_pages;
  if (size == 0 || sequence.uncomputed() <= 0 || !sequence.spare_state.empty()) return true;
  const bool must = sequence.must_move_state();
  if (!must && !sequence.wants_snapshot(sequence.launched)) return true;
  if (pool_.available() < size + (must ? 0 : headroom)) return !must;
  sequence.spare_state = take_pages(sequence);
  return true;
}

void StateKeeper::take_back(Sequence& sequence, const StatePages& left, int position) {
  if (left.pages.empty()) return;
  // A request that has ended may have left its last tokens unread, and a snapshot's key needs them all.
  if (!left.shared && sequence.wants_snapshot(position) &&
      position <= sequence.published_pages * kPageTokens) {
    const PrefixKey key = snapshot_key(sequence, position / kPageTokens);
    const AdapterEntry* adapter = sequence.adapter_at(position - 1);
    const bool passing = position != sequence.branch_point && position != sequence.turn_point;
    for (int index = 0; index < std::ssize(left.pages); ++index) {
      if (passing && sequence.latest_snapshot)
        pool_.drop_prefix(key_of_page(*sequence.latest_snapshot, index));
      pool_.publish_prefix(left.pages[index], key_of_page(key, index),
                           adapter != nullptr ? adapter->content : "");
    }
    if (passing) sequence.latest_snapshot = key;
  } else if (!left.shared && sequence.request.guide && sequence.spare_state.empty()) {
    sequence.spare_state = left.pages;
    return;
  }
  pool_.release(left.pages);
}

void StateKeeper::release(Sequence& sequence) {
  pool_.release(std::exchange(sequence.state_pages, {}).pages);
  pool_.release(std::exchange(sequence.spare_state, {}));
}

std::vector<PageId> StateKeeper::take_pages(const Sequence& sequence) {
  std::vector<PageId> pages(sequence.layout.state_pages);
  std::ranges::generate(pages, [&] { return pool_.take_page(); });
  return pages;
}

}  // namespace troupe
