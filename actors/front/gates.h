#pragma once

#include <set>

#include "actors/system/actor.h"

namespace troupe {

// A front's copy of each tenant's gate, and the passing on of its clients' steering to the other fronts. The
// head has no part in it, so a trainer can resume while the head is away.
class Gates {
 public:
  using Listener = std::function<void(const wire::Gate&)>;  // hears of each change of a flow

  Gates(const Actor& front, Listener listener);

  wire::Gate of(const std::string& tenant) const;
  // Takes from `gate` what is newer than this front's copy.
  void merge(const wire::Gate& gate);
  // Brings the order to every front. One that doesn't answer gets the gate as soon as it does.
  void steer(const client::Steering& order, const Callback<client::Steered>& done);

  void add_front(const std::string& peer);
  void remove_front(const std::string& peer);

 private:
  struct Copy {
    wire::Gate gate;
    Instant changed;
  };

  void spread(const client::Steering& order, const std::vector<std::string>& peers,
              const Callback<client::Steered>& done);
  void catch_up(const std::string& peer);
  void tick();

  const Actor& front_;
  const Listener listener_;
  std::map<std::string, Copy> copies_;  // by tenant
  std::set<std::string> fronts_;        // by peer, with this one
  std::set<std::string> behind_;        // of those, the ones that may have missed a change
};

}  // namespace troupe
