#pragma once

#include "actors/protocol/local.h"
#include "actors/system/network.h"
#include "runtime/engine/engine_thread.h"

namespace troupe {

// Shared, because the node's cache takes its pinned memory from one.
struct Device {
  std::string name;
  EngineInfo info;
  std::unique_ptr<Engine> engine;  // until the worker gives it to `thread`
  std::optional<EngineThread> thread;
};

struct WorkerSettings {
  int slot = 0;
  std::shared_ptr<Device> device;
  ActorRef<wire::CacheMessage> cache;
  Milliseconds step_timeout{};
  std::function<void(const std::string& cause)> on_failure;
};

ActorRef<wire::WorkerMessage> spawn_worker(Network& network, WorkerSettings settings);

}  // namespace troupe
