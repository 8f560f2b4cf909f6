#pragma once

// What `cluster up` would have put into the state folder for a node, worked out by the node itself.

#include "cluster/host/records.h"
#include "cluster/host/state_dir.h"
#include "cluster/node/foreground.h"

namespace troupe {

// With its devices and seats. Ports that the file leaves open are still 0.
NodeSpec foreground_spec(const ClusterConfig& config, const ForegroundOptions& options);

// Gives the node keys if it has no folder of them, and lets other commands on this machine find the cluster.
void install_keys_and_address(const ClusterConfig& config, const NodeSpec& spec);

}  // namespace troupe
