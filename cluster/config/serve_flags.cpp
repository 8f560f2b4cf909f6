#include "cluster/config/serve_flags.h"

#include <algorithm>
#include <set>

#include "cluster/config/groups.h"
#include "cluster/config/triton.h"
#include "runtime/common/error.h"
#include "runtime/common/json.h"
#include "runtime/source/source.h"
#include "runtime/store/store.h"

namespace troupe {
namespace {

using Takes = ServeFlag::Takes;
using Setup = ServeSetup&;
using Given = const GivenFlag&;

NodeConfig& only_node(Setup setup) { return setup.config.nodes[0]; }

int count_of(Given flag) { return static_cast<int>(parse_integer(flag.value, 1, 1 << 30)); }

bool is_on(Given flag) {
  const std::string value = lower_case(flag.value);
  if (value != "true" && value != "false") refuse("'{}' is neither true nor false", flag.value);
  return value == "true";
}

// As in the other servers, OWNER/NAME is on the hub unless it is a folder.
void declare_adapter(Setup setup, const std::string& name, const std::string& given) {
  check_adapter_name(name);
  if (given.empty()) refuse("adapter '{}' has no path", name);
  std::string source = locate_model(given, {});
  if (!source.starts_with('/') && !is_remote_source(source)) {
    source = std::ranges::count(source, '/') == 1 ? "hf://" + source : locate_source(source, {});
  }
  if (!setup.config.adapters.emplace(name, source).second) refuse("two adapters are named '{}'", name);
}

void declare_lora_module(Setup setup, Given flag) {
  if (flag.value.starts_with('{')) {
    const Json module = parse_json(flag.value, "an adapter");
    const auto field = [&](const char* key) {
      if (!module.contains(key) || !module[key].is_string())
        refuse("{} lacks the string \"{}\"", flag.value, key);
      return module[key].get<std::string>();
    };
    return declare_adapter(setup, field("name"), field("path"));
  }
  const size_t equals = flag.value.find('=');
  if (equals == std::string::npos) refuse("'{}' is not NAME=PATH", flag.value);
  declare_adapter(setup, flag.value.substr(0, equals), flag.value.substr(equals + 1));
}

void declare_lmdeploy_adapter(Setup setup, Given flag) {
  std::error_code ignored;
  const bool named =
      flag.value.find('=') != std::string::npos && !std::filesystem::exists(flag.value, ignored);
  named ? declare_lora_module(setup, flag) : declare_adapter(setup, "default", flag.value);
}

void add_api_key(Setup setup, Given flag) {
  auto& tenants = setup.config.front.tenants;
  const std::string name = tenants.empty() ? "default" : fmt::format("key{}", tenants.size() + 1);
  tenants.push_back({.name = name, .key = flag.value, .admin = true});
}

// "bitsandbytes" is NF4 for vLLM's --quantization, but 8-bit integers for LoRAX's --quantize.
void set_quantization(Setup setup, Given flag) {
  const bool nf4 = flag.name != "--quantize" && lower_case(flag.value) == "bitsandbytes";
  setup.config.shared.quantization = nf4 ? "nf4" : parse_quantization(flag.value);
}

void check_dtype(Setup setup, Given flag) {
  const std::string type = lower_case(flag.value);
  if (type == "half" || type == "float16") {
    setup.notes.push_back(fmt::format("{} {}: Troupe computes in bfloat16", flag.name, flag.value));
  } else if (type != "auto" && type != "bfloat16") {
    refuse("{} is not supported; Troupe computes in bfloat16", flag.value);
  }
}

// vLLM gives the origins as a JSON list, whose brackets the command line's parser may have taken off.
void allow_origins(Setup setup, Given flag) {
  std::string origins = flag.value;
  std::erase_if(origins, [](char c) { return c == '"'; });
  if (origins.starts_with('[') && origins.ends_with(']')) origins = origins.substr(1, origins.size() - 2);
  for (const std::string& origin : split_list(origins)) setup.config.front.allowed_origins.push_back(origin);
}

std::vector<ServeFlag> own_flags() {
  return {
      {{"--model", "--model-id", "--model-repository"},
       Takes::value,
       "In place of MODEL",
       [](Setup s, Given f) { s.config.shared.model = f.value; }},
      {{"--revision"}, Takes::value, "Of a model on the hub", [](Setup s, Given f) { s.revision = f.value; }},
      {{"--served-model-name", "--model-name"},
       Takes::value,
       "The base model's name in requests",
       [](Setup s, Given f) { check_adapter_name(s.config.shared.name = f.value); }},
      {{"--host", "--hostname", "--server-name", "--http-address"},
       Takes::value,
       "Default: 127.0.0.1",
       [](Setup s, Given f) { check_host(only_node(s).http->host = f.value); }},
      {{"--port", "-p", "--server-port", "--http-port"},
       Takes::value,
       "Default: 8000",
       [](Setup s, Given f) { only_node(s).http->port = parse_integer(f.value, 0, UINT16_MAX); }},
      {{"--lora-modules"}, Takes::values, "Adapters, each as NAME=PATH or as JSON", declare_lora_module},
      {{"--adapter-dir"},
       Takes::value,
       "Where requests may load adapters from; default: the working folder and the adapters' parents",
       [](Setup s, Given f) { s.config.adapter_dirs.push_back(absolute_from({}, f.value)); }},
      {{"--devices", "--device"},
       Takes::value,
       "Such as cuda:0,cuda:1 or cpu; default: auto",
       [](Setup s, Given f) { only_node(s).devices = parse_devices({f.value}); }},
      {{"--tensor-parallel-size", "--tp", "--num-shard"},
       Takes::value,
       "Devices that hold one model together",
       [](Setup s, Given f) { s.config.shared.tensor_parallel = parse_integer(f.value, 1, 4096); }},
      {{"--quantization", "-q", "--quantize"},
       Takes::value,
       "nf4 or fp8; a quantised checkpoint needs none",
       set_quantization},
      {{"--kv-cache-dtype"},
       Takes::value,
       "bf16 (the default) or fp8",
       [](Setup s, Given f) { s.config.shared.kv_cache = parse_kv_cache(f.value); }},
      {{"--speculation"},
       Takes::value,
       "auto (the default) or off",
       [](Setup s, Given f) { s.config.shared.speculation = parse_speculation(f.value); }},
      {{"--pool"},
       Takes::value,
       "KV cache and adapters of each worker, such as 8GiB",
       [](Setup s, Given f) { only_node(s).pool_bytes = parse_size(f.value); }},
      {{"--gpu-memory-utilization", "--cuda-memory-fraction"},
       Takes::value,
       "The share of a device to use",
       [](Setup s, Given f) { only_node(s).memory_fraction = parse_number(f.value, 0.01, 1); }},
      {{"--host-cache"},
       Takes::value,
       "Adapters in RAM",
       [](Setup s, Given f) { only_node(s).host_cache_bytes = parse_size(f.value); }},
      {{"--threads"},
       Takes::value,
       "Of each CPU worker",
       [](Setup s, Given f) { only_node(s).threads = parse_integer(f.value, 1, 4096); }},
      {{"--max-model-len", "--max-total-tokens", "--session-len"},
       Takes::value,
       "Tokens of a prompt and its answer",
       [](Setup s, Given f) { s.config.shared.max_context = count_of(f); }},
      {{"--max-num-batched-tokens", "--max-batch-prefill-tokens", "--max-prefill-token-num"},
       Takes::value,
       "Tokens in one step",
       [](Setup s, Given f) { s.config.shared.step_tokens = count_of(f); }},
      {{"--max-num-seqs", "--max-batch-size"},
       Takes::value,
       "Requests in one step",
       [](Setup s, Given f) { s.config.shared.max_running = count_of(f); }},
      {{"--no-enable-prefix-caching"},
       Takes::nothing,
       "Turn the prefix cache off",
       [](Setup s, Given f) { s.config.shared.prefix_cache = !is_on(f); }},
      {{"--api-key", "--api-keys"}, Takes::values, "Keys, one of which each request must bring", add_api_key},
      {{"--ssl-certfile"},
       Takes::value,
       "For HTTPS",
       [](Setup s, Given f) { s.config.front.certificate = absolute_from({}, f.value); }},
      {{"--ssl-keyfile"},
       Takes::value,
       "For HTTPS",
       [](Setup s, Given f) { s.config.front.private_key = absolute_from({}, f.value); }},
      {{"--allowed-origins", "--allow-origins", "--cors-allow-origin"},
       Takes::values,
       "Web pages that may call this server",
       allow_origins},
      {{"--generation-config"},
       Takes::value,
       "auto: the base's generation_config.json sets defaults too; vllm: no such file does",
       [](Setup s, Given f) {
         s.config.front.generation_config =
             parse_choice(f.value, {"auto", "vllm"}) == "auto" ? "auto" : "ignore";
       }},
      {{"--logprobs-mode"},
       Takes::value,
       "raw_logprobs (the default), or processed_logprobs: after penalties, temperature and filters",
       [](Setup s, Given f) {
         s.config.front.logprobs_mode =
             parse_choice(f.value, {"raw_logprobs", "processed_logprobs"}) == "raw_logprobs" ? "raw"
                                                                                             : "processed";
       }},
      {{"--reasoning-parser"},
       Takes::value,
       "With any name: chat completions give thinking apart from content",
       [](Setup s, Given f) { s.config.front.reasoning = !f.value.empty(); }},
      {{"--log-format"},
       Takes::value,
       "text (the default) or json",
       [](Setup s, Given f) { s.config.shared.json_logs = is_json_log_format(f.value); }},
      {{"--log-level", "--uvicorn-log-level"},
       Takes::value,
       "debug, info (the default), warning or error",
       [](Setup s, Given f) { s.config.shared.log_level = parse_log_level(f.value); }},
      {{"--state-dir"},
       Takes::value,
       "Keeps adapters across restarts; default: a temporary folder",
       [](Setup s, Given f) { s.config.state_dir = absolute_from({}, f.value); }},
  };
}

std::vector<ServeFlag> foreign_flags() {
  const auto unneeded = [](std::vector<std::string> names, Takes takes, const std::string& why) {
    return ServeFlag{std::move(names), takes, "Not needed: " + why, [why](Setup s, Given f) {
                       s.notes.push_back(fmt::format("{} is not needed: {}", f.name, why));
                     }};
  };
  return {
      {{"--adapters"}, Takes::values, "PATH, named default, or several NAME=PATH", declare_lmdeploy_adapter},
      {{"--preloaded-adapter-ids"},
       Takes::values,
       "Adapters, named by their ids",
       [](Setup s, Given f) {
         for (const std::string& id : split_list(f.value)) declare_adapter(s, id, id);
       }},
      {{"--enable-prefix-caching"},
       Takes::nothing,
       "The default",
       [](Setup s, Given f) { s.config.shared.prefix_cache = is_on(f); }},
      {{"--json-output"},
       Takes::nothing,
       "As --log-format json",
       [](Setup s, Given f) { s.config.shared.json_logs = is_on(f); }},
      {{"--load-format"},
       Takes::value,
       "auto, safetensors, or dummy for random weights",
       [](Setup s, Given f) {
         s.config.shared.random_weights =
             parse_choice(f.value, {"auto", "safetensors", "bitsandbytes", "dummy"}) == "dummy";
       }},
      {{"--dtype"}, Takes::value, "auto, bfloat16 or float16", check_dtype},
      {{"--adapter-id"},
       Takes::value,
       "Not supported",
       [](Setup, Given) {
         refuse("a request that names no adapter gets the base model; use --preloaded-adapter-ids");
       }},
      unneeded({"--enable-lora"}, Takes::nothing, "adapters are always on"),
      unneeded({"--max-loras", "--max-lora-rank", "--max-cpu-loras", "--max-active-adapters",
                "--adapter-memory-fraction"},
               Takes::value, "adapters of any rank and number share the pool"),
      unneeded({"--trust-remote-code"}, Takes::nothing, "no code from a model is run"),
      unneeded({"--max-input-length"}, Takes::value,
               "a prompt may fill the context, which --max-total-tokens limits"),
      unneeded({"--max-batch-total-tokens", "--cache-max-entry-count", "--block-size", "--swap-space"},
               Takes::value, "--pool sizes the KV cache"),
      unneeded({"--sharded"}, Takes::value, "--num-shard says how many"),
      unneeded({"--max-concurrent-requests"}, Takes::value, "requests queue until 4,096 wait"),
      unneeded({"--backend", "--distributed-executor-backend"}, Takes::value, "there is one engine"),
      unneeded({"--enforce-eager", "--enable-chunked-prefill"}, Takes::nothing,
               "the engine chooses how to run a step"),
      unneeded({"--enable-auto-tool-choice"}, Takes::nothing, "tool calls are always parsed"),
      unneeded({"--tool-call-parser"}, Takes::value,
               "tool calls are always parsed, in each of the forms in docs/agents.md"),
      unneeded({"--disable-log-requests", "--disable-log-stats"}, Takes::nothing,
               "logs hold no prompts; see --log-level"),
  };
}

void apply_flag(Setup setup, Given given) {
  const auto& flags = serve_flags();
  const auto flag = std::ranges::find_if(
      flags, [&](const ServeFlag& known) { return std::ranges::count(known.names, given.name); });
  try {
    if (flag == flags.end()) refuse("this engine argument of model.json is not supported");
    flag->apply(setup, given);
  } catch (const Error& error) {
    refuse("{}: {}", given.name, error.what());
  }
}

ServeSetup apply_flags(const std::vector<GivenFlag>& flags) {
  ServeSetup setup{{.folder = std::filesystem::current_path(),
                    .adapter_dirs_setting = "--adapter-dir",
                    .nodes = {{.name = "head", .http = kDefaultHttp}}}};
  for (Given flag : flags) apply_flag(setup, flag);
  return setup;
}

void fill_in_defaults(Setup setup) {
  ClusterConfig& config = setup.config;
  if (auto& devices = only_node(setup).devices; devices == std::vector<std::string>{"cpu"}) {
    devices = devices_for_auto(devices, config.shared.tensor_parallel);
  }
  if (config.shared.name.empty()) config.shared.name = config.shared.model;
  config.shared.model = locate_model(config.shared.model, {});
  if (!setup.revision.empty()) {
    if (config.shared.model.starts_with('/')) refuse("--revision: the model is a folder, not on the hub");
    config.shared.model += "@" + setup.revision;
  }
  if (!config.adapter_dirs.empty()) return;
  config.adapter_dirs = {config.folder};
  std::set<std::filesystem::path> listed = {config.folder};
  for (const auto& [name, source] : config.adapters) {
    const std::filesystem::path parent = std::filesystem::path(source).parent_path();
    if (!is_remote_source(source) && listed.insert(parent).second) config.adapter_dirs.push_back(parent);
  }
}

}  // namespace

const std::vector<ServeFlag>& serve_flags() {
  static const std::vector<ServeFlag> all = [] {
    std::vector<ServeFlag> flags = own_flags();
    for (ServeFlag& flag : foreign_flags()) {
      flag.foreign = true;
      flags.push_back(std::move(flag));
    }
    return flags;
  }();
  return all;
}

ServeSetup read_serve_flags(const std::vector<GivenFlag>& given) {
  const auto names_model = [](Given flag) {
    return std::ranges::count(serve_flags()[0].names, flag.name) > 0;
  };
  if (std::ranges::count_if(given, names_model) != 1) refuse("give one model: a folder or a hub id");
  const std::string& model = std::ranges::find_if(given, names_model)->value;
  if (model.empty()) refuse("the model's name is empty");

  std::vector<GivenFlag> flags = read_triton_repository(absolute_from({}, model));
  const bool triton = !flags.empty();
  std::ranges::copy_if(given, std::back_inserter(flags),
                       [&](Given flag) { return !triton || !names_model(flag); });
  ServeSetup setup = apply_flags(flags);
  fill_in_defaults(setup);
  check_config(setup.config);
  return setup;
}

}  // namespace troupe
