#pragma once

#include <optional>
#include <string>

#include "cluster/command/commands.h"
#include "cluster/command/remote.h"
#include "cluster/config/config.h"
#include "cluster/host/records.h"
#include "cluster/host/state_dir.h"

namespace troupe {

// The cluster that a command is for: by its nodes.yaml, or by a front's URL and a key.
class Target {
 public:
  std::string place;
  std::string api_key;

  bool is_url() const { return place.find("://") != std::string::npos; }
  Remote remote() const { return {place, api_key}; }

  const client::Client& client() const {
    if (!client_) client_ = connect_to_cluster(place);
    return *client_;
  }

  // Empty under `cluster run`, which keeps no record.
  ClusterRecord record() const;
  // The settings of an HTTP front on this machine, if there is one.
  std::optional<http::Options> installed_front() const;
  // The tenants of nodes.yaml, as the running cluster has them.
  std::vector<http::Tenant> declared_tenants() const;

 private:
  StateDir state() const { return StateDir(read_state_dir(place)); }

  mutable std::optional<client::Client> client_;
};

void take_target(const Command& command, Target& target);

}  // namespace troupe
