#include "cluster/launch/device_plans.h"

#include <algorithm>

#include "cluster/config/groups.h"
#include "cluster/host/planning.h"
#include "cluster/host/process.h"
#include "runtime/common/error.h"
#include "runtime/engine/devices.h"

namespace troupe {
namespace {

uint64_t ask_gpu_memory(const std::filesystem::path& model_folder, const std::string& device) {
  const auto [failure, output] = run_command({this_program(), "internal", "gpu", model_folder, device});
  if (!failure.empty()) refuse("cannot use {}: the process that opened it {}", device, failure);
  const uint64_t bytes = std::strtoull(output.c_str(), nullptr, 10);
  if (!bytes) refuse("{}", output);
  return bytes;
}

// Resolves `auto`. On a machine that can't be looked at, it stands for one group of GPUs.
std::vector<NodeConfig> with_devices(const ClusterConfig& config, bool assume_gpus) {
  const int size = config.shared.tensor_parallel;
  std::vector<NodeConfig> nodes = config.nodes;
  for (NodeConfig& node : nodes) {
    if (!node.has_auto_devices()) continue;
    node.devices.clear();
    if (assume_gpus || !runs_here(node)) {
      for (int gpu = 0; gpu < size; ++gpu) node.devices.push_back(fmt::format("cuda:{}", gpu));
    } else {
      node.devices = auto_devices(size);
    }
  }
  return nodes;
}

}  // namespace

std::vector<DevicePlan> plan_devices(const ClusterConfig& config, const std::filesystem::path& model_folder,
                                     uint64_t gpu_memory) {
  const int size = config.shared.tensor_parallel;
  const Architecture architecture =
      read_architecture(model_folder, parse_quantisation(config.shared.quantization));
  shard_model(architecture, {0, size});
  const std::vector<NodeConfig> nodes = with_devices(config, gpu_memory > 0);
  if (std::ranges::none_of(config.nodes,
                           [](const auto& node) { return node.has_auto_devices() && !runs_here(node); })) {
    form_groups(nodes, size);
  }

  std::map<std::string, std::vector<NodeConfig>> machines;  // this one is ""
  for (const NodeConfig& node : nodes) machines[runs_here(node) ? "" : node.host].push_back(node);
  const Machine machine = Machine::here();
  std::map<std::string, uint64_t> memory_here = {{"cpu", machine.memory_bytes}};
  const auto memory_of = [&](const std::string& device, bool here) -> uint64_t {
    if (gpu_memory && device != "cpu") return gpu_memory;
    if (here && !memory_here.contains(device)) memory_here[device] = ask_gpu_memory(model_folder, device);
    return here ? memory_here[device] : 0;
  };

  std::vector<DevicePlan> plans;
  for (const NodeConfig& node : nodes) {
    const bool here = runs_here(node);
    const NodeSpec spec{.node = node, .shared = config.shared};
    for (EngineOptions& options : share_of(spec, machines[here ? "" : node.host], machine).workers) {
      options.shard = {static_cast<int>(plans.size() % size), size};
      try {
        DevicePlan planned{node.name, options.device, options.shard.index, memory_of(options.device, here)};
        const uint64_t bytes = planned.memory_bytes;
        if (bytes) planned.plan = plan_memory(architecture, options, {bytes, bytes});
        plans.push_back(planned);
      } catch (const Error& error) {
        fail(error.kind(), "node {}: {}", node.name, error.what());
      }
    }
  }
  return plans;
}

void print_gpu_memory(const std::filesystem::path& model_folder, const std::string& device) {
  try {
    const auto backend =
        open_device(device, backend_options(read_architecture(model_folder), {.device = device}));
    fmt::print("{}", backend->memory().total_bytes);
  } catch (const Error& error) {
    fmt::print("{}", error.what());
  }
}

}  // namespace troupe
