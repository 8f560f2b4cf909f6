#pragma once

// Works out from nodes.yaml what each machine is to run, and how that differs from what it runs.

#include <vector>

#include "cluster/host/records.h"
#include "cluster/host/state_dir.h"
#include "cluster/keys/authority.h"

namespace troupe {

// One machine, with its nodes.
struct Site {
  HostAccess access;
  std::vector<PlannedNode> nodes;
};

class ClusterLayout {
 public:
  // Reaches every machine, copies the program where it is missing, and chooses ports. Starts and stops
  // nothing. `earlier` are the members so far, whose machines may no longer be in the file.
  ClusterLayout(const ClusterConfig& config, const std::filesystem::path& model_folder,
                const std::vector<Member>& earlier);

  // The head's machine comes first.
  std::vector<Site>& sites() { return sites_; }
  const NodeSpec& head() const { return sites_[0].nodes[0].spec; }
  // The head comes first. `with_unlisted` adds the nodes that have left the file.
  std::vector<Member> members(bool with_unlisted) const;
  // Of the HTTP fronts.
  std::vector<std::string> urls() const;

  // Writes the specs of `nodes`, with the keys they need.
  void install(const Site& site, const std::vector<PlannedNode>& nodes) const;
  // Writes what lets the client library find the cluster.
  void publish_address() const;

 private:
  void find_sites(const std::vector<Member>& earlier);
  void plan_sites();
  void link_nodes();
  NodeSpec spec_of(const NodeConfig& node, const HostAccess& access) const;
  std::vector<NodeSpec> fronts() const;
  HeadPlan head_plan(const Site& site) const;

  const ClusterConfig& config_;
  std::filesystem::path model_folder_;
  StateDir state_;
  Authority authority_;
  std::vector<Site> sites_;
};

}  // namespace troupe
