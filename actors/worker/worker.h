#pragma once

#include "actors/protocol/local.h"
#include "actors/system/network.h"
#include "runtime/engine/model_shard.h"

namespace troupe {

struct WorkerSettings {
  int slot = 0;
  std::shared_ptr<ModelShard> device;
  std::string group;  // if the device is one of several shards
  std::string host;
  ActorRef<wire::CacheMessage> cache;
  bool direct_transfers = false;  // packs from peers may land in the pool with no stop in RAM
  Milliseconds step_timeout{};
  std::function<void(const std::string& cause)> on_failure;
};

ActorRef<wire::WorkerMessage> spawn_worker(Network& network, WorkerSettings settings);

}  // namespace troupe
