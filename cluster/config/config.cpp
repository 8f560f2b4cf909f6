#include "cluster/config/config.h"

#include <algorithm>
#include <cstdlib>
#include <set>

#include "actors/tenancy/tenant.h"
#include "cluster/config/heads.h"
#include "cluster/config/setting.h"
#include "runtime/common/files.h"
#include "runtime/common/letter_case.h"
#include "runtime/source/source.h"
#include "runtime/store/store.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe {
namespace {

namespace fs = std::filesystem;
using Value = const Setting&;

constexpr int kMaxNodes = 4096;
constexpr int kMaxCount = 1 << 30;
constexpr char kDefaultStateDir[] = ".troupe";

// Readers that store a value in a field.
Setting::Reader into(std::string& field) {
  return [&field](Value value) { field = value.text(); };
}
Setting::Reader into(bool& field) {
  return [&field](Value value) { field = value.flag(); };
}
Setting::Reader into(int& count) {
  return [&count](Value value) {
    count = value.parsed([](std::string_view text) { return parse_count(text, kMaxCount); });
  };
}
Setting::Reader into(uint16_t& port) {
  return [&port](Value value) { port = value.integer(0, UINT16_MAX); };
}
Setting::Reader into(std::vector<std::string>& field) {
  return [&field](Value value) { field = value.texts(); };
}
Setting::Reader choice_into(std::string& field, const std::vector<std::string>& choices) {
  return [&field, choices](Value value) {
    field = value.parsed([&](std::string_view text) { return parse_choice(text, choices); });
  };
}
Setting::Reader size_into(uint64_t& bytes) {
  return [&bytes](Value value) { bytes = value.parsed(parse_size); };
}
Setting::Reader duration_into(double& seconds, double least = 0) {
  return [&seconds, least](Value value) {
    seconds = value.parsed(parse_duration);
    if (seconds < least) value.reject(fmt::format("must be at least {} s", least));
  };
}

template <class Check>
std::string checked_text(Value value, Check check) {
  value.parsed(check);
  return value.text();
}

std::string json_object_text(Value value) {
  value.entries();  // refuses anything but a mapping
  return value.json().dump();
}

std::string from_environment(Value value) {
  const std::string name = value.text();
  const char* found = std::getenv(name.c_str());
  std::string text = found ? found : "";
  text.erase(text.find_last_not_of(" \r\n") + 1);  // a Kubernetes Secret may end with a newline
  if (text.empty()) value.reject(fmt::format("the environment variable {} is not set", name));
  return text;
}

std::optional<Address> read_address_or_off(Value value) {
  if (value.text() != "0" && as_switch(value.text()) == false) return std::nullopt;
  return value.parsed(parse_address);
}

NodeConfig read_node(Value entry) {
  NodeConfig node;
  entry.read({
      {"name", [&](Value v) { node.name = checked_text(v, check_node_name); }},
      {"host", [&](Value v) { node.host = ascii_lower(checked_text(v, check_host)); }},
      {"ssh", into(node.ssh)},
      {"state_dir", into(node.state_dir)},
      {"devices",
       [&](Value v) { node.devices = v.located([given = v.texts()] { return parse_devices(given); }); }},
      {"pool", size_into(node.pool_bytes)},
      {"memory_fraction", [&](Value v) { node.memory_fraction = v.number(0.01, 1); }},
      {"host_cache", size_into(node.host_cache_bytes)},
      {"threads", [&](Value v) { node.threads = v.integer(1, 4096); }},
      {"port", into(node.port)},
      {"transfer_port", into(node.transfer_port)},
      {"http", [&](Value v) { node.http = read_address_or_off(v); }},
      {"grpc", [&](Value v) { node.grpc = read_address_or_off(v); }},
      {"standby", into(node.standby)},
      {"head", into(node.head)},
      {"head_port", into(node.head_port)},
  });
  if (node.name.empty()) entry.reject("a node needs a name");
  if (node.pool_bytes && node.memory_fraction > 0) entry.reject("give pool or memory_fraction, not both");
  if (node.standby && node.devices.empty()) entry.reject("a standby node needs devices");
  return node;
}

std::vector<NodeConfig> read_nodes(Value list) {
  const std::vector<Setting> entries = list.items();
  if (entries.empty() || entries.size() > kMaxNodes)
    list.reject(fmt::format("list 1 to {} nodes", kMaxNodes));
  std::vector<NodeConfig> nodes;
  std::set<std::string> names;
  std::map<std::string, NodeConfig> first_on_host;
  for (Value entry : entries) {
    const NodeConfig node = read_node(entry);
    if (nodes.empty() && node.standby) entry.reject("the first node is the head, and can't be on standby");
    if (!names.insert(node.name).second) entry.reject(fmt::format("two nodes are named '{}'", node.name));
    const NodeConfig& first = first_on_host.emplace(node.host, node).first->second;
    if (first.ssh != node.ssh || first.state_dir != node.state_dir) {
      entry.reject(fmt::format("'{}' and '{}' share a host, so their ssh and state_dir must be the same",
                               first.name, node.name));
    }
    nodes.push_back(node);
  }
  return nodes;
}

std::vector<std::string> read_sources(Value list, const fs::path& folder) {
  std::vector<std::string> sources = list.texts();
  for (std::string& source : sources) {
    if (is_relative_source(source)) source = absolute_from(folder, source);
  }
  return sources;
}

http::Tenant read_tenant(Value entry, const fs::path& folder) {
  http::Tenant tenant{.name = entry.key()};
  entry.read({
      {"key", into(tenant.key)},
      {"key_env", [&](Value v) { tenant.key = from_environment(v); }},
      {"adapters", into(tenant.adapters)},
      {"sources", [&](Value v) { tenant.sources = read_sources(v, folder); }},
      {"requests_per_minute", [&](Value v) { tenant.requests_per_minute = v.number(0, 1e9); }},
      {"tokens_per_minute", [&](Value v) { tenant.tokens_per_minute = v.number(0, 1e12); }},
      {"weight", [&](Value v) { tenant.weight = v.number(0.001, 1000); }},
      {"admin", into(tenant.admin)},
  });
  entry.warn_if_blank("adapters", "the tenant may use every adapter; write [] for none");
  if (tenant.key.empty()) entry.reject("a tenant needs key or key_env");
  return tenant;
}

void read_limits(Value entry, http::Limits& limits) {
  entry.read({
      {"body", size_into(limits.body_bytes)},
      {"upload", size_into(limits.upload_bytes)},
      {"connections", into(limits.connections)},
      {"client_timeout",
       [&](Value v) { limits.client_timeout = in_whole_seconds(v.parsed(parse_duration)); }},
  });
}

AutoscaleConfig read_autoscale(Value entry) {
  AutoscaleConfig autoscale{.max_workers = 0};
  const auto command_into = [](std::vector<std::string>& words) {
    return [&words](Value value) {
      for (Value word : value.items()) words.push_back(word.text());
    };
  };
  entry.read({
      {"min", into(autoscale.min_workers)},
      {"max", into(autoscale.max_workers)},
      {"queue_delay", duration_into(autoscale.queue_delay_seconds)},
      {"pool_pressure", [&](Value v) { autoscale.pool_pressure = v.number(0.01, 1); }},
      {"start_timeout", duration_into(autoscale.start_timeout_seconds)},
      {"up_after", duration_into(autoscale.up_after_seconds)},
      {"down_after", duration_into(autoscale.down_after_seconds)},
      {"start", command_into(autoscale.start)},
      {"stop", command_into(autoscale.stop)},
  });
  if (autoscale.max_workers < autoscale.min_workers) entry.reject("max must be given, and be at least min");
  if (autoscale.start.empty() != autoscale.stop.empty()) entry.reject("give both start and stop, or neither");
  return autoscale;
}

void read_adapters(Value entries, ClusterConfig& config) {
  for (Value entry : entries.entries()) {
    entry.located([&] { check_adapter_name(entry.key()); });
    config.adapters[entry.key()] = locate_source(entry.text(), config.folder);
  }
}

fs::path folder_of(const fs::path& file) { return fs::absolute(file).lexically_normal().parent_path(); }

}  // namespace

