#pragma once

// The keys that the cluster's authority issues, as files of a state folder.

#include "cluster/host/records.h"
#include "cluster/host/state_dir.h"
#include "cluster/keys/authority.h"

namespace troupe {

// A new key and certificate for the node, by their paths within its machine's state folder.
std::map<std::string, std::string> issue_node_files(const Authority& authority, const std::string& node);

// Writes keys for this machine's commands, unless it has them. Returns a record with no addresses yet.
ClientRecord ensure_client_keys(const Authority& authority, const StateDir& state);

}  // namespace troupe
