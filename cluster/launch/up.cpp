#include <spdlog/spdlog.h>

#include <algorithm>

#include "cluster/host/operations.h"
#include "cluster/host/planning.h"
#include "cluster/launch/device_plans.h"
#include "cluster/launch/launch.h"
#include "cluster/launch/layout.h"
#include "cluster/launch/session.h"
#include "runtime/common/error.h"
#include "runtime/common/sha256.h"
#include "runtime/source/source.h"

namespace troupe {
namespace {

using namespace std::chrono_literals;

template <class Predicate>
std::vector<PlannedNode> nodes_where(const Site& site, Predicate predicate) {
  std::vector<PlannedNode> nodes;
  std::ranges::copy_if(site.nodes, std::back_inserter(nodes), predicate);
  return nodes;
}

// Such a node can't become ready by itself, so it can't take its turn in a rolling restart.
bool shares_a_group(const NodeSpec& spec) { return std::ranges::any_of(spec.seats, &GroupSeat::spans_nodes); }

// The settings that can't change in a rolling restart: if they differ, the whole cluster stops.
std::string identity_of(const ClusterConfig& config, const std::filesystem::path& model_folder) {
  const NodeConfig& head = config.nodes[0];
  const SharedConfig& shared = config.shared;
  const std::string store = config.etcd.endpoints.empty()
                                ? fmt::format("{} {}:{}", head.name, head.host, head.port)
                                : "etcd " + config.etcd.prefix;
  return fmt::format("{}\n{}\n{} {} {} {}\n{}\n{}{}", kVersion, model_folder.string(), shared.random_weights,
                     shared.quantization, shared.kv_cache, shared.tensor_parallel, shared.name, store,
                     config.store_bucket);
}

// Changes the nodes in an order that leaves the most of them serving: the new ones start before any that
// are out of date stop, and those are replaced one at a time.
class Rollout {
 public:
  Rollout(const ClusterConfig& config, ClusterLayout& layout)
      : config_(config), state_(config.state_dir), layout_(layout) {}

  void run() {
    make_way();
    layout_.publish_address();
    start_new();
    started_ = true;
    for (Site& site : layout_.sites()) {
      for (PlannedNode& node : site.nodes) {
        if (node.listed && node.changed) replace(site, node);
      }
    }
    for (Site& site : layout_.sites()) {
      for (PlannedNode& node : site.nodes) {
        if (!node.listed && node.running) retire(site, node);
      }
    }
    const client::Client client(state_.root());
    await_members(client);
    dismiss_dead(client);
    warn_of_doubled_tenants(client);
  }

 private:
  void on(const Site& site, HostOperation operation, const std::vector<PlannedNode>& nodes) const {
    if (nodes.empty()) return;
    HostRequest request{
        .operation = operation, .grace_seconds = config_.shared.grace_seconds, .show_logs = true};
    for (const PlannedNode& node : nodes) request.names.push_back(node.spec.node.name);
    perform(site.access, request);
  }

  // Stops the old nodes that can't wait for the new: the head, the dead, and those whose GPU or port is
  // needed. With etcd, heads take their turns like other nodes.
  void make_way() {
    for (Site& site : layout_.sites()) {
      for (PlannedNode& old : site.nodes) {
        if (old.listed && !old.changed) continue;
        const bool in_the_way = !old.listed && std::ranges::any_of(site.nodes, [&](const PlannedNode& node) {
          return node.listed && compete(node.spec.node, old.spec.node);
        });
        const bool head_first =
            old.leads_unseen || (old.spec.head && (!old.listed || old.spec.heads.empty()));
        if (head_first || !old.running || in_the_way || (old.listed && shares_a_group(old.spec)))
          retire(site, old);
      }
    }
  }

  void retire(const Site& site, PlannedNode& node) const {
    const std::string& name = node.spec.node.name;
    if (node.running) spdlog::info("{} node {}", node.listed ? "restarting" : "removing", name);
    // A name that has moved to another machine may by now be its successor's.
    const bool moved = !node.listed && std::ranges::count(config_.nodes, name, &NodeConfig::name);
    // A drain would close a front that is about to return. Stopped, it serves until its streams have ended.
    const bool returning_front = node.listed && node.spec.node.http;
    if (node.running && !node.spec.head && !moved && !returning_front) {
      try {
        const client::Client client(state_.root());
        // Until the new nodes start, a head that is away stays so.
        if (!started_ && !client.status({.adapters = false}).head_reachable)
          throw client::Error({client::FailureKind::unavailable, "the head is away"});
        await_drain(client, name, /*listed=*/true);
      } catch (const client::Error& error) {
        spdlog::warn("stopping node {} without draining it: {}", name, error.what());
      }
    }
    on(site, node.listed ? HostOperation::stop : HostOperation::forget, {node});
    node.running = node.changed = false;
  }

