#pragma once

#include "actors/head/fronts.h"
#include "actors/system/fair_threads.h"

namespace troupe {

// For how long a head keeps content that it has been told to hold, or that no name has any more.
inline constexpr Milliseconds kHoldTime = 2min;
// The `field` of the Failure when no second head takes a copy.
inline constexpr char kHeadsAtFault[] = "heads";

// Sees to it that content would outlive this machine, before it gets a name: in the bucket, or on a second
// head's disk. Part of the store's actor.
class Safekeeping {
 public:
  Safekeeping(const Actor& owner, Store& store, Fronts& fronts, bool has_other_heads);

  // `done` gets the time by which the name must be written.
  void secure(const ErrandPointer& errand, const ContentLease& content, const Callback<Instant>& done);

 private:
  void ask_heads(const std::string& content, int rounds, Instant patience, const Callback<Instant>& done);
  void spare_displaced();
  void move_old_content();
  void move_next(const std::shared_ptr<std::vector<std::string>>& contents, bool any_failed);

  const Actor& owner_;
  Store& store_;
  Fronts& fronts_;
  const bool has_other_heads_;
  std::vector<ContentLease> spared_;
  std::optional<FairThreads> uploaders_;  // with a bucket
};

}  // namespace troupe
