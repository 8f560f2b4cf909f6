#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "runtime/engine/memory_plan.h"
#include "runtime/model/weights.h"

namespace troupe {

class Decoder;

using BackendFactory = std::function<std::unique_ptr<kernels::Backend>(const kernels::BackendOptions&)>;

// A back end with its shard of the model loaded and its pool made. It knows nothing of requests.
// One thread at a time uses it, but any may call the const methods.
class ModelShard {
 public:
  // Plans the memory before it reads a weight. `weights` is not needed afterwards.
  // `make_backend` overrides options.device.
  ModelShard(Architecture architecture, const Weights& weights, const EngineOptions& options,
             const BackendFactory& make_backend = {});
  ~ModelShard();

  const Architecture& architecture() const { return architecture_; }
  const EngineOptions& options() const { return options_; }
  const kernels::StepLimits& limits() const { return limits_; }
  const MemoryPlan& plan() const { return plan_; }
  kernels::Backend& backend() const { return *backend_; }
  // Of all the packs copied into the pool. A follower's all came from its leader.
  uint64_t adapter_bytes_copied() const { return adapter_bytes_copied_; }

  void submit(const kernels::StepPlan& plan);
  // Returns the number of copies started so far, which Backend::finished_copies will reach.
  uint64_t start_copy(std::span<const std::byte> tiles, std::span<const kernels::PageId> pages);
  // Call before letting go of the copies' sources.
  void wait_for_copies() noexcept;

 private:
  Architecture architecture_;
  EngineOptions options_;
  kernels::StepLimits limits_;
  MemoryPlan plan_;
  std::unique_ptr<kernels::Backend> backend_;
  std::unique_ptr<Decoder> decoder_;
  uint64_t copies_started_ = 0;
  std::atomic<uint64_t> adapter_bytes_copied_ = 0;
};

// Waits a moment for a copy, which gives no signal.
void pause_for_copy();

}  // namespace troupe