void check_config(const ClusterConfig& config) {
  if (config.shared.model.empty()) refuse("the key 'model' is required");
  const auto check_base_name = [&](const std::string& name) {
    if (config.adapters.contains(name)) refuse("'{}' names both the base model and an adapter", name);
  };
  check_base_name(config.shared.name);
  std::ranges::for_each(config.front.other_names, check_base_name);
  const bool standby = std::ranges::any_of(config.nodes, &NodeConfig::standby);
  if (standby && !config.autoscale) refuse("standby nodes need the key 'autoscale'");
  if (config.autoscale && !standby && config.autoscale->start.empty()) {
    refuse("autoscale needs nodes with 'standby: true', or start and stop commands");
  }
  check_heads(config);
  for (const NodeConfig& node : config.nodes) {
    if (node.grpc && !node.http) refuse("node '{}' has grpc, which needs http too", node.name);
  }
  http::check_options(config.front);
}

ClusterConfig read_config(const fs::path& file) {
  ClusterConfig config{.folder = folder_of(file), .nodes = {{.name = "head"}}};
  config.state_dir = config.folder / kDefaultStateDir;
  SharedConfig& shared = config.shared;
  std::optional<Address> http = kDefaultHttp;
  std::optional<Address> grpc;
  const auto path_into = [&](fs::path& path) {
    return [&](Value value) { path = absolute_from(config.folder, value.text()); };
  };
  const auto add_admin = [&](const std::string& key) {
    config.front.tenants.push_back({.name = "default", .key = key, .admin = true});
  };

  const Setting whole = Setting::load(file);
  whole.read({
      {"model", into(shared.model)},
      {"name", [&](Value v) { shared.name = checked_text(v, check_adapter_name); }},
      {"http", [&](Value v) { http = read_address_or_off(v); }},
      {"grpc", [&](Value v) { grpc = read_address_or_off(v); }},
      {"state_dir", path_into(config.state_dir)},
      {"tensor_parallel", [&](Value v) { shared.tensor_parallel = v.integer(1, kMaxNodes); }},
      {"quantization", [&](Value v) { shared.quantization = v.parsed(parse_quantization); }},
      {"kv_cache", [&](Value v) { shared.kv_cache = v.parsed(parse_kv_cache); }},
      {"speculation", [&](Value v) { shared.speculation = v.parsed(parse_speculation); }},
      {"max_context", [&](Value v) { shared.max_context = v.parsed(parse_context); }},
      {"step_tokens", into(shared.step_tokens)},
      {"max_running", into(shared.max_running)},
      {"prefix_cache", into(shared.prefix_cache)},
      {"random_weights", into(shared.random_weights)},
      {"grace", duration_into(shared.grace_seconds)},
      {"peer_timeout", duration_into(shared.peer_timeout_seconds, 0.1)},
      {"step_timeout", duration_into(shared.step_timeout_seconds, 1)},
      {"log_format", [&](Value v) { shared.json_logs = v.parsed(is_json_log_format); }},
      {"log_level", [&](Value v) { shared.log_level = v.parsed(parse_log_level); }},
      {"adapters", [&](Value v) { read_adapters(v, config); }},
      {"adapter_dirs",
       [&](Value v) {
         for (const std::string& dir : v.texts())
           config.adapter_dirs.push_back(absolute_from(config.folder, dir));
       }},
      {"api_key", [&](Value v) { add_admin(v.text()); }},
      {"api_key_env", [&](Value v) { add_admin(from_environment(v)); }},
      {"tenants",
       [&](Value v) {
         for (Value entry : v.entries()) config.front.tenants.push_back(read_tenant(entry, config.folder));
       }},
      {"https",
       [&](Value v) {
         v.read({{"certificate", path_into(config.front.certificate)},
                 {"key", path_into(config.front.private_key)}});
       }},
      {"allowed_origins", into(config.front.allowed_origins)},
      {"limits", [&](Value v) { read_limits(v, config.front.limits); }},
      {"generation_config", choice_into(config.front.generation_config, {"adapters", "auto", "ignore"})},
      {"logprobs_mode", choice_into(config.front.logprobs_mode, {"raw", "processed"})},
      {"reasoning", into(config.front.reasoning)},
      {"other_names",
       [&](Value v) {
         for (const std::string& name : config.front.other_names = v.texts())
           v.located([&] { check_adapter_name(name); });
       }},
      {"root_path", [&](Value v) { config.front.root_path = v.parsed(parse_root_path); }},
      {"chat_template",
       [&](Value v) {
         shared.chat_template = v.parsed(
             [&](const std::string& path) { return read_chat_template(absolute_from(config.folder, path)); });
       }},
      {"chat_template_kwargs", [&](Value v) { config.front.chat_template_kwargs = json_object_text(v); }},
      {"ssh_options", into(config.ssh_options)},
      {"join_port", into(config.join_port)},
      {"etcd", [&](Value v) { read_etcd_endpoints(v, config.etcd); }},
      {"etcd_prefix", [&](Value v) { config.etcd.prefix = v.parsed(parse_etcd_prefix); }},
      {"etcd_tls", [&](Value v) { read_etcd_tls(v, config.folder, config.etcd); }},
      {"store_bucket", [&](Value v) { config.store_bucket = v.parsed(parse_store_bucket); }},
      {"autoscale", [&](Value v) { config.autoscale = read_autoscale(v); }},
      {"nodes", [&](Value v) { config.nodes = read_nodes(v); }},
  });

  for (const char* key : {"api_key", "api_key_env"}) whole.warn_if_blank(key, "no key is set");
  if (shared.name.empty()) shared.name = shared.model;
  if (!config.nodes[0].http) config.nodes[0].http = http;
  if (!config.nodes[0].grpc) config.nodes[0].grpc = grpc;
  try {
    check_config(config);
  } catch (const Error& error) {
    refuse("{}: {}", file.string(), error.what());
  }
  shared.model = locate_model(shared.model, config.folder);
  return config;
}

fs::path read_state_dir(const fs::path& file) {
  if (fs::is_directory(file)) return absolute_from({}, file);
  for (Value entry : Setting::load(file).entries()) {
    if (entry.has_key("state_dir") && !entry.is_null()) return absolute_from(folder_of(file), entry.text());
  }
  return folder_of(file) / kDefaultStateDir;
}

std::string read_chat_template(const fs::path& file) {
  constexpr size_t kMaxTemplateBytes = 1 << 20;
  std::string text = read_file(file, kMaxTemplateBytes);
  if (text.empty() || !unicode::is_valid(text))
    refuse("{} must hold a Jinja template in UTF-8", file.string());
  return text;
}

std::string locate_source(const std::string& source, const fs::path& folder) {
  return is_remote_source(source) ? source : absolute_from(folder, source).string();
}

std::string locate_model(const std::string& model, const fs::path& folder) {
  const std::string located = locate_source(model, folder);
  std::error_code ignored;
  const bool is_path = model.starts_with('.') || model.starts_with('~') || fs::exists(located, ignored);
  return is_path ? located : model;
}

}  // namespace troupe
