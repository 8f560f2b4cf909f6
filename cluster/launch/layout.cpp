#include "cluster/launch/layout.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "cluster/host/installer.h"
#include "cluster/host/key_files.h"
#include "cluster/host/network.h"
#include "cluster/host/operations.h"
#include "cluster/host/planning.h"
#include "cluster/host/specs.h"
#include "cluster/host/ssh.h"
#include "cluster/launch/session.h"
#include "runtime/common/error.h"
#include "runtime/common/sha256.h"

namespace troupe {

ClusterLayout::ClusterLayout(const ClusterConfig& config, const std::filesystem::path& model_folder,
                             const std::vector<Member>& earlier)
    : config_(config),
      model_folder_(model_folder),
      state_(config.state_dir),
      authority_(state_.authority(), state_.authority_key()) {
  check_reachable(config.nodes);
  find_sites(earlier);

  // A spec also depends on other nodes' ports and devices, so those are settled before it is compared.
  plan_sites();
  link_nodes();
  plan_sites();
}

void ClusterLayout::link_nodes() {
  std::map<std::string, NodeSpec*> specs;
  for (Site& site : sites_) {
    std::erase_if(site.nodes, [](const PlannedNode& node) { return !node.listed; });
    for (PlannedNode& node : site.nodes) specs[node.spec.node.name] = &node.spec;
  }
  std::vector<NodeConfig> in_file_order;
  in_file_order.reserve(specs.size());
  for (const NodeConfig& node : config_.nodes) in_file_order.push_back(specs.at(node.name)->node);
  auto seats = form_groups(in_file_order, config_.shared.tensor_parallel);
  for (auto& [name, spec] : specs) {
    link_to_heads(*spec, config_, in_file_order);
    if (config_.shared.tensor_parallel > 1) spec->seats = seats[name];
  }
}

void ClusterLayout::plan_sites() {
  for_all_at_once(sites_, [&](Site& site) {
    HostRequest request{HostOperation::plan};
    for (const PlannedNode& node : site.nodes) request.specs.push_back(node.spec);
    try {
      site.nodes = perform(site.access, request);
    } catch (const Error& error) {
      if (!site.nodes.empty() || stop_requested()) throw;
      spdlog::warn("a machine that has left the file may still run nodes: {}", error.what());
    }
  });
}

void ClusterLayout::find_sites(const std::vector<Member>& earlier) {
  using Group = std::pair<Site, std::vector<NodeConfig>>;
  std::vector<Group> groups;
  std::map<std::string, size_t> group_of_host;  // this machine is ""
  for (const NodeConfig& node : config_.nodes) {
    const auto [entry, added] = group_of_host.emplace(runs_here(node) ? "" : node.host, groups.size());
    if (added) groups.emplace_back();
    groups[entry->second].second.push_back(node);
  }

  Installer installer(state_.root());
  const std::string cluster_id = sha256_hex(authority_.identity().certificate).substr(0, 8);
  for_all_at_once(groups, [&](Group& group) {
    auto& [site, nodes] = group;
    const NodeConfig& any = nodes[0];
    site.access = runs_here(any) ? HostAccess{.state_dir = state_.root(), .program = this_program()}
                                 : installer.prepare(ssh_command(config_.ssh_options, any),
                                                     any.state_dir.empty()
                                                         ? fmt::format(".troupe/{}-{}", cluster_id, any.host)
                                                         : any.state_dir);
    for (const NodeConfig& node : nodes) site.nodes.push_back({spec_of(node, site.access)});
  });

  for (const Group& group : groups) sites_.push_back(group.first);
  for (const Member& member : earlier) {
    if (std::ranges::none_of(sites_, [&](const Site& site) { return site.access.is(member.access); })) {
      sites_.push_back({member.access});
    }
  }
}

NodeSpec ClusterLayout::spec_of(const NodeConfig& node, const HostAccess& access) const {
  NodeSpec spec{.node = node, .shared = config_.shared, .program = access.program};
  if (access.local()) {
    spec.working_folder = config_.folder;
    spec.model_folder = model_folder_;
  }
  if (node.http) spec.front = config_.front;
  spec.head = head_spec_of(config_, node);
  return spec;
}

std::vector<Member> ClusterLayout::members(bool with_unlisted) const {
  std::vector<Member> members;
  for (const Site& site : sites_) {
    for (const PlannedNode& planned : site.nodes) {
      const NodeConfig& node = planned.spec.node;
      if (planned.listed || with_unlisted)
        members.push_back({node.name, node.host, site.access, node.standby});
    }
  }
  return members;
}

std::vector<NodeSpec> ClusterLayout::fronts() const {
  std::vector<NodeSpec> fronts;
  for (const Site& site : sites_) {
    for (const PlannedNode& node : site.nodes) {
      if (node.listed && (node.spec.head || node.spec.node.http)) fronts.push_back(node.spec);
    }
  }
  return fronts;
}

std::vector<std::string> ClusterLayout::urls() const {
  std::vector<std::string> urls;
  for (const NodeSpec& spec : fronts()) {
    if (!spec.node.http) continue;
    Address address = *spec.node.http;
    if (is_wildcard(address.host)) address.host = spec.node.host;
    urls.push_back((spec.front.certificate.empty() ? "http://" : "https://") + address.text());
  }
  return urls;
}

// A head on `site` may reach a machine otherwise than this command does, so each member's access is redone.
HeadPlan ClusterLayout::head_plan(const Site& site) const {
  HeadPlan plan{config_.adapters, members(false)};
  for (Member& member : plan.members) {
    if (member.access.is(site.access)) {
      member.access.ssh.clear();
    } else if (member.access.local()) {
      member.access.ssh = ssh_command(config_.ssh_options, member.host);
    }
  }
  return plan;
}

void ClusterLayout::install(const Site& site, const std::vector<PlannedNode>& nodes) const {
  if (nodes.empty()) return;
  const StateDir there;
  HostRequest request{.operation = HostOperation::install,
                      .files = {{there.authority(), authority_.identity().certificate}}};
  for (const PlannedNode& node : nodes) {
    if (node.spec.head) {
      request.files[there.authority_key()] = authority_.identity().key;
      request.files[there.head_plan()] = encode_record(head_plan(site));
    }
    request.specs.push_back(node.spec);
    if (!node.running || node.changed) request.files.merge(issue_node_files(authority_, node.spec.node.name));
  }
  perform(site.access, request);
}

void ClusterLayout::publish_address() const {
  ClientRecord record = ensure_client_keys(authority_, state_);
  for (const NodeSpec& front : fronts())
    record.addresses.push_back(Address{front.node.host, front.node.port}.text());
  save_record(state_.client_record(), record);
}

}  // namespace troupe
