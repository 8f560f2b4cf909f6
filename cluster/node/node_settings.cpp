#include "cluster/node/node_settings.h"

#include <spdlog/spdlog.h>

#include "cluster/host/planning.h"
#include "runtime/etcd/etcd.h"
#include "runtime/source/cached_copies.h"
#include "runtime/source/source.h"

namespace troupe {
namespace {

NodeShare share_of_machine(const StateDir& state, const NodeSpec& spec) {
  std::vector<NodeConfig> neighbours;
  for (const std::string& name : state.installed_nodes()) {
    if (const auto other = load_record<NodeSpec>(state.spec(name))) neighbours.push_back(other->node);
  }
  return share_of(spec, neighbours, Machine::here());
}

}  // namespace

client::Credentials credentials_of(const StateDir& state, const NodeSpec& spec) {
  const std::filesystem::path& given = spec.keys_folder;
  if (!given.empty()) return {given / "ca.crt", given / "tls.crt", given / "tls.key"};
  // A node that joined an earlier release has its certificate only in a file of its own.
  const std::filesystem::path key = state.key(spec.node.name);
  const bool together = read_if_present(key).value_or("").find("BEGIN CERTIFICATE") != std::string::npos;
  return {state.authority(), together ? key : state.certificate(spec.node.name), key};
}

std::vector<Address> head_addresses_of(const NodeSpec& spec) {
  if (!spec.heads.empty()) return spec.heads;
  return {spec.head ? Address{spec.node.host, spec.node.port} : spec.head_address};
}

HeadSettings head_settings_of(const StateDir& state, const std::string& name, const HeadSpec& spec) {
  HeadSettings head{.store_folder = state.store_of(name, spec.first),
                    .adapter_dirs = spec.adapter_dirs,
                    .adapter_dirs_setting = spec.adapter_dirs_setting,
                    .store_bucket = spec.store_bucket};
  if (!spec.etcd.endpoints.empty())
    head.election = {etcd::connect(spec.etcd), {spec.address.host, spec.address.port}, spec.first};
  return head;
}

NodeSettings settings_of(const StateDir& state, const NodeSpec& spec) {
  const NodeShare share = share_of_machine(state, spec);
  const std::string& name = spec.node.name;
  NodeSettings settings;
  settings.name = name;
  settings.host = spec.node.host;
  settings.port = spec.node.port;
  settings.transfer_port = spec.node.transfer_port;
  settings.credentials = credentials_of(state, spec);
  for (const Address& head : head_addresses_of(spec))
    settings.head_addresses.push_back({head.host, head.port});
  settings.front = spec.head || spec.node.http;
  settings.usage_folder = state.usage(name);
  settings.standby = spec.node.standby;
  const ModelFiles needed = spec.node.devices.empty() ? ModelFiles::text : spec.shared.model_files();
  settings.model_folder =
      spec.model_folder.empty() ? resolve_model(spec.shared.model, needed) : spec.model_folder;
  settings.model_name = spec.shared.name;
  settings.model_source = spec.shared.model;
  settings.chat_template = spec.shared.chat_template;
  settings.random_weights = spec.shared.random_weights;
  settings.quantization = parse_quantisation(spec.shared.quantization);
  source::hold_cached_copy(settings.model_folder);
  settings.workers = share.workers;
  for (const GroupSeat& seat : spec.seats) settings.groups.push_back(seat.group);
  settings.host_cache_bytes = share.host_cache_bytes;
  // /proc/self/exe stays this release, even after an upgrade has replaced the program's file.
  settings.grammar_command = {"/proc/self/exe", "internal", "grammars", name};
  settings.peer_timeout = in_milliseconds(spec.shared.peer_timeout_seconds);
  settings.step_timeout = in_milliseconds(spec.shared.step_timeout_seconds);
  settings.on_failure = [](const std::string& cause) {
    spdlog::error("{}", cause);
    std::_Exit(1);
  };
  return settings;
}

}  // namespace troupe