  // Nodes that run already are asked too: the answer shows that they live, and that they have taken up their
  // specs.
  void start_new() {
    const auto is_current = [](const PlannedNode& node) { return node.listed && !node.changed; };
    for_all_at_once(layout_.sites(),
                    [&](const Site& site) { layout_.install(site, nodes_where(site, is_current)); });
    // Until the head answers the others wait for it, so its failure has to end their wait.
    std::atomic<bool> failed = false;
    std::exception_ptr first_failure;
    for_all_at_once(layout_.sites(), [&](const Site& site) {
      try {
        on(site, HostOperation::start, nodes_where(site, [&](const PlannedNode& node) {
             return is_current(node) && !node.spec.node.standby;
           }));
      } catch (const Error&) {
        if (stop_requested() || failed.exchange(true)) return;
        first_failure = std::current_exception();
        stop_requested() = true;
      }
    });
    if (first_failure) {
      stop_requested() = false;
      std::rethrow_exception(first_failure);
    }
    throw_if_stop_requested();
  }

  void replace(const Site& site, PlannedNode& node) const {
    retire(site, node);
    layout_.install(site, {node});
    on(site, HostOperation::start, {node});
  }

  // A head that has just returned may not have heard from everyone yet.
  void await_members(const client::Client& client) const {
    for (const Deadline deadline = from_now(1min);; nap(50ms)) {
      const std::vector<client::NodeStatus> seen = client.status({.adapters = false}).nodes;
      const auto missing = std::ranges::find_if(config_.nodes, [&](const NodeConfig& node) {
        return !node.standby && std::ranges::none_of(seen, [&](const client::NodeStatus& status) {
          return status.name == node.name && status.state == client::NodeState::ready;
        });
      });
      if (missing == config_.nodes.end()) return;
      throw_if_stop_requested();
      if (has_passed(deadline))
        fail(ErrorKind::unavailable, "node {} runs, but the head can't reach it", missing->name);
    }
  }

  // The head lists a dead node until it is drained.
  void dismiss_dead(const client::Client& client) const {
    const std::vector<Member> known = layout_.members(true);
    for (const client::NodeStatus& node : client.status({.adapters = false}).nodes) {
      const bool removed = std::ranges::count(known, node.name, &Member::name) &&
                           !std::ranges::count(config_.nodes, node.name, &NodeConfig::name);
      if (removed && node.state == client::NodeState::down) client.drain(node.name);
    }
  }

  void warn_of_doubled_tenants(const client::Client& client) const try {
    for (const http::Tenant& stored : client.list_tenants().tenants) {
      if (std::ranges::count(config_.front.tenants, stored.name, &http::Tenant::name))
        spdlog::warn(
            "tenant '{0}' is in nodes.yaml and also stored, so it has two keys; `cluster tenant remove` "
            "takes the stored one away",
            stored.name);
    }
  } catch (const client::Error& error) {
    spdlog::warn("the stored tenants could not be listed: {}", error.what());
  }

  const ClusterConfig& config_;
  StateDir state_;
  ClusterLayout& layout_;
  bool started_ = false;  // the new nodes have started, so a head is there
};

void reconcile(const ClusterConfig& config) {
  const StateDir state(config.state_dir);
  // What can be found wrong is found before weights are fetched, and before a running cluster is touched.
  const FetchOptions fetch{.cancel = &stop_requested()};
  plan_devices(config, resolve_model(config.shared.model, ModelFiles::text, fetch));
  const auto model_folder = resolve_model(config.shared.model, config.shared.model_files(), fetch);

  ClusterRecord record = load_or_default<ClusterRecord>(state.record());
  const std::string identity = identity_of(config, model_folder);
  if (!record.members.empty() && record.identity != identity) {
    spdlog::info("the model, the head or the version has changed, so the whole cluster restarts");
    bring_down(state);
  }
  ClusterLayout layout(config, model_folder, record.members);
  const bool was_running = std::ranges::any_of(layout.sites(), [](const Site& site) {
    return std::ranges::any_of(site.nodes, &PlannedNode::running);
  });
  record = {identity,
            config.shared.grace_seconds,
            model_folder,
            {layout.head().node.host, layout.head().head->join_port},
            layout.urls(),
            layout.members(true),
            config.front.tenants};
  record.front = config.front;
  record.front.tenants.clear();
  for (http::Tenant& tenant : record.tenants) tenant.key_hash = sha256_hex(std::exchange(tenant.key, {}));
  save_record(state.record(), record);

  try {
    Rollout(config, layout).run();
  } catch (const std::exception&) {
    if (!was_running) {
      const bool interrupted = stop_requested().exchange(false);
      bring_down(state, 0);
      stop_requested() = interrupted;
    }
    throw;
  }
  record.members = layout.members(false);
  save_record(state.record(), record);

  for (const std::string& url : record.urls) fmt::print("{}\n", url);
  std::fflush(stdout);
  spdlog::info("serving {}", config.shared.name);
}

}  // namespace

void bring_up(const ClusterConfig& config, bool detach) {
  const StateDir state(config.state_dir);
  Session{.state = state,
          .detach = detach,
          .start = [&] { reconcile(config); },
          .runs = [&] { return std::filesystem::exists(state.record()); },
          .stop = [&] { bring_down(state); }}
      .run();
}

}  // namespace troupe
