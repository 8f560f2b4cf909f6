#pragma once

// Where each device's memory will go, worked out from the model's config.json alone.

#include <optional>
#include <string>
#include <vector>

#include "cluster/config/config.h"
#include "runtime/engine/memory_plan.h"

namespace troupe {

struct DevicePlan {
  std::string node;
  std::string device;
  int shard = 0;
  uint64_t memory_bytes = 0;
  std::optional<MemoryPlan> plan;  // absent if the device is on another machine, and so its size unknown
};

// For devices that nothing else uses. With `gpu_memory`, every GPU has that much, and `auto` is one group of
// them. Refuses a count of shards that the model can't take, a missing GPU and a model that can't fit.
std::vector<DevicePlan> plan_devices(const ClusterConfig& config, const std::filesystem::path& model_folder,
                                     uint64_t gpu_memory = 0);

// Prints a GPU's bytes, or why it can't be used. plan_devices has a process of its own call this, since a
// process that has opened a GPU holds some of its memory for good.
void print_gpu_memory(const std::filesystem::path& model_folder, const std::string& device);

}  // namespace troupe
