#pragma once

#include <optional>
#include <string>

#include "kernels/model_shape.h"
#include "kernels/peers.h"

namespace troupe {

struct EngineOptions {
  std::string device = "cpu";     // or "cuda:N"
  int threads = 0;                // on the CPU; 0: every core
  std::optional<int> first_core;  // on the CPU: as in kernels::BackendOptions
  size_t pool_bytes = 0;          // 0: what is free, less a margin
  double memory_fraction = 0;     // with pool_bytes 0: of the device, for this engine in all; 0: the default
  int max_context = 0;            // 0: the model's. A small pool lowers it.
  int step_tokens = 0;            // the token budget of a step; 0: the device's default
  int max_running = 0;            // 0: the device's default
  int pipeline_depth = 0;         // steps in flight, 1 or 2; 0: 2 if the device works on its own
  bool prefix_cache = true;
  kernels::Shard shard;
  kernels::KvType kv_type = kernels::KvType::bf16;
  bool speculation = true;
};

}  // namespace troupe
