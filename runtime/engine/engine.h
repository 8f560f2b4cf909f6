#pragma once

#include <memory>
#include <string>

#include "runtime/adapter/pack.h"
#include "runtime/engine/request.h"
#include "runtime/model/weights.h"

namespace troupe {

struct EngineOptions {
  std::string device = "cpu";  // or "cuda:N"
  int threads = 0;             // on the CPU; 0: every core
  size_t pool_bytes = 0;       // 0: what is free, less a margin
  double memory_fraction = 0;  // with pool_bytes 0: of the device, for this engine in all; 0: the default
  int max_context = 0;         // 0: the model's. A small pool lowers it.
  int step_tokens = 0;         // the token budget of a step; 0: the device's default
  int max_running = 0;         // 0: the device's default
  int pipeline_depth = 0;      // steps in flight, 1 or 2; 0: 2 if the device works on its own
  bool prefix_cache = true;
};

struct EngineInfo {
  int max_context = 0;
  int max_running = 0;
  size_t page_bytes = 0;
  size_t pool_bytes = 0;
  size_t weight_bytes = 0;
};

using BackendFactory = std::function<std::unique_ptr<kernels::Backend>(const kernels::BackendOptions&)>;

// Serves requests on one device. One thread at a time uses it; EngineThread gives it one of its own.
class Engine {
 public:
  // Loads the weights, which are not needed afterwards. `make_backend` overrides options.device.
  Engine(const Architecture& architecture, const Weights& weights, const EngineOptions& options,
         const BackendFactory& make_backend = {});
  ~Engine();

  const EngineInfo& info() const;
  // For packs. Any thread may call the result while the engine lives.
  HostAllocator host_allocator() const;

  // A request that can't be served fails in an update.
  void submit(EngineRequest request);
  // No update follows. An unknown id is ignored.
  void cancel(RequestId id);

  // The engine keeps `pack` only while a request waits for it to reach the pool.
  void provide_adapter(const std::string& content, std::shared_ptr<const Pack> pack);
  // Fails the requests that wait for it.
  void fail_adapter(const std::string& content, const Error& error);
  // Frees its pages and its cached prefixes as soon as no request uses it.
  void forget_adapter(const std::string& content);

  // Launches a step if there is work, and reads the oldest one if the pipeline is full or dry.
  // Throws only if the device has failed.
  EngineEvents step();
  // Whether step() has anything to do before the next call of another method.
  bool busy() const;
  EngineStats stats() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace troupe
