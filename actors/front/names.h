#pragma once

#include "actors/system/actor.h"
#include "actors/system/errands.h"
#include "runtime/policy/lru.h"

namespace troupe {

// A front's copy of the names in use, which the store keeps current. A front that may have missed a change
// asks the store, and serves the copy as it stands only once it has tried the head and found it away.
class Names {
 public:
  static constexpr Milliseconds kWatchPeriod = 100ms;

  Names(const Actor& owner, wire::Version base, Milliseconds peer_timeout);

  void resolve(const ErrandPointer& errand, const client::Model& model,
               const std::optional<client::Blend>& blend, const Callback<wire::Versions>& done);
  // Lists only the names known here, for when the head is away.
  client::AdapterPage list(const wire::ListAdapters& question) const;

  void subscribe();
  void changed(const wire::NameChanged& change);
  void head_lost(const LostPeer& lost);
  // Call it every kWatchPeriod. A longer gap was a pause, during which the head may have given up on us.
  void watch();

  bool head_is_away() const { return dials_to_fail_ == 0 && !owner_.network.connected(wire::kHead); }

 private:
  void look_up(const ErrandPointer& errand, const wire::Resolve& question,
               const Callback<wire::Versions>& done, int tries_left);
  const wire::Versions* recall(const wire::Resolve& question);
  void remember(const wire::Resolve& question, Result<wire::Versions>& answer);
  // `done` gets nothing if the head is lost meanwhile.
  template <class T>
  void ask_store(wire::ToStore question, std::function<void(Result<T>*)> done);

  const Actor& owner_;
  const wire::Version base_;
  const Milliseconds shortest_pause_;
  Lru<wire::Versions> known_{65536};
  std::map<std::string, wire::Versions> pins_;  // what NAME@3 has been found to mean
  bool subscribed_ = false;
  int losses_ = 0;               // of the head
  int dials_to_fail_ = 1;        // before the head counts as away
  bool silence_counts_ = false;  // whether a dial that gets no Welcome counts as failed
  Instant watched_ = owner_.now();
  int pauses_ = 0;          // how often this process has stood still
  int pauses_checked_ = 0;  // what that count was when the last answered question went to the store
};

}  // namespace troupe
