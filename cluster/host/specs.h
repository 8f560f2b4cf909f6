#pragma once

// How a node's spec follows from nodes.yaml. `cluster up` and `cluster run` share these rules.

#include "cluster/host/records.h"

namespace troupe {

// Nothing unless the file makes the node a head. link_to_heads fills in its `address`.
std::optional<HeadSpec> head_spec_of(const ClusterConfig& config, const NodeConfig& node);

// Tells a spec where the heads are. `nodes` are the file's, in its order, with their ports settled.
void link_to_heads(NodeSpec& spec, const ClusterConfig& config, const std::vector<NodeConfig>& nodes);

// A running node takes up changes to `front`, `adapter_dirs` and `log_level`. Any other needs a restart.
bool needs_restart(NodeSpec before, const NodeSpec& after);

}  // namespace troupe
