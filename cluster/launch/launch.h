#pragma once

// Starting, changing and stopping a cluster. Progress goes to the log; failures are thrown.

#include <optional>

#include "cluster/config/config.h"
#include "cluster/host/state_dir.h"
#include "runtime/store/layout.h"
#include "troupe/client.h"

namespace troupe {

// Makes the cluster match `config`, and prints its fronts' URLs once every worker serves. Unless `detach`
// is set it then shows the logs until a signal comes, and stops the cluster.
void bring_up(const ClusterConfig& config, bool detach);

// Returns once every process is gone. By default the grace period is the cluster's own.
void bring_down(const StateDir& state, std::optional<double> grace_seconds = {});

// Returns once the node's requests have moved and its process is gone.
void drain_node(const client::Client& client, const StateDir& state, const std::string& name);

struct JoinOptions {
  std::string token;  // empty: start again with the keys from an earlier join
  NodeConfig node;    // an empty host: the address from which the head is reached
  std::string model;  // empty: the cluster's
  std::filesystem::path state_dir;
  bool detach = false;
};

void join_cluster(const JoinOptions& options);

// Copies the store of a head on this machine, with what etcd and the bucket hold of it.
StoreTotals back_up_cluster(const StateDir& state, const std::filesystem::path& destination);

}  // namespace troupe
