#include "cluster/command/commands.h"
#include "cluster/launch/device_plans.h"
#include "runtime/common/json.h"

namespace troupe {
namespace {

struct PlanArguments {
  std::string file;
  uint64_t gpu_memory = 0;
  bool json = false;
};

void print_plans_as_json(const std::vector<DevicePlan>& devices) {
  Json list = Json::array();
  for (const auto& [node, device, shard, memory_bytes, plan] : devices) {
    list.push_back({{"node", node}, {"device", device}, {"shard", shard}});
    if (!plan) continue;
    list.back().update(Json{{"memory_bytes", memory_bytes},
                            {"weight_bytes", plan->weight_bytes},
                            {"workspace_bytes", plan->workspace_bytes},
                            {"graph_bytes", plan->graph_bytes},
                            {"pool_bytes", plan->pool_bytes()},
                            {"state_bytes", plan->state_bytes()},
                            {"total_bytes", plan->total_bytes()},
                            {"tokens", plan->tokens()},
                            {"adapters", plan->adapters()},
                            {"max_context", plan->max_context}});
  }
  print_json({{"devices", list}});
}

void print_plans(const std::vector<DevicePlan>& devices) {
  using std::to_string;
  std::vector<std::vector<std::string>> rows = {{"NODE", "DEVICE", "SHARD", "MEMORY", "WEIGHTS", "WORKSPACE",
                                                 "GRAPHS", "POOL", "TOKENS", "ADAPTERS", "CONTEXT"}};
  bool complete = true;
  size_t state_bytes = 0;
  for (const auto& [node, device, shard, memory_bytes, plan] : devices) {
    auto& row = rows.emplace_back(
        std::vector{node, device, to_string(shard), plan ? describe_bytes(memory_bytes) : "unknown"});
    complete &= plan.has_value();
    if (!plan) continue;
    state_bytes = std::max(state_bytes, plan->state_bytes());
    for (const size_t bytes :
         {plan->weight_bytes, plan->workspace_bytes, plan->graph_bytes, plan->pool_bytes()}) {
      row.push_back(describe_bytes(bytes));
    }
    row.insert(row.end(),
               {to_string(plan->tokens()), to_string(plan->adapters()), to_string(plan->max_context)});
  }
  print_table(rows);
  fmt::print(
      "\nA pool holds that many tokens, or that many adapters of rank 16 on all projections, or a mix.\n");
  if (state_bytes > 0)
    fmt::print("Each running request also takes {} of it for its recurrent state.\n",
               describe_bytes(state_bytes));
  if (!complete) fmt::print("For the GPUs of other machines, give --gpu-memory.\n");
}

void run_plan(const PlanArguments& arguments) {
  const ClusterConfig config = read_config(arguments.file);
  const auto devices =
      plan_devices(config, resolve_model(config.shared.model, ModelFiles::text), arguments.gpu_memory);
  arguments.json ? print_plans_as_json(devices) : print_plans(devices);
}

}  // namespace

void add_plan_command(const Command& program) {
  const Command command =
      program.subcommand("plan", "Show where each device's memory will go; starts nothing");
  auto& arguments = command.runs(run_plan);
  command.option("nodes.yaml", "The cluster's file", arguments.file).required();
  command.option("--gpu-memory", "Of each GPU, such as 80GiB, for hardware that isn't here",
                 [&](const std::string& text) { arguments.gpu_memory = parse_size(text); });
  command.flag("--json", "As JSON", arguments.json);
}

}  // namespace troupe
