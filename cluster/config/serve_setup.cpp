// From the flags that were given to the settings of a cluster.

#include <algorithm>
#include <cstdlib>
#include <set>

#include "cluster/config/groups.h"
#include "cluster/config/serve_flags.h"
#include "cluster/config/triton.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

void apply_flag(ServeSetup& setup, GivenFlag given) {
  try {
    const ServeFlag* flag = find_serve_flag(given.name);
    if (!flag) refuse("this engine argument of model.json is not supported");
    const bool negated = !std::ranges::count(flag->names, given.name);
    if (flag->takes == ServeFlag::Takes::nothing)
      given.value = parse_switch(given.value) != negated ? "true" : "false";
    flag->apply(setup, given);
  } catch (const Error& error) {
    refuse("{}: {}", given.name, error.what());
  }
}

bool names_model(const GivenFlag& flag) { return find_serve_flag(flag.name) == find_serve_flag("--model"); }

ServeSetup apply_flags(std::vector<GivenFlag> flags) {
  // The model and its revision come first, since other flags are checked against them.
  std::stable_partition(flags.begin(), flags.end(),
                        [](const GivenFlag& flag) { return names_model(flag) || flag.name == "--revision"; });
  ServeSetup setup{{.folder = std::filesystem::current_path(),
                    .adapter_dirs_setting = "--adapter-dir",
                    .nodes = {{.name = "head", .http = kDefaultHttp}}}};
  for (const GivenFlag& flag : flags) apply_flag(setup, flag);
  return setup;
}

void settle_grpc(ServeSetup& setup, bool triton) {
  constexpr uint16_t kTritonPort = 8001;
  const auto& [allowed, host, port] = setup.grpc;
  const bool asked = allowed.value_or(port || !host.empty());
  if (!allowed.value_or(asked || triton)) return;
  NodeConfig& node = setup.config.nodes[0];
  node.grpc = {host.empty() ? node.http->host : host, port.value_or(kTritonPort)};
  node.grpc_if_free = !asked;
}

void fill_in_defaults(ServeSetup& setup) {
  ClusterConfig& config = setup.config;
  if (auto& devices = config.nodes[0].devices; devices == std::vector<std::string>{"cpu"}) {
    devices = devices_for_auto(devices, config.shared.tensor_parallel);
  }
  for (int gpu = 1; setup.any_gpus && gpu < config.shared.tensor_parallel; ++gpu)
    config.nodes[0].devices.push_back(fmt::format("cuda:{}", gpu));
  if (config.shared.name.empty()) config.shared.name = config.shared.model;
  config.shared.model = locate_model(config.shared.model, {});
  if (!setup.revision.empty()) {
    if (config.shared.model.starts_with('/')) refuse("--revision: the model is a folder, not on the hub");
    config.shared.model += "@" + setup.revision;
  }
  if (!config.adapter_dirs.empty()) return;
  config.adapter_dirs = {config.folder};
  if (const char* folder = std::getenv("VLLM_LORA_RESOLVER_CACHE_DIR"); folder && *folder)
    config.adapter_dirs.push_back(absolute_from({}, folder));
  std::set<std::filesystem::path> listed = {config.folder};
  for (const auto& [name, source] : config.adapters) {
    const std::filesystem::path parent = std::filesystem::path(source).parent_path();
    if (!is_remote_source(source) && listed.insert(parent).second) config.adapter_dirs.push_back(parent);
  }
}

}  // namespace

ServeSetup read_serve_flags(const std::vector<GivenFlag>& given) {
  if (std::ranges::count_if(given, names_model) != 1) refuse("give one model: a folder or a hub id");
  const std::string& model = std::ranges::find_if(given, names_model)->value;
  if (model.empty()) refuse("the model's name is empty");

  std::vector<GivenFlag> flags = read_triton_repository(absolute_from({}, model));
  const bool triton = !flags.empty();
  std::ranges::copy_if(given, std::back_inserter(flags),
                       [&](const GivenFlag& flag) { return !triton || !names_model(flag); });
  ServeSetup setup = apply_flags(std::move(flags));
  settle_grpc(setup, triton);
  fill_in_defaults(setup);
  check_config(setup.config);
  return setup;
}

}  // namespace troupe
