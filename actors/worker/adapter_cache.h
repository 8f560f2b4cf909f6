#pragma once

#include "actors/protocol/local.h"
#include "actors/system/network.h"
#include "runtime/adapter/pack.h"
#include "runtime/model/weights.h"
#include "runtime/transfer/transfers.h"

namespace troupe {

struct CacheSettings {
  size_t budget_bytes = 0;  // for packs and fetches together
  Architecture architecture;
  std::shared_ptr<const Weights> weights;
  HostAllocator allocate;
};

ActorRef<wire::CacheMessage> spawn_adapter_cache(Network& network, Transfers& transfers,
                                                 CacheSettings settings);

}  // namespace troupe
