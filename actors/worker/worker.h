#pragma once

#include "actors/worker/adapter_cache.h"

namespace troupe {

struct WorkerSettings {
  int slot = 0;
  std::shared_ptr<ModelShard> device;
  std::string group;  // if the device is one of several shards
  std::string host;
  Cache* cache = nullptr;
  bool direct_transfers = false;  // packs from peers may land in the pool with no stop in RAM
  Milliseconds step_timeout{};
  std::function<void(const std::string& cause)> on_failure;
  std::vector<std::string> grammar_command;
};

std::unique_ptr<Recipient<wire::WorkerMessage>> start_worker(Network& network, WorkerSettings settings);

}  // namespace troupe
