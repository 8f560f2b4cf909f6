#pragma once

#include <cstring>
#include <functional>
#include <list>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "kernels/step.h"
#include "runtime/common/sha256.h"

namespace troupe {

using kernels::PageId;

// Names a full page of KV by everything that its values depend on.
using PrefixKey = Sha256;

struct PoolUse {
  int free = 0;
  int kv = 0;      // held by requests
  int cached = 0;  // prefixes that nobody holds
  int adapter = 0;

  bool operator==(const PoolUse&) const = default;
};

// The books of one device's pages, which hold KV and adapters alike. It touches no device.
// What is held or pinned stays. The rest is kept until its pages are needed.
class Pool {
 public:
  using EvictionListener = std::function<void(const std::string& adapter)>;

  Pool(int pages, EvictionListener on_eviction);

  int size() const { return size_; }
  PoolUse use() const;
  // Pages that are free or can be evicted: the most that take_page and place_adapter may ask for.
  int available() const;
  // Throws unless a count of every page agrees with the books.
  void audit() const;

  PageId take_page();
  bool has_prefix(const PrefixKey& key) const { return prefixes_.contains(key); }
  // Holds the page of that key, if there is one. Several requests may hold it.
  std::optional<PageId> hold_prefix(const PrefixKey& key);
  // Offers a held, full page to later requests. `adapter` is the one that its KV depends on, or empty.
  void publish_prefix(PageId page, const PrefixKey& key, const std::string& adapter);
  // Frees that key's page, unless it is held or has served a second request.
  void drop_prefix(const PrefixKey& key);
  // Lets go of a request's pages, given in the order of their tokens.
  void release(std::span<const PageId> pages);

  // The adapter begins with one pin.
  void place_adapter(const std::string& adapter, int pages);
  const std::vector<PageId>& pages_of(const std::string& adapter) const {
    return adapters_.at(adapter).pages;
  }
  void pin(const std::string& adapter);
  void unpin(const std::string& adapter);
  // Frees the adapter, if it is here, and its prefixes. None of them may be pinned or held.
  void drop_adapter(const std::string& adapter);
  int adapters() const { return static_cast<int>(adapters_.size()); }

 private:
  template <class Item>
  struct Idle {
    Item item;
    uint64_t since = 0;
  };
  template <class Item>
  using IdleList = std::list<Idle<Item>>;  // oldest first

  struct KvPage {
    int holders = 0;
    std::optional<PrefixKey> key;
    size_t adapter_tag = 0;
    bool reused = false;
    IdleList<PageId>::iterator idle;  // if it has a key and no holder
  };

  struct Adapter {
    std::vector<PageId> pages;
    int pins = 0;
    IdleList<std::string>::iterator idle;  // if it has no pin
  };

  struct KeyHash {
    size_t operator()(const PrefixKey& key) const {
      size_t hash = 0;
      std::memcpy(&hash, key.data(), sizeof(hash));
      return hash;
    }
  };

  int free_pages() const { return static_cast<int>(free_.size() + size_ - kv_.size()); }
  IdleList<PageId>& idle_list(const KvPage& page) {
    return page.reused ? reused_prefixes_ : unused_prefixes_;
  }
  PageId allocate();
  void evict_one();
  void evict_prefix(PageId page);
  void evict_adapter(const std::string& adapter);

  int size_;
  EvictionListener on_eviction_;
  uint64_t clock_ = 0;
  std::vector<KvPage> kv_;    // by page; those past its end have never been used
  std::vector<PageId> free_;  // taken first, so that untouched memory stays untouched
  std::unordered_map<PrefixKey, PageId, KeyHash> prefixes_;
  std::unordered_map<std::string, Adapter> adapters_;
  IdleList<PageId> unused_prefixes_;
  IdleList<PageId> reused_prefixes_;
  IdleList<std::string> idle_adapters_;
  int held_pages_ = 0;
  int adapter_pages_ = 0;
  int pinned_pages_ = 0;
};

}  // namespace troupe
