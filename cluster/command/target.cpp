#include "cluster/command/target.h"

namespace troupe {

ClusterRecord Target::record() const { return load_or_default<ClusterRecord>(state().record()); }

std::optional<http::Options> Target::installed_front() const {
  const StateDir here = state();
  std::optional<http::Options> front;
  for (const std::string& node : here.installed_nodes()) {
    const auto spec = load_record<NodeSpec>(here.spec(node));
    if (spec && spec->node.http) front = spec->front;
  }
  return front;
}

std::vector<http::Tenant> Target::declared_tenants() const {
  if (const auto saved = load_record<ClusterRecord>(state().record())) return saved->tenants;
  return installed_front().value_or(http::Options{}).tenants;
}

void take_target(const Command& command, Target& target) {
  command.option("nodes.yaml", "The cluster's file, its state folder, or a front's URL", target.place)
      .required();
  command.option("--api-key", "For a URL", target.api_key).or_from("TROUPE_API_KEY");
}

}  // namespace troupe
