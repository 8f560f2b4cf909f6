#include "cluster/host/specs.h"

#include "runtime/common/error.h"

namespace troupe {

std::optional<HeadSpec> head_spec_of(const ClusterConfig& config, const NodeConfig& node) {
  const bool first = node.name == config.nodes[0].name;
  if (!first && !may_lead(config, node)) return std::nullopt;
  return HeadSpec{config.adapter_dirs,
                  config.adapter_dirs_setting,
                  first ? config.join_port : uint16_t{0},
                  config.autoscale,
                  config.etcd,
                  config.store_bucket,
                  first};
}

void link_to_heads(NodeSpec& spec, const ClusterConfig& config, const std::vector<NodeConfig>& nodes) {
  spec.heads.clear();
  for (const NodeConfig& node : nodes) {
    if (!may_lead(config, node)) continue;
    if (!node.head_port) refuse("node {} needs a `head_port`, at which the other nodes find it", node.name);
    spec.heads.push_back({node.host, node.head_port});
    if (spec.head && node.name == spec.node.name) spec.head->address = spec.heads.back();
  }
  if (spec.heads.empty() && !spec.head) spec.head_address = {nodes[0].host, nodes[0].port};
}

bool needs_restart(NodeSpec before, const NodeSpec& after) {
  const auto fixed_for_grpc = [](const http::Options& front) {
    return std::tie(front.certificate, front.private_key, front.limits.body_bytes,
                    front.limits.client_timeout);
  };
  if (after.node.grpc && fixed_for_grpc(before.front) != fixed_for_grpc(after.front)) return true;
  before.front = after.front;
  before.shared.log_level = after.shared.log_level;
  if (before.head && after.head) before.head->adapter_dirs = after.head->adapter_dirs;
  return encode_record(before) != encode_record(after);
}

}  // namespace troupe
