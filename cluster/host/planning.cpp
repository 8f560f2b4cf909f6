#include "cluster/host/planning.h"

#include <algorithm>
#include <set>

#include "cluster/host/network.h"
#include "cluster/host/process.h"
#include "cluster/host/specs.h"
#include "cluster/http/transport/server.h"
#include "kernels/cpu/host_limits.h"
#include "runtime/common/error.h"
#include "runtime/engine/devices.h"

namespace troupe {
namespace {

// The part of a device's memory that the workers which share it take together.
constexpr double kSharedGpuFraction = 0.85;
constexpr double kSharedCpuFraction = 0.5;

// A process that was just killed may hold its port a moment longer than its lock.
bool comes_free(const Address& address) {
  for (const Deadline deadline = from_now(std::chrono::seconds(1)); !has_passed(deadline);
       nap(std::chrono::milliseconds(20))) {
    if (can_listen_on(address)) return true;
  }
  return false;
}

void choose_ports(NodeSpec& spec, const NodeSpec& before, bool running, std::set<uint16_t>& taken) {
  const auto choose = [&](const std::string& host, uint16_t& port, uint16_t earlier) {
    if (!port && earlier && (running || comes_free({host, earlier}))) port = earlier;
    while (!port) {
      if (const uint16_t free = pick_free_port(host); taken.insert(free).second) port = free;
    }
  };
  NodeConfig& node = spec.node;
  choose(node.host, node.port, before.node.port);
  if (node.http) choose(node.http->host, node.http->port, before.node.http.value_or(Address{}).port);
  if (node.grpc) choose(node.grpc->host, node.grpc->port, before.node.grpc.value_or(Address{}).port);
  if (spec.head) choose(node.host, spec.head->join_port, before.head.value_or(HeadSpec{}).join_port);
  if (spec.head && !spec.head->etcd.endpoints.empty())
    choose(node.host, node.head_port, before.node.head_port);
}

std::set<uint16_t> ports_of(const NodeConfig& node) {
  std::set<uint16_t> ports = {node.port, node.transfer_port, node.head_port,
                              node.http.value_or(Address{}).port, node.grpc.value_or(Address{}).port};
  ports.erase(0);
  return ports;
}

// The machine's cores are divided among its CPU workers by their threads, in the order of the nodes' names.
int first_core_of(const NodeConfig& node, int worker, const std::vector<NodeConfig>& neighbours,
                  int default_threads, int cores) {
  const auto threads_of = [&](const NodeConfig& each) {
    return each.threads ? each.threads : default_threads;
  };
  int64_t before = int64_t{worker} * threads_of(node);
  int64_t all = 0;
  for (const NodeConfig& neighbour : neighbours) {
    const int64_t threads = std::ranges::count(neighbour.devices, "cpu") * threads_of(neighbour);
    all += threads;
    if (neighbour.name < node.name) before += threads;
  }
  return static_cast<int>(before * cores / all);
}

}  // namespace

std::vector<PlannedNode> plan_nodes(const StateDir& state, const std::vector<NodeSpec>& specs) {
  std::map<std::string, NodeSpec> installed;
  std::set<uint16_t> taken;
  for (const std::string& name : state.installed_nodes()) {
    installed[name] = load_or_default<NodeSpec>(state.spec(name));
    taken.merge(ports_of(installed[name].node));
  }
  for (const NodeSpec& spec : specs) taken.merge(ports_of(spec.node));

  std::vector<PlannedNode> planned;
  for (NodeSpec spec : specs) {
    const bool running = lock_holder(state.lock(spec.node.name));
    const auto before = installed.extract(spec.node.name);
    if (spec.node.has_auto_devices()) {
      spec.node.devices = auto_devices(spec.shared.tensor_parallel);
    }
    choose_ports(spec, before ? before.mapped() : NodeSpec{}, running, taken);
    if (!spec.front.certificate.empty())
      http::check_certificate(spec.front.certificate, spec.front.private_key);
    const bool changed = before && needs_restart(before.mapped(), spec);
    const bool leads_unseen =
        changed && before.mapped().head &&
        before.mapped().head->address.text() != spec.head.value_or(HeadSpec{}).address.text();
    planned.push_back({.spec = spec, .running = running, .changed = changed, .leads_unseen = leads_unseen});
  }
  for (const auto& [name, spec] : installed) {
    planned.push_back({.spec = spec, .listed = false, .running = lock_holder(state.lock(name)) != 0});
  }
  return planned;
}

std::vector<std::string> auto_devices(int group_size) {
  static const std::vector<std::string> detected = detect_devices();
  return devices_for_auto(detected, group_size);
}

bool runs_here(const NodeConfig& node) { return node.ssh.empty() && is_this_machine(node.host); }

void check_not_wildcard(const NodeConfig& node) {
  if (is_wildcard(node.host))
    refuse("node {}: host is where other nodes reach it, so it can't be {}", node.name, node.host);
}

void check_reachable(const std::vector<NodeConfig>& nodes) {
  const auto hidden =
      std::ranges::find_if(nodes, [](const NodeConfig& node) { return is_loopback(node.host); });
  const auto afar =
      std::ranges::find_if(nodes, [](const NodeConfig& node) { return !is_this_machine(node.host); });
  if (hidden != nodes.end() && afar != nodes.end()) {
    refuse("node {} on {} can't reach node {} at {}; give that one a host that is not loopback", afar->name,
           afar->host, hidden->name, hidden->host);
  }
  for (const NodeConfig& node : nodes) {
    check_not_wildcard(node);
    if (!node.state_dir.empty() && runs_here(node)) {
      refuse("node {} runs on this machine, so it uses the cluster's state_dir and can't have its own",
             node.name);
    }
  }
}

bool compete(const NodeConfig& a, const NodeConfig& b) {
  const auto is_gpu_of_b = [&](const std::string& device) {
    return device != "cpu" && std::ranges::count(b.devices, device) > 0;
  };
  const auto is_port_of_b = [ports = ports_of(b)](uint16_t port) { return ports.contains(port); };
  return std::ranges::any_of(a.devices, is_gpu_of_b) || std::ranges::any_of(ports_of(a), is_port_of_b);
}

Machine Machine::here() { return {kernels::cpu::usable_cores(), kernels::cpu::usable_memory().total_bytes}; }

NodeShare share_of(const NodeSpec& spec, const std::vector<NodeConfig>& neighbours, const Machine& machine) {
  const NodeConfig& node = spec.node;
  NodeShare share{.host_cache_bytes = node.host_cache_bytes};
  if (!share.host_cache_bytes)
    share.host_cache_bytes = machine.memory_bytes / 4 / std::max<size_t>(neighbours.size(), 1);
  int cpu_workers = 0;
  for (const std::string& device : node.devices) {
    int users = 0;
    for (const NodeConfig& neighbour : neighbours) users += std::ranges::count(neighbour.devices, device);
    EngineOptions worker{
        .device = device,
        .threads = node.threads,
        .pool_bytes = node.pool_bytes,
        .memory_fraction = node.memory_fraction,
        .max_context = spec.shared.max_context,
        .step_tokens = spec.shared.step_tokens,
        .max_running = spec.shared.max_running,
        .prefix_cache = spec.shared.prefix_cache,
        .kv_type = spec.shared.kv_cache == "fp8" ? kernels::KvType::fp8 : kernels::KvType::bf16,
        .speculation = spec.shared.speculation};
    const int default_threads = std::max(1, machine.cores / std::max(users, 1));
    if (users > 1 && !worker.threads) worker.threads = default_threads;
    if (users > 1 && device == "cpu")
      worker.first_core = first_core_of(node, cpu_workers++, neighbours, default_threads, machine.cores);
    if (users > 1 && !worker.pool_bytes && worker.memory_fraction == 0) {
      worker.memory_fraction = (device == "cpu" ? kSharedCpuFraction : kSharedGpuFraction) / users;
    }
    if (!spec.seats.empty())
      worker.shard = {spec.seats[share.workers.size()].index, spec.shared.tensor_parallel};
    share.workers.push_back(worker);
  }
  return share;
}

}  // namespace troupe
