#pragma once

#include <set>

#include "actors/system/actor.h"
#include "runtime/store/store.h"

namespace troupe {

// What the store owes the fronts: news of each name before a change is acknowledged, and displaced content
// for as long as a request uses it. Part of the store's actor.
class Fronts {
 public:
  using Leases = std::map<std::string, ContentLease>;  // by content
  static constexpr Milliseconds kTick = 100ms;

  // `release` gets the retired content that no front uses.
  Fronts(const Actor& owner, std::function<void(Leases)> release)
      : owner_(owner), release_(std::move(release)) {}

  void add(const std::string& peer) { peers_.insert(peer); }
  const std::set<std::string>& peers() const { return peers_; }
  void peer_lost(const std::string& peer);
  // A stray is a front that has lost its link, and may serve old names. This holds back acknowledgements for
  // a second, so that it can notice or come back.
  void await_strays() { ticks_to_wait_ = 1s / kTick + 1; }
  // Call it every kTick. Time in which the head stands still is of no use to a front, and so isn't counted.
  void tick();

  // `then` runs once no front that can reach the head will serve the name's old versions.
  void announce(const wire::NameChanged& change, Task then);
  // Keeps the content until no front has a request on it.
  void retire(const ContentLease& lease) { retired_[lease->content] = lease; }

 private:
  void sweep();

  const Actor& owner_;
  const std::function<void(Leases)> release_;
  std::set<std::string> peers_;
  int64_t ticks_to_wait_ = 0;
  std::vector<Task> held_back_;
  Leases retired_;
  bool sweeping_ = false;
};

}  // namespace troupe
