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

  ClusterRecord record() const {
    return load_or_default<ClusterRecord>(StateDir(read_state_dir(place)).record());
  }

 private:
  mutable std::optional<client::Client> client_;
};

inline void take_target(const Command& command, Target& target) {
  command.option("nodes.yaml", "The cluster's file, its state folder, or a front's URL", target.place)
      .required();
  command.option("--api-key", "For a URL", target.api_key).or_from("TROUPE_API_KEY");
}

}  // namespace troupe
