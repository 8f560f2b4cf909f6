#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>

namespace troupe {

// Decides when a node begins to fetch an adapter, so that its fetches and its packs together stay within one
// budget. A fetch that is larger than the budget begins once the node holds nothing else.
//
// The oldest goes first, but the smallest may overtake it until it has let as many bytes pass as it has
// itself. So a small one does not wait for a whole row of large ones, and a large one's wait at most doubles.
//
// `pack_bytes` is the size of all the packs that are in the node's RAM, cached or not.
class FetchQueue {
 public:
  static constexpr int kAtOnce = 4;

  explicit FetchQueue(uint64_t budget) : budget_(budget) {}

  // `bytes` is the most that the fetch will hold, its pack included.
  void add(std::string content, uint64_t bytes);
  // Whether only packs keep the next fetch waiting, so that it is worth evicting one.
  bool needs_room(uint64_t pack_bytes) const;
  // The fetch to begin now, if any. Its bytes are set aside until end().
  std::optional<std::string> begin_next(uint64_t pack_bytes);
  void end(const std::string& content) { running_.erase(content); }

 private:
  struct Waiting {
    std::string content;
    uint64_t bytes = 0;
  };

  std::deque<Waiting>::const_iterator next() const;
  bool next_fits(uint64_t pack_bytes) const;

  uint64_t budget_;
  std::deque<Waiting> waiting_;    // the oldest first
  uint64_t overtaking_bytes_ = 0;  // that have passed the oldest
  std::map<std::string, uint64_t> running_;
};

}  // namespace troupe
