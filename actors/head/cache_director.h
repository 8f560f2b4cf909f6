#pragma once

#include <set>

#include "actors/head/roster.h"
#include "actors/system/actor.h"
#include "runtime/policy/cache_map.h"
#include "runtime/policy/popularity.h"

namespace troupe {

// Knows which nodes have which adapters in RAM. It tells a cache where to fetch from, what to fetch ahead of
// need, and what to evict first. Part of the scheduler's actor.
class CacheDirector {
 public:
  CacheDirector(const Actor& owner, const Roster& roster) : owner_(owner), roster_(roster) {}

  void report(const std::string& peer, const wire::CacheReport& report);
  // Call retry_locating() once the roster has dropped the node too.
  void remove_node(NodeId node) { caches_.remove_node(node); }
  std::span<const NodeId> holders(const std::string& content) const { return caches_.holders(content); }

  // The answer waits until a source is free.
  void locate(const Sender& asker, wire::Locate question);
  void retry_locating();

  void count_request(const std::string& content) { popularity_.count(content, owner_.now()); }
  void forget(const std::string& content) { popularity_.forget(content); }
  // For a new node to warm up with.
  wire::Contents hottest();
  void warm_successor(const wire::Succeed& change) const;
  // Call it every few seconds. A hot adapter gets a second copy, so that it outlives one node. A cold one's
  // spare copies become the next to be evicted.
  void replicate();

 private:
  static constexpr Seconds kPopularityHalfLife{30};

  bool try_to_answer(const Sender& asker, const wire::Locate& question);
  void copy_hot(const std::vector<std::string>& hot) const;
  void demote_cold(const std::vector<std::string>& hot);

  const Actor& owner_;
  const Roster& roster_;
  CacheMap caches_;
  Popularity popularity_{kPopularityHalfLife};
  std::vector<std::pair<Sender, wire::Locate>> locating_;
  std::set<std::string> spread_;  // adapters with several copies that have not been demoted
};

}  // namespace troupe
