#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "runtime/policy/fair_queue.h"

namespace troupe {

// Decides when a node begins to fetch an adapter, so that its fetches and its packs together stay within one
// budget. A fetch that is larger than the budget begins once the node holds nothing else.
//
// Tenants take turns by bytes, and so do a tenant's fetches of unlike sizes: a small one does not wait for a
// whole row of large ones.
//
// `pack_bytes` is the size of all the packs that are in the node's RAM, cached or not.
class FetchQueue {
 public:
  static constexpr int kAtOnce = 4;

  explicit FetchQueue(uint64_t budget) : budget_(budget) {}

  // `bytes` is the most that the fetch will hold, its pack included.
  void add(std::string content, uint64_t bytes, Share share = {});
  // Whether only packs keep the next fetch waiting, so that it is worth evicting one.
  bool needs_room(uint64_t pack_bytes);
  // The fetch to begin now, if any. Its bytes are set aside until end().
  std::optional<std::string> begin_next(uint64_t pack_bytes);
  void end(const std::string& content) { running_.erase(content); }

 private:
  struct Waiting {
    std::string content;
    uint64_t bytes = 0;
    Share line;
    uint64_t arrival = 0;
  };

  // The fetch whose turn it is, or null if it can't begin yet.
  const Waiting* next(uint64_t pack_bytes);

  uint64_t budget_;
  FairQueue<Waiting> waiting_;
  uint64_t arrivals_ = 0;
  std::map<std::string, uint64_t> running_;
};

}  // namespace troupe
