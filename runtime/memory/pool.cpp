#include "runtime/memory/pool.h"

#include <algorithm>

#include "runtime/common/error.h"

namespace troupe {
namespace {

// A prefix that was never reused ages this many times faster. Most prompts never come again, while most
// adapters do, and so do prefixes that have come twice.
constexpr uint64_t kUnusedPrefixAgeing = 8;

// A collision only makes drop_adapter free some prefixes early.
size_t tag_of(const std::string& adapter) { return std::hash<std::string>()(adapter); }

}  // namespace

Pool::Pool(int pages, EvictionListener on_eviction) : size_(pages), on_eviction_(std::move(on_eviction)) {}

PoolUse Pool::use() const {
  return {free_pages(), held_pages_, static_cast<int>(unused_prefixes_.size() + reused_prefixes_.size()),
          adapter_pages_};
}

int Pool::available() const { return size_ - held_pages_ - pinned_pages_; }

void Pool::audit() const {
  std::vector<int> uses(kv_.size());
  PoolUse counted{.free = size_ - static_cast<int>(kv_.size())};
  for (const PageId page : free_) ++uses[page], ++counted.free;
  for (const auto& [name, adapter] : adapters_) {
    for (const PageId page : adapter.pages) ++uses[page], ++counted.adapter;
  }
  for (size_t page = 0; page < kv_.size(); ++page) {
    if (kv_[page].holders > 0 || kv_[page].key)
      ++uses[page], ++(kv_[page].holders > 0 ? counted.kv : counted.cached);
    if (uses[page] != 1) fail(ErrorKind::internal, "page {} of the pool has {} uses", page, uses[page]);
  }
  if (counted != use()) fail(ErrorKind::internal, "the pool's totals disagree with its pages");
}

PageId Pool::take_page() {
  const PageId page = allocate();
  kv_[page].holders = 1;
  ++held_pages_;
  return page;
}

std::optional<PageId> Pool::hold_prefix(const PrefixKey& key) {
  const auto found = prefixes_.find(key);
  if (found == prefixes_.end()) return std::nullopt;
  KvPage& page = kv_[found->second];
  if (page.holders++ == 0) {
    idle_list(page).erase(page.idle);
    ++held_pages_;
  }
  page.reused = true;
  return found->second;
}

void Pool::publish_prefix(PageId page, const PrefixKey& key, const std::string& adapter) {
  if (const auto other = prefixes_.find(key); other != prefixes_.end()) {
    if (kv_[other->second].holders > 0) return;  // this copy stays private
    // The request could not use the idle copy, as when a page of another cache group was gone. That copy
    // would soon be evicted, so the new one replaces it.
    evict_prefix(other->second);
  }
  prefixes_.emplace(key, page);
  kv_[page].key = key;
  kv_[page].adapter_tag = tag_of(adapter);
}

void Pool::drop_prefix(const PrefixKey& key) {
  const auto found = prefixes_.find(key);
  if (found != prefixes_.end() && kv_[found->second].holders == 0 && !kv_[found->second].reused)
    evict_prefix(found->second);
}

void Pool::release(std::span<const PageId> pages) {
  // The last page is evicted first, since it is of no use without those before it.
  for (auto id = pages.rbegin(); id != pages.rend(); ++id) {
    KvPage& page = kv_[*id];
    if (--page.holders > 0) continue;
    --held_pages_;
    if (page.key) {
      page.idle = idle_list(page).insert(idle_list(page).end(), {*id, clock_++});
    } else {
      free_.push_back(*id);
    }
  }
}

void Pool::place_adapter(const std::string& adapter, int pages) {
  Adapter placed{.pages = std::vector<PageId>(pages), .pins = 1};
  std::ranges::generate(placed.pages, [&] { return allocate(); });
  std::ranges::sort(placed.pages);  // neighbours can then be filled by one copy
  adapters_.emplace(adapter, std::move(placed));
  adapter_pages_ += pages;
  pinned_pages_ += pages;
}

void Pool::pin(const std::string& adapter) {
  Adapter& pinned = adapters_.at(adapter);
  if (pinned.pins++ > 0) return;
  idle_adapters_.erase(pinned.idle);
  pinned_pages_ += static_cast<int>(pinned.pages.size());
}

void Pool::unpin(const std::string& adapter) {
  Adapter& pinned = adapters_.at(adapter);
  if (--pinned.pins > 0) return;
  pinned.idle = idle_adapters_.insert(idle_adapters_.end(), {adapter, clock_++});
  pinned_pages_ -= static_cast<int>(pinned.pages.size());
}

void Pool::drop_adapter(const std::string& adapter) {
  const size_t tag = tag_of(adapter);
  for (size_t page = 0; page < kv_.size(); ++page) {
    if (kv_[page].key && kv_[page].adapter_tag == tag && kv_[page].holders == 0)
      evict_prefix(static_cast<PageId>(page));
  }
  if (adapters_.contains(adapter)) evict_adapter(adapter);
}

PageId Pool::allocate() {
  if (free_pages() == 0) evict_one();
  if (free_.empty()) {
    kv_.emplace_back();
    return static_cast<PageId>(kv_.size() - 1);
  }
  const PageId page = free_.back();
  free_.pop_back();
  return page;
}

void Pool::evict_one() {
  const auto age = [&](const auto& idle) { return idle.empty() ? 0 : clock_ - idle.front().since; };
  const uint64_t unused = age(unused_prefixes_) * kUnusedPrefixAgeing;
  const uint64_t reused = age(reused_prefixes_);
  const uint64_t adapter = age(idle_adapters_);
  if (adapter > std::max(unused, reused)) return evict_adapter(std::string(idle_adapters_.front().item));
  if (unused == 0 && reused == 0)
    fail(ErrorKind::internal, "a page was taken from a pool with none available");
  evict_prefix((unused >= reused ? unused_prefixes_ : reused_prefixes_).front().item);
}

void Pool::evict_prefix(PageId page) {
  idle_list(kv_[page]).erase(kv_[page].idle);
  prefixes_.erase(*kv_[page].key);
  kv_[page] = {};
  free_.push_back(page);
}

void Pool::evict_adapter(const std::string& adapter) {
  const Adapter evicted = std::move(adapters_.extract(adapter).mapped());
  idle_adapters_.erase(evicted.idle);
  free_.insert(free_.end(), evicted.pages.begin(), evicted.pages.end());
  adapter_pages_ -= static_cast<int>(evicted.pages.size());
  on_eviction_(adapter);
}

}  // namespace troupe
