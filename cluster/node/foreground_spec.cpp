#include "cluster/node/foreground_spec.h"

#include <algorithm>

#include "cluster/host/key_files.h"
#include "cluster/host/network.h"
#include "cluster/host/planning.h"
#include "cluster/host/process.h"
#include "cluster/host/specs.h"
#include "cluster/keys/authority.h"
#include "cluster/node/node_settings.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

const NodeConfig& entry_named(const ClusterConfig& config, const std::string& name) {
  const auto entry = std::ranges::find(config.nodes, name, &NodeConfig::name);
  if (entry == config.nodes.end()) refuse("--node: the file has no node '{}'", name);
  return *entry;
}

// What `auto` means elsewhere is unknown here, so a group spans nodes only if the file names each device.
std::vector<GroupSeat> seats_of(const ClusterConfig& config, const NodeConfig& node, bool replica) {
  const bool alone = replica || std::ranges::any_of(config.nodes, &NodeConfig::has_auto_devices);
  return form_groups(alone ? std::vector{node} : config.nodes, config.shared.tensor_parallel)[node.name];
}

// Nodes that share a state folder start at once, and must end up with one authority.
Descriptor await_keys_lock(const StateDir& state) {
  for (;; nap(std::chrono::milliseconds(20))) {
    if (Descriptor lock = try_lock_file(state.change_lock())) return lock;
  }
}

ClientRecord issue_keys(const ClusterConfig& config, const std::string& name) {
  const StateDir state(config.state_dir);
  const Descriptor lock = await_keys_lock(state);
  if (!std::filesystem::exists(state.authority()) && !is_this_machine(config.nodes[0].host)) {
    refuse("nodes on several machines need certificates from one authority; give --keys");
  }
  const Authority authority(state.authority(), state.authority_key());
  write_durably(state.key(name), authority.issue(name).together());
  return ensure_client_keys(authority, state);
}

}  // namespace

NodeSpec foreground_spec(const ClusterConfig& config, const ForegroundOptions& options) {
  if (config.autoscale) refuse("`cluster run` starts no other node; remove the key 'autoscale'");
  const NodeConfig& entry = entry_named(config, options.node);
  const NodeConfig& head = config.nodes[0];
  if (config.nodes.size() > 1 && !head.port && !may_lead(config, head))
    refuse("node {} needs a `port`, at which the other nodes find it", head.name);

  NodeSpec spec{
      .node = entry, .shared = config.shared, .program = this_program(), .working_folder = config.folder};
  spec.foreground = true;
  spec.keys_folder = options.keys_folder;
  if (entry.http) spec.front = config.front;
  spec.head = head_spec_of(config, entry);
  link_to_heads(spec, config, config.nodes);

  NodeConfig& node = spec.node;
  const bool replica = !options.name.empty() && options.name != entry.name;
  if (replica && spec.head) refuse("--name: '{}' is a head, which has no replicas", entry.name);
  if (replica && std::ranges::count(config.nodes, options.name, &NodeConfig::name))
    refuse("--name: '{}' is another node of the file", options.name);
  if (replica) node.name = options.name;
  if (!options.host.empty()) node.host = options.host;
  check_not_wildcard(node);
  if (node.has_auto_devices()) node.devices = auto_devices(config.shared.tensor_parallel);
  if (config.shared.tensor_parallel > 1) spec.seats = seats_of(config, node, replica);
  return spec;
}

void install_keys_and_address(const ClusterConfig& config, const NodeSpec& spec) {
  const StateDir state(config.state_dir);
  ClientRecord record;
  if (spec.keys_folder.empty()) {
    record = issue_keys(config, spec.node.name);
  } else {
    const client::Credentials given = credentials_of(state, spec);
    record = {{}, given.authority, given.certificate, given.key};
  }
  if (spec.head || spec.node.http) record.addresses.push_back(Address{spec.node.host, spec.node.port}.text());
  for (const NodeConfig& node : config.nodes) {
    if (node.port && node.name != spec.node.name && head_spec_of(config, node))
      record.addresses.push_back(Address{node.host, node.port}.text());
  }
  save_record(state.client_record(), record);
}

}  // namespace troupe
