#pragma once

#include "actors/head/fronts.h"
#include "actors/head/safekeeping.h"
#include "actors/system/fair_threads.h"
#include "runtime/policy/lru.h"
#include "runtime/store/library.h"

namespace troupe {

client::Adapter to_adapter(const StoredVersion& stored);
Author author_of(const client::Caller& caller);

// Changes the names. A change is acknowledged once every front has heard of it, and what it displaced is kept
// until no front uses it. Part of the store's actor.
class Publisher {
 public:
  using Edit = std::function<client::Adapter()>;

  Publisher(const Actor& owner, Store& store, bool has_other_heads);

  // `edit` runs on the one thread that changes names.
  void change(const ErrandPointer& errand, const std::string& name, const Edit& edit,
              Callback<client::Adapter> done);
  void add(const ErrandPointer& errand, const client::NewAdapter& adapter, const StagedContent& staged,
           Callback<client::Adapter> done);

  // Absent unless `facts` has all their contents.
  std::optional<wire::Versions> describe(const std::vector<StoredVersion>& versions);
  // Tells the fronts of a name that is in use, since they will need it if the head goes away.
  void note_use(const std::string& name);
  // For a front that joins: the names in recent use, and those of its own that still stand.
  wire::Releases catch_up(const wire::Releases& known);
  bool surely_displaced(const std::string& content);

  Fronts fronts;
  Lru<ContentFacts> facts{100'000};

 private:
  void announce(const std::string& name, Task then);
  void release(Fronts::Leases unused);
  void collect();

  const Actor& owner_;
  Store& store_;
  Safekeeping safekeeping_;
  Lru<wire::Versions> recent_{4096};
  Instant collect_at_ = Instant::max();
  FairThreads writer_{owner_, 1};
};

}  // namespace troupe
