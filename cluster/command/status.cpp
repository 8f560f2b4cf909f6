#include <fmt/core.h>

#include <algorithm>

#include "cluster/command/commands.h"
#include "cluster/host/records.h"
#include "cluster/host/state_dir.h"
#include "runtime/common/json.h"
#include "runtime/engine/memory_plan.h"

namespace troupe {
namespace {

using client::NodeState;
using client::NodeStatus;

constexpr size_t kAdaptersShown = 8;  // of each place, in the table

struct StatusArguments {
  std::string file;
  bool json = false;
};

// The head knows the nodes that it has met, and the record those that should be there.
struct Overview {
  client::Status status;
  std::vector<Member> members;

  Overview(client::Status seen, std::vector<Member> listed)
      : status(std::move(seen)), members(std::move(listed)) {
    std::erase_if(status.nodes, [this](const NodeStatus& node) {
      return node.state == NodeState::drained && !std::ranges::count(members, node.name, &Member::name);
    });
    for (const Member& member : members) {
      if (std::ranges::count(status.nodes, member.name, &NodeStatus::name)) continue;
      status.nodes.push_back({.name = member.name,
                              .host = member.host,
                              .state = member.drained ? NodeState::drained : NodeState::down});
    }
  }

  std::string state_of(const NodeStatus& node) const {
    const auto member = std::ranges::find(members, node.name, &Member::name);
    const bool resting = node.state == NodeState::drained || node.pid == 0;
    return resting && member != members.end() && member->standby ? "standby" : to_string(node.state);
  }
};

Json json_of(const std::vector<client::HeldAdapter>& adapters) {
  Json list = Json::array();
  for (const auto& held : adapters) {
    list.push_back({{"name", held.name}, {"fingerprint", held.fingerprint}, {"bytes", held.bytes}});
  }
  return list;
}

Json json_of(const client::WorkerStatus& worker) {
  const client::PoolStatus& pool = worker.pool;
  return {{"device", worker.device},
          {"group", worker.group},
          {"shard", worker.shard},
          {"shards", worker.shards},
          {"progressing", worker.progressing},
          {"running", worker.running},
          {"waiting", worker.waiting},
          {"completed", worker.completed},
          {"steps", worker.steps},
          {"preemptions", worker.preemptions},
          {"prompt_tokens", worker.prompt_tokens},
          {"cached_prompt_tokens", worker.cached_prompt_tokens},
          {"generated_tokens", worker.generated_tokens},
          {"adapter_hits", worker.adapter_hits},
          {"adapter_misses", worker.adapter_misses},
          {"most_adapters_in_step", worker.most_adapters_in_step},
          {"max_context", worker.max_context},
          {"max_running", worker.max_running},
          {"weight_bytes", worker.weight_bytes},
          {"workspace_bytes", worker.workspace_bytes},
          {"graph_bytes", worker.graph_bytes},
          {"pool",
           {{"total_bytes", pool.total_bytes},
            {"free_bytes", pool.free_bytes},
            {"kv_bytes", pool.kv_bytes},
            {"cached_bytes", pool.cached_bytes},
            {"adapter_bytes", pool.adapter_bytes},
            {"page_bytes", pool.page_bytes}}},
          {"adapters_resident", worker.adapters_resident},
          {"adapters", json_of(worker.adapters)}};
}

Json json_of(const Overview& overview) {
  Json nodes = Json::array();
  for (const NodeStatus& node : overview.status.nodes) {
    const client::CacheStatus& cache = node.cache;
    Json workers = Json::array();
    for (const auto& worker : node.workers) workers.push_back(json_of(worker));
    nodes.push_back({{"name", node.name},
                     {"host", node.host},
                     {"port", node.port},
                     {"pid", node.pid},
                     {"state", overview.state_of(node)},
                     {"head", node.head},
                     {"front", node.front},
                     {"open_requests", node.open_requests},
                     {"adapter_bytes_fetched", cache.bytes_fetched},
                     {"transport", cache.transport},
                     {"host_cache",
                      {{"total_bytes", cache.budget_bytes},
                       {"used_bytes", cache.used_bytes},
                       {"hits", cache.hits},
                       {"peer_fetches", cache.peer_fetches},
                       {"direct_fetches", cache.direct_fetches},
                       {"store_fetches", cache.store_fetches},
                       {"failed_fetches", cache.failed_fetches},
                       {"adapters", json_of(cache.adapters)}}},
                     {"workers", workers}});
  }
  const client::Status& status = overview.status;
  return {{"model", status.model},
          {"version", status.version},
          {"healthy", status.healthy},
          {"head_reachable", status.head_reachable},
          {"nodes", nodes}};
}

std::string names_of(const std::vector<client::HeldAdapter>& adapters) {
  std::string names;
  for (size_t i = 0; i < std::min(adapters.size(), kAdaptersShown); ++i)
    names += (i ? ", " : "") + adapters[i].name;
  if (adapters.size() > kAdaptersShown)
    names += fmt::format(" and {} more", adapters.size() - kAdaptersShown);
  return names.empty() ? "-" : names;
}

void print_overview(const Overview& overview) {
  using std::to_string;
  const client::Status& status = overview.status;
  fmt::print("{}: {}{}\n\n", status.model, status.healthy ? "serving" : "no worker serves",
             status.head_reachable ? "" : "; the head is away");
  std::vector<std::vector<std::string>> nodes = {
      {"NODE", "STATE", "HOST", "PID", "FETCHED", "OVER", "RAM", "IN RAM"}};
  std::vector<std::vector<std::string>> workers = {{"NODE", "DEVICE", "RUNNING", "WAITING", "DONE", "WEIGHTS",
                                                    "WORKSPACE", "GRAPHS", "POOL", "KV", "PREFIXES",
                                                    "ADAPTERS", "IN THE POOL"}};
  for (const NodeStatus& node : status.nodes) {
    const client::CacheStatus& cache = node.cache;
    nodes.push_back({node.name, overview.state_of(node), node.host, node.pid ? to_string(node.pid) : "-",
                     describe_bytes(cache.bytes_fetched), cache.transport.empty() ? "-" : cache.transport,
                     describe_bytes(cache.used_bytes), names_of(cache.adapters)});
    for (const auto& worker : node.workers) {
      const client::PoolStatus& pool = worker.pool;
      const std::string shard =
          worker.shards > 1 ? fmt::format(" (shard {} of {})", worker.shard, worker.group) : "";
      workers.push_back({node.name, worker.device + shard, to_string(worker.running),
                         to_string(worker.waiting), to_string(worker.completed),
                         describe_bytes(worker.weight_bytes), describe_bytes(worker.workspace_bytes),
                         describe_bytes(worker.graph_bytes), describe_bytes(pool.total_bytes),
                         describe_bytes(pool.kv_bytes), describe_bytes(pool.cached_bytes),
                         describe_bytes(pool.adapter_bytes), names_of(worker.adapters)});
    }
  }
  print_table(nodes);
  fmt::print("\n");
  print_table(workers);
}

void run_status(const StatusArguments& arguments) {
  const auto record = load_record<ClusterRecord>(StateDir(read_state_dir(arguments.file)).record());
  const Overview overview(connect_to_cluster(arguments.file).status(),
                          record.value_or(ClusterRecord{}).members);
  if (arguments.json) {
    print_json(json_of(overview));
  } else {
    print_overview(overview);
  }
}

}  // namespace

void add_status_command(const Command& program) {
  const Command command = program.subcommand("status", "Show the nodes, their memory and their adapters");
  auto& arguments = command.runs(run_status);
  take_cluster(command, arguments.file);
  command.flag("--json", "As JSON, with every figure", arguments.json);
}

}  // namespace troupe
