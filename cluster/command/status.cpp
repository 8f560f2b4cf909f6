#include <fmt/core.h>

#include <algorithm>

#include "cluster/command/commands.h"
#include "cluster/command/target.h"
#include "cluster/http/status_document.h"
#include "runtime/common/json.h"
#include "runtime/engine/memory_plan.h"

namespace troupe {
namespace {

using client::NodeState;
using client::NodeStatus;

constexpr size_t kAdaptersShown = 8;  // in the table, for each pool or cache

struct StatusArguments {
  Target target;
  bool json = false;
};

// The head lists only the nodes that it has met, so the record adds those that should be there.
Json overview(const Target& target) {
  const std::vector<Member> members = target.record().members;
  client::Status status = target.client().status();
  std::erase_if(status.nodes, [&](const NodeStatus& node) {
    return node.state == NodeState::drained && !std::ranges::count(members, node.name, &Member::name);
  });
  for (const Member& member : members) {
    if (std::ranges::count(status.nodes, member.name, &NodeStatus::name)) continue;
    status.nodes.push_back({.name = member.name,
                            .host = member.host,
                            .state = member.drained ? NodeState::drained : NodeState::down});
  }
  Json document = http::status_json(status, {.admin = true});
  for (Json& node : document["nodes"]) {
    const auto member = std::ranges::find(members, node["name"].get<std::string>(), &Member::name);
    const bool resting = node["state"] == "drained" || node["pid"] == 0;
    if (resting && member != members.end() && member->standby) node["state"] = "standby";
  }
  return document;
}

std::string names_of(const Json& adapters) {
  std::string names;
  for (size_t i = 0; i < std::min(adapters.size(), kAdaptersShown); ++i)
    names += (i ? ", " : "") + cell(adapters[i].at("name"));
  if (adapters.size() > kAdaptersShown)
    names += fmt::format(" and {} more", adapters.size() - kAdaptersShown);
  return names.empty() ? "-" : names;
}

std::vector<std::string> worker_row(const Json& node, const Json& worker) {
  const std::string shard =
      worker.at("shards") > 1
          ? fmt::format(" (shard {} of {})", cell(worker.at("shard")), cell(worker.at("group")))
          : "";
  std::vector<std::string> row = {cell(node.at("name")), cell(worker.at("device")) + shard};
  for (const char* count : {"running", "waiting", "completed"}) row.push_back(cell(worker.at(count)));
  for (const char* size : {"weight_bytes", "workspace_bytes", "graph_bytes"})
    row.push_back(describe_bytes(worker.at(size)));
  for (const char* size : {"total_bytes", "kv_bytes", "cached_bytes", "adapter_bytes"})
    row.push_back(describe_bytes(worker.at("pool").at(size)));
  row.push_back(names_of(worker.at("adapters")));
  return row;
}

void print_overview(const Json& status) {
  fmt::print("{}: {}{}\n\n", cell(status.at("model")),
             status.at("healthy") == true ? "serving" : "no worker serves",
             status.at("head_reachable") == true ? "" : "; the head is away");
  std::vector<std::vector<std::string>> nodes = {
      {"NODE", "STATE", "HOST", "PID", "FETCHED", "OVER", "RAM", "IN RAM"}};
  std::vector<std::vector<std::string>> workers = {{"NODE", "DEVICE", "RUNNING", "WAITING", "DONE", "WEIGHTS",
                                                    "WORKSPACE", "GRAPHS", "POOL", "KV", "PREFIXES",
                                                    "ADAPTERS", "IN THE POOL"}};
  for (const Json& node : status.at("nodes")) {
    const Json& cache = node.at("host_cache");
    nodes.push_back({cell(node.at("name")), cell(node.at("state")), cell(node.at("host")),
                     node.at("pid") == 0 ? "-" : cell(node.at("pid")),
                     describe_bytes(node.at("adapter_bytes_fetched")), cell(node.at("transport")),
                     describe_bytes(cache.at("used_bytes")), names_of(cache.at("adapters"))});
    for (const Json& worker : node.at("workers")) workers.push_back(worker_row(node, worker));
  }
  print_table(nodes);
  fmt::print("\n");
  print_table(workers);
}

void run_status(const StatusArguments& arguments) {
  const Target& target = arguments.target;
  const Json status = target.is_url() ? target.remote().get("status") : overview(target);
  arguments.json ? print_json(status) : print_overview(status);
}

}  // namespace

void add_status_command(const Command& program) {
  const Command command = program.subcommand("status", "Show the nodes, their memory and their adapters");
  auto& arguments = command.runs(run_status);
  take_target(command, arguments.target);
  command.flag("--json", "As JSON, with every figure", arguments.json);
}

}  // namespace troupe
