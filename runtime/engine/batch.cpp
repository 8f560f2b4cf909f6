#include "runtime/engine/batch.h"

namespace troupe {

using kernels::kPageTokens;

namespace {

// How many more pages a group needs for the first `tokens`.
int lacking(const Sequence& sequence, int group, int tokens) {
  const PageTable& table = sequence.tables[group];
  return std::min(pages_for(tokens), table.skipped + sequence.layout.most_pages(group)) - table.end();
}

}  // namespace

bool Batch::try_admit(Sequence& sequence) {
  AdapterEntry* adapter = sequence.adapter;
  const bool placed = adapter != nullptr && adapter->in_pool();
  if (placed) pool_.pin(adapter->content);
  const int groups = sequence.layout.groups();
  const auto [cached, with_kv] = cached_pages(sequence);
  const int tokens = std::min(sequence.known(), sequence.end - 1);
  int64_t new_pages = states_.hold_snapshot(sequence, cached);
  for (int group = 0; group < groups; ++group) {
    PageTable& table =
        sequence.tables.emplace_back(PageTable{sequence.layout.first_page(group, cached * kPageTokens)});
    while (table.end() < cached)
      table.pages.push_back(*pool_.hold_prefix(sequence.prefix_key(table.end(), group)));
    new_pages += lacking(sequence, group, tokens);
  }
  const int adapter_pages = adapter != nullptr && !placed ? adapter->pages : 0;
  // Without the headroom the newcomer would soon be preempted.
  if (new_pages + adapter_pages + headroom(sequence) > pool_.available()) {
    release_tables(sequence);
    if (placed) pool_.unpin(adapter->content);
    return false;
  }

  if (adapter != nullptr && !placed) {
    adapters_.start_copy(*adapter);
    pool_.pin(adapter->content);
  }
  for (int group = 0; group < groups; ++group) {
    while (lacking(sequence, group, tokens) > 0) sequence.tables[group].pages.push_back(pool_.take_page());
  }
  sequence.launched = cached * kPageTokens;
  sequence.published_pages = cached;
  states_.begin(sequence, with_kv);
  sequence.state = Sequence::State::running;
  queue_.update(sequence);
  running_.insert(std::ranges::upper_bound(running_, sequence.arrival, {}, &Sequence::arrival), &sequence);
  return true;
}

bool Batch::try_grow(Sequence& sequence) {
  for (int group = 0; group < sequence.layout.groups(); ++group) {
    while (lacking(sequence, group, sequence.launched + sequence.uncomputed()) > 0) {
      if (pool_.available() == 0) return false;
      sequence.tables[group].pages.push_back(pool_.take_page());
    }
  }
  return states_.try_prepare(sequence, headroom(sequence));
}

int Batch::grow_by(Sequence& sequence, int tokens) {
  for (int group = 0; group < sequence.layout.groups(); ++group) {
    PageTable& table = sequence.tables[group];
    while (lacking(sequence, group, sequence.known() + tokens) > 0 && pool_.available() > headroom(sequence))
      table.pages.push_back(pool_.take_page());
    tokens = std::min(tokens, table.end() * kPageTokens - sequence.known());
  }
  return tokens;
}

void Batch::advance(Sequence& sequence, int computed) {
  for (int group = 0; group < sequence.layout.groups(); ++group) {
    PageTable& table = sequence.tables[group];
    for (int page = sequence.published_pages; prefix_cache_ && page < computed / kPageTokens; ++page) {
      const AdapterEntry* adapter = sequence.adapter_at((page + 1) * kPageTokens - 1);
      pool_.publish_prefix(table.pages[page - table.skipped], sequence.prefix_key(page, group),
                           adapter != nullptr ? adapter->content : "");
    }
    const int left = sequence.layout.first_page(group, computed) - table.skipped;
    pool_.release(std::span(table.pages).first(left));
    table.pages.erase(table.pages.begin(), table.pages.begin() + left);
    table.skipped += left;
  }
  sequence.published_pages = computed / kPageTokens;
}

void Batch::preempt(Sequence& sequence) {
  remove(sequence);
  release(sequence);
  sequence.state = Sequence::State::waiting;
  queue_.update(sequence);
}

void Batch::remove(Sequence& sequence) { std::erase(running_, &sequence); }

void Batch::release(Sequence& sequence) {
  release_tables(sequence);
  sequence.launched = 0;
  sequence.draft = {};
  sequence.looks_ahead = false;
  if (sequence.adapter != nullptr) pool_.unpin(sequence.adapter->content);
}

void Batch::release_tables(Sequence& sequence) {
  for (const PageTable& table : std::exchange(sequence.tables, {})) pool_.release(table.pages);
  states_.release(sequence);
}

// The longest start of the sequence from which each group has all the pages that the next token attends to.
Batch::CachedPages Batch::cached_pages(Sequence& sequence) const {
  const CacheLayout& layout = sequence.layout;
  std::vector<int> there_from(layout.groups());
  CachedPages longest;
  // The token before the next one to deliver must be computed, for its logits.
  for (int page = 0; prefix_cache_ && page < (sequence.next_to_deliver - 1) / kPageTokens; ++page) {
    bool usable = true;
    for (int group = 0; group < layout.groups(); ++group) {
      if (!pool_.has_prefix(sequence.prefix_key(page, group))) {
        if (layout.windows[group] == 0) return longest;
        there_from[group] = page + 1;
      }
      usable &= there_from[group] <= layout.first_page(group, (page + 1) * kPageTokens);
    }
    if (usable) longest.with_kv = page + 1;
    if (usable && states_.has_snapshot(sequence, page + 1)) longest.usable = page + 1;
  }
  return longest;
}

}  // namespace troupe
