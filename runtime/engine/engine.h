#pragma once

#include <memory>
#include <string>

#include "runtime/adapter/pack.h"
#include "runtime/common/link.h"
#include "runtime/engine/model_shard.h"
#include "runtime/request/request.h"

namespace troupe {

// Serves requests on one device, or on a group of them. One thread at a time uses it; EngineThread gives it
// one of its own.
class Engine {
 public:
  // Loads the weights, which are not needed afterwards. `make_backend` overrides options.device.
  Engine(const Architecture& architecture, const Weights& weights, const EngineOptions& options,
         const BackendFactory& make_backend = {});
  // Leads a group, whose other shards call follow(). Waits for them. If the group breaks, step() throws;
  // destroy the engine then, and the device can lead or follow again without loading anything.
  Engine(std::shared_ptr<ModelShard> device, const GroupLinks& links);
  ~Engine();

  const ModelShard& device() const;
  // For packs. Any thread may call the result while the engine lives.
  HostAllocator host_allocator() const;

  // A request that can't be served fails in an update.
  void submit(EngineRequest request);
  // No update follows. An unknown id is ignored.
  void cancel(RequestId id);

  // The engine keeps `pack` only while a request waits for it to reach the pool.
  void provide_adapter(const std::string& content, std::shared_ptr<const Pack> pack);
  // For one of welcome_adapters that is not in RAM. The engine asks for it again when its turn comes.
  void decline_adapter(const std::string& content);
  // Fails the requests that wait for it.
  void fail_adapter(const std::string& content, const Error& error);
  // Frees its pages and its cached prefixes as soon as no request uses it.
  void forget_adapter(const std::string& content);

  // In place of provide_adapter, a transfer may fill the adapter's pages itself; Landing makes these calls.
  // No pages are lent if no request awaits the adapter, the pool is short of room, or the device is a shard.
  std::vector<kernels::PageId> lend_pages(const std::string& content, size_t bytes);
  void mark_landed(const std::string& content, kernels::PackDirectory directory,
                   std::vector<TokenId> invocation);
  void return_pages(const std::string& content);

  // Launches a step if there is work. Reads the oldest step if the pipeline is full or nothing was launched.
  // Throws only if a device has failed.
  EngineEvents step();
  // Whether step() has anything to do before the next call of another method.
  bool busy() const;
  EngineStats stats() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Does what the group's leader says until the group breaks, and throws the cause.
[[noreturn]] void follow(ModelShard& device, const GroupLinks& links);

// Any thread may call it. Ends whatever this shard's engine, or follow(), is waiting for.
void break_group(ModelShard& device, const GroupLinks& links, const std::string& cause);

}  // namespace troupe
