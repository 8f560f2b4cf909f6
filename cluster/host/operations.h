#pragma once

// What can be done to the nodes of one machine, from that machine or over ssh.

#include "cluster/host/records.h"
#include "cluster/host/state_dir.h"

namespace troupe {

// These throw an Error if the operation fails. Only HostOperation::plan returns nodes.
std::vector<PlannedNode> perform(const StateDir& state, const HostRequest& request);
std::vector<PlannedNode> perform(const HostAccess& host, const HostRequest& request);

// What ssh runs on the other machine: it reads a request from stdin, and writes the reply to stdout.
void answer_host_request(const StateDir& state);

}  // namespace troupe
