#pragma once

// The choices that depend on the machine where a node runs.

#include "cluster/host/records.h"
#include "cluster/host/state_dir.h"
#include "runtime/engine/options.h"

namespace troupe {

// Gives the specs their devices and ports, keeping ports that were chosen before. The result has the
// specs in their order, and then any installed nodes that are not among them.
std::vector<PlannedNode> plan_nodes(const StateDir& state, const std::vector<NodeSpec>& specs);

// What `auto` means on this machine.
std::vector<std::string> auto_devices(int group_size);

// A node that doesn't run here is started over ssh.
bool runs_here(const NodeConfig& node);

// Refuses hosts at which the nodes could not reach each other.
void check_reachable(const std::vector<NodeConfig>& nodes);
void check_not_wildcard(const NodeConfig& node);

// Whether two nodes of one machine need the same GPU or port.
bool compete(const NodeConfig& a, const NodeConfig& b);

// What the process may use, which in a container is less than the machine has.
struct Machine {
  int cores = 1;
  uint64_t memory_bytes = 0;

  static Machine here();
};

struct NodeShare {
  std::vector<EngineOptions> workers;
  uint64_t host_cache_bytes = 0;
};

// Divides what the settings leave open evenly among `neighbours`: the machine's nodes, this one included.
NodeShare share_of(const NodeSpec& spec, const std::vector<NodeConfig>& neighbours, const Machine& machine);

}  // namespace troupe
