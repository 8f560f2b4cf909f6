#pragma once

// What can be done to the nodes of one machine, from that machine or over ssh.

#include "cluster/host/records.h"
#include "cluster/host/state_dir.h"

namespace troupe {

// Each returns the nodes of a `plan`, and throws an Error if the operation fails.
std::vector<PlannedNode> perform(const StateDir& state, const HostRequest& request);
std::vector<PlannedNode> perform(const HostAccess& host, const HostRequest& request);

// The far end of the latter: a request on stdin, the reply on stdout.
void answer_host_request(const StateDir& state);

}  // namespace troupe
