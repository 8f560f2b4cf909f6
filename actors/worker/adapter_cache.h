#pragma once

#include "actors/system/actor.h"
#include "runtime/adapter/pack_meter.h"
#include "runtime/engine/engine_thread.h"
#include "runtime/policy/share.h"
#include "runtime/transfer/transfers.h"

namespace troupe {

struct CacheSettings {
  size_t budget_bytes = 0;  // for packs and fetches together
  Architecture architecture;
  std::shared_ptr<const Weights> weights;
  HostAllocator allocate;
};

struct WantPack {
  std::string content;
  std::string name;
  Callback<PackPointer> done;
  std::weak_ptr<EngineThread> landing_site;  // if the pack may go straight into this engine's pool
  bool only_if_held = false;                 // then a miss begins no fetch
  Share share;
};

class Cache : public Recipient<wire::ToCache> {
 public:
  using Recipient::Recipient;
  // Only in the cache's own actor.
  virtual void want(WantPack wanted) = 0;
};

std::unique_ptr<Cache> start_adapter_cache(Network& network, Transfers& transfers, CacheSettings settings);

}  // namespace troupe
