#include "runtime/engine/batch.h"

namespace troupe {

using kernels::kPageTokens;

bool Batch::try_admit(Sequence& sequence) {
  AdapterEntry* adapter = sequence.adapter;
  const bool placed = adapter != nullptr && adapter->in_pool();
  if (placed) pool_.pin(adapter->content);
  hold_cached_prefix(sequence);

  const int cached = static_cast<int>(sequence.pages.size());
  const int new_pages = pages_for(std::min(sequence.known(), sequence.end - 1)) - cached;
  const int adapter_pages = adapter != nullptr && !placed ? adapter->pages : 0;
  // Room for each running request to grow, or the newcomer would soon be preempted.
  const int headroom = static_cast<int>(running_.size());
  if (new_pages + adapter_pages + headroom > pool_.available()) {
    pool_.release(std::exchange(sequence.pages, {}));
    if (placed) pool_.unpin(adapter->content);
    return false;
  }

  if (adapter != nullptr && !placed) {
    adapters_.start_copy(*adapter);
    pool_.pin(adapter->content);
  }
  for (int i = 0; i < new_pages; ++i) sequence.pages.push_back(pool_.take_page());
  sequence.launched = cached * kPageTokens;
  sequence.published_pages = cached;
  sequence.state = Sequence::State::running;
  queue_.update(sequence);
  running_.insert(std::ranges::upper_bound(running_, sequence.arrival, {}, &Sequence::arrival), &sequence);
  return true;
}

bool Batch::try_grow(Sequence& sequence) {
  if (pages_for(sequence.launched + sequence.uncomputed()) <= std::ssize(sequence.pages)) return true;
  if (pool_.available() == 0) return false;
  sequence.pages.push_back(pool_.take_page());
  return true;
}

void Batch::publish(Sequence& sequence, int computed) {
  if (!prefix_cache_) return;
  for (int& page = sequence.published_pages; page < computed / kPageTokens; ++page) {
    const AdapterEntry* adapter = sequence.adapter_at((page + 1) * kPageTokens - 1);
    pool_.publish_prefix(sequence.pages[page], sequence.prefix_key(page),
                         adapter != nullptr ? adapter->content : "");
  }
}

void Batch::preempt(Sequence& sequence) {
  remove(sequence);
  release(sequence);
  sequence.state = Sequence::State::waiting;
  queue_.update(sequence);
}

void Batch::remove(Sequence& sequence) { std::erase(running_, &sequence); }

void Batch::release(Sequence& sequence) {
  pool_.release(std::exchange(sequence.pages, {}));
  sequence.launched = 0;
  if (sequence.adapter != nullptr) pool_.unpin(sequence.adapter->content);
}

void Batch::hold_cached_prefix(Sequence& sequence) {
  if (!prefix_cache_) return;
  // The token before the next one to deliver must be computed, for its logits.
  for (int page = 0; page < (sequence.next_to_deliver - 1) / kPageTokens; ++page) {
    const std::optional<PageId> found = pool_.hold_prefix(sequence.prefix_key(page));
    if (!found) return;
    sequence.pages.push_back(*found);
  }
}

}  // namespace troupe
