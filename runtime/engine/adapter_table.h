#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "runtime/adapter/pack.h"
#include "runtime/memory/pool.h"
#include "runtime/request/request.h"

namespace troupe {

// An adapter that is in the pool, or that a request names.
struct AdapterEntry {
  // From asked_for, an adapter goes either through landing, or through in_hand and copying.
  enum class Place {
    absent,
    asked_for,
    landing,  // a transfer is filling its pages
    in_hand,  // its pack is in RAM, and has no pages yet
    copying,
    resident,
  };

  std::string content;
  uint64_t serial = 0;  // orders a step's segments; above 0
  Place place = Place::absent;
  int requests = 0;
  bool forgotten = false;
  enum class Welcome { none, open, declined } welcome = Welcome::none;  // see AdapterTable::welcome
  bool lent = false;  // a transfer pins its pages: while landing, and for a while as a resident
  std::shared_ptr<const Pack> pack;  // while in hand or copying
  // These are known once its pack has arrived.
  int pages = 0;
  kernels::PackDirectory directory;
  std::vector<TokenId> invocation;

  bool at_hand() const { return place >= Place::in_hand; }
  bool in_pool() const { return place >= Place::copying; }
  // How many labels a classifier scores. Any other adapter has 0.
  int labels() const {
    const auto head = std::ranges::find_if(directory.sites, &kernels::SiteChange::labels);
    return head == directory.sites.end() ? 0 : static_cast<int>(head->labels);
  }
};

struct PackCopy {
  std::shared_ptr<const Pack> pack;
  std::vector<PageId> pages;
};

// Follows each adapter on its way into the pool and out again.
class AdapterTable {
 public:
  AdapterTable(Pool& pool, size_t page_bytes, EngineEvents& events)
      : pool_(pool), page_bytes_(page_bytes), events_(events) {}

  // The entry lives at least until remove_request.
  AdapterEntry& add_request(const std::string& content);
  void remove_request(AdapterEntry& entry);

  void ask_for(AdapterEntry& entry);
  // Asks for an absent adapter's pack, but only if it needs no fetch. Returns whether the answer is still to
  // come.
  bool welcome(AdapterEntry& entry);
  void decline(const std::string& content);
  void provide(const std::string& content, std::shared_ptr<const Pack> pack);
  // Takes pages, which must be available, for an adapter in hand. They stay pinned until the copy is done.
  void start_copy(AdapterEntry& entry);
  std::vector<PackCopy> take_copies() { return std::exchange(new_copies_, {}); }
  // `total` counts all finished copies so far. Returns whether it has grown.
  bool finish_copies(uint64_t total);
  bool copying() const { return !copying_.empty(); }

  // Takes pages, which must be available, for a transfer to fill. None unless the adapter is awaited.
  std::vector<PageId> lend_pages(const std::string& content, int pages);
  void mark_landed(const std::string& content, kernels::PackDirectory directory,
                   std::vector<TokenId> invocation);
  void return_pages(const std::string& content);
  bool lending() const { return loans_ > 0; }
  int pages_for_tiles(size_t bytes) const {
    return static_cast<int>((bytes + page_bytes_ - 1) / page_bytes_);
  }

  void forget(const std::string& content);
  void on_eviction(const std::string& content);

 private:
  void make_resident(AdapterEntry& entry);
  void tidy(AdapterEntry& entry);

  Pool& pool_;
  size_t page_bytes_;
  EngineEvents& events_;
  std::unordered_map<std::string, AdapterEntry> entries_;
  std::vector<PackCopy> new_copies_;
  std::deque<AdapterEntry*> copying_;
  uint64_t finished_copies_ = 0;
  uint64_t serials_ = 0;
  int loans_ = 0;
};

}  // namespace troupe
