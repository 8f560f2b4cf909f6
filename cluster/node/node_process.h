#pragma once

#include <string>

#include "cluster/host/state_dir.h"

namespace troupe {

// The life of a node's process, from its spec until it is no longer wanted. Returns the exit status.
int run_node(const StateDir& state, const std::string& name);

}  // namespace troupe
