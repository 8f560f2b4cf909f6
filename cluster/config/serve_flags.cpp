#include "cluster/config/serve_flags.h"

#include <algorithm>
#include <cstdlib>

#include "cluster/config/foreign_flags.h"
#include "runtime/common/error.h"
#include "runtime/common/json.h"
#include "runtime/common/letter_case.h"
#include "runtime/source/source.h"
#include "runtime/store/store.h"

namespace troupe {
namespace {

using Takes = ServeFlag::Takes;
using Setup = ServeSetup&;
using Given = const GivenFlag&;

NodeConfig& only_node(Setup setup) { return setup.config.nodes[0]; }

int count_of(Given flag) { return static_cast<int>(parse_count(flag.value, 1 << 30)); }

bool is_on(Given flag) { return parse_switch(flag.value); }

void name_base_model(Setup setup, Given flag) {
  check_adapter_name(flag.value);
  if (flag.continues) return setup.config.front.other_names.push_back(flag.value);
  setup.config.shared.name = flag.value;
  setup.config.front.other_names.clear();
}

void choose_devices(Setup setup, Given flag) {
  only_node(setup).devices = parse_devices({flag.value});
  setup.any_gpus = ascii_lower(flag.value) == "cuda";
}

// A file, or as in vLLM the template itself.
void set_chat_template(Setup setup, Given flag) {
  const bool in_line = flag.value.find_first_of("{}\n") != std::string::npos;
  std::string& text = setup.config.shared.chat_template;
  text = in_line ? flag.value : read_chat_template(absolute_from({}, flag.value));
  if (Json::accept(text)) refuse("this is JSON; give a Jinja template, or leave it out for the model's own");
}

Json object_of(Given flag) {
  Json object = parse_json(flag.value, "its value");
  if (!object.is_object()) refuse("'{}' is not a JSON object", flag.value);
  return object;
}

// Each --flag.key adds to the others.
void add_template_variables(Setup setup, Given flag) {
  std::string& text = setup.config.front.chat_template_kwargs;
  Json variables = text.empty() ? Json::object() : Json::parse(text);
  variables.update(object_of(flag));
  text = variables.dump();
}

void set_structured_outputs(Setup setup, Given flag) {
  const Json settings = object_of(flag);
  for (const auto& [key, value] : settings.items()) {
    if (key == "reasoning_parser") {
      setup.config.front.reasoning = value != "";
    } else if (key != "backend" && value != false) {
      refuse("{} is not supported; have each request say it in structured_outputs", key);
    }
  }
}

void set_generation_config(Setup setup, Given flag) {
  const std::string choice = ascii_lower(flag.value);
  if (choice != "auto" && choice != "vllm" && choice != "lmdeploy")
    refuse("use auto or vllm; another folder's generation_config.json must be copied into the model's");
  setup.config.front.generation_config = choice == "auto" ? "auto" : "ignore";
}

void take_https_from_variables(Setup setup, Given flag) {
  if (!is_on(flag)) return;
  const char* certificate = std::getenv("SSL_CERTFILE");
  const char* key = std::getenv("SSL_KEYFILE");
  if (!certificate || !key) refuse("set SSL_CERTFILE and SSL_KEYFILE");
  setup.config.front.certificate = absolute_from({}, certificate);
  setup.config.front.private_key = absolute_from({}, key);
}

void check_tokenizer(Setup setup, Given flag) {
  const std::string revision = setup.revision.empty() ? "main" : setup.revision;
  if (flag.value != (flag.name == "--tokenizer" ? setup.config.shared.model : revision))
    refuse("only the model's own is supported; copy the model's folder, and put the tokenizer's files there");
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
  const bool nf4 = flag.name != "--quantize" && ascii_lower(flag.value) == "bitsandbytes";
  setup.config.shared.quantization = nf4 ? "nf4" : parse_quantization(flag.value);
}

void check_dtype(Setup setup, Given flag) {
  const std::string type = ascii_lower(flag.value);
  if (type == "half" || type == "float16") {
    setup.notes.push_back(fmt::format("{} {}: Troupe computes in bfloat16", flag.name, flag.value));
  } else if (type != "auto" && type != "bfloat16") {
    refuse("{} is not supported; Troupe computes in bfloat16", flag.value);
  }
}

// vLLM gives the origins as a JSON list.
void allow_origins(Setup setup, Given flag) {
  std::string origins = flag.value;
  std::erase_if(origins, [](char c) { return c == '"'; });
  if (origins.starts_with('[') && origins.ends_with(']')) origins = origins.substr(1, origins.size() - 2);
  for (const std::string& origin : split_list(origins)) setup.config.front.allowed_origins.push_back(origin);
}

std::vector<ServeFlag> own_flags() {
  return {
      {{"--model", "--model-id", "--model-repository", "--model-store"},
       Takes::value,
       "In place of MODEL",
       [](Setup s, Given f) { s.config.shared.model = f.value; }},
      {{"--revision"}, Takes::value, "Of a model on the hub", [](Setup s, Given f) { s.revision = f.value; }},
      {{"--served-model-name", "--model-name"},
       Takes::values,
       "The base model's names in requests",
       name_base_model},
      {{"--config"}, Takes::value, "A YAML file of further flags, without their dashes", [](Setup, Given) {}},
      {{"--host", "--hostname", "--server-name", "--http-address"},
       Takes::value,
       "Default: 127.0.0.1",
       [](Setup s, Given f) { check_host(only_node(s).http->host = f.value); }},
      {{"--port", "-p", "--server-port", "--http-port"},
       Takes::value,
       "Default: 8000",
       [](Setup s, Given f) { only_node(s).http->port = parse_integer(f.value, 0, UINT16_MAX); }},
      {{"--grpc-port"},
       Takes::value,
       "For Triton's gRPC; default: none, or for a Triton repository 8001",
       [](Setup s, Given f) { s.grpc.port = parse_integer(f.value, 0, UINT16_MAX); }},
      {{"--grpc-address"},
       Takes::value,
       "Default: that of --host",
       [](Setup s, Given f) { check_host(s.grpc.host = f.value); }},
      {{"--allow-grpc"}, Takes::value, "true or false", [](Setup s, Given f) { s.grpc.allowed = is_on(f); }},
      {{"--lora-modules"}, Takes::values, "Adapters, each as NAME=PATH or as JSON", declare_lora_module},
      {{"--adapter-dir"},
       Takes::value,
       "Where requests may load adapters from; default: the working folder and the adapters' parents",
       [](Setup s, Given f) { s.config.adapter_dirs.push_back(absolute_from({}, f.value)); }},
      {{"--devices", "--device"},
       Takes::value,
       "Such as cuda:0,cuda:1 or cpu; default: auto",
       choose_devices},
      {{"--tensor-parallel-size", "--tp", "-tp", "--num-shard"},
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
      {{"--gpu-memory-utilization", "--device-memory-utilization", "--cuda-memory-fraction"},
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
       "Tokens of a prompt and its answer, such as 32K; auto (the default): the most that fits",
       [](Setup s, Given f) { s.config.shared.max_context = parse_context(f.value); }},
      {{"--max-num-batched-tokens", "--max-batch-prefill-tokens", "--max-prefill-token-num",
        "--max-num-scheduled-tokens"},
       Takes::value,
       "Tokens in one step",
       [](Setup s, Given f) { s.config.shared.step_tokens = count_of(f); }},
      {{"--max-num-seqs", "--max-batch-size", "--max-num-active-seqs"},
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
       set_generation_config},
      {{"--chat-template"},
       Takes::value,
       "A Jinja file, in place of the model's template",
       set_chat_template},
      {{"--default-chat-template-kwargs"},
       Takes::value,
       "The template's variables as JSON, unless a request sets them",
       add_template_variables},
      {{"--root-path"},
       Takes::value,
       "A prefix that any route may have, such as /llm",
       [](Setup s, Given f) { s.config.front.root_path = parse_root_path(f.value); }},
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

std::vector<ServeFlag> honoured_flags() {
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
      {{"--prefix-caching"},
       Takes::value,
       "true (the default) or false",
       [](Setup s, Given f) { s.config.shared.prefix_cache = is_on(f); }},
      {{"--device-ids"}, Takes::value, "Such as 0,1, for --devices cuda:0,cuda:1", choose_devices},
      {{"--kv-cache-memory-bytes"},
       Takes::value,
       "As --pool",
       [](Setup s, Given f) { only_node(s).pool_bytes = parse_count(f.value, int64_t{1} << 60); }},
      {{"--quant-policy"},
       Takes::value,
       "0 or none; 16 or fp8, as --kv-cache-dtype fp8",
       [](Setup s, Given f) {
         const std::string policy = parse_choice(f.value, {"0", "none", "16", "fp8"});
         s.config.shared.kv_cache = policy == "0" || policy == "none" ? "bf16" : "fp8";
       }},
      {{"--model-format"},
       Takes::value,
       "hf, or as --quantization",
       [](Setup s, Given f) {
         s.config.shared.quantization = parse_quantization(f.value == "hf" ? "none" : f.value);
       }},
      {{"--download-dir", "--huggingface-hub-cache", "--weights-cache-override"},
       Takes::value,
       "Sets HF_HUB_CACHE",
       [](Setup s, Given f) { s.environment["HF_HUB_CACHE"] = absolute_from({}, f.value); }},
      {{"--hf-token"},
       Takes::value,
       "Sets HF_TOKEN",
       [](Setup s, Given f) {
         if (f.value != "true") s.environment["HF_TOKEN"] = f.value;
       }},
      {{"--seed"},
       Takes::value,
       "Requests with no seed get the same seeds, in turn, after each start",
       [](Setup s, Given f) { s.config.front.seed = parse_integer(f.value, INT64_MIN, INT64_MAX); }},
      {{"--shutdown-timeout"},
       Takes::value,
       "Seconds that running requests get at a stop; default: 30",
       [](Setup s, Given f) { s.config.shared.grace_seconds = parse_duration(f.value); }},
      {{"--ssl"},
       Takes::nothing,
       "HTTPS, with the files that SSL_CERTFILE and SSL_KEYFILE name",
       take_https_from_variables},
      {{"--enable-reasoning"},
       Takes::nothing,
       "As --reasoning-parser",
       [](Setup s, Given f) { s.config.front.reasoning |= is_on(f); }},
      {{"--structured-outputs-config"},
       Takes::value,
       "Its reasoning_parser, and any backend",
       set_structured_outputs},
      {{"--max-logprobs"},
       Takes::value,
       "Up to 100, which a request may always ask for",
       [](Setup, Given f) { parse_integer(f.value, 0, 100); }},
      {{"--tokenizer", "--tokenizer-revision"}, Takes::value, "The model's own", check_tokenizer},
      {{"--json-output"},
       Takes::nothing,
       "As --log-format json",
       [](Setup s, Given f) { s.config.shared.json_logs = is_on(f); }},
      {{"--load-format"},
       Takes::value,
       "auto, safetensors, or dummy for random weights",
       [](Setup s, Given f) {
         s.config.shared.random_weights =
             parse_choice(f.value, {"auto", "hf", "safetensors", "fastsafetensors", "runai_streamer",
                                    "bitsandbytes", "dummy"}) == "dummy";
       }},
      {{"--dtype"}, Takes::value, "auto, bfloat16 or float16", check_dtype},
  };
}

}  // namespace

const std::vector<ServeFlag>& serve_flags() {
  static const std::vector<ServeFlag> all = [] {
    std::vector<ServeFlag> flags = own_flags();
    for (ServeFlag& flag : honoured_flags())
      flags.emplace_back(std::move(flag)).fate = ServeFlag::Fate::honoured;
    std::ranges::move(flags_that_set_nothing(), std::back_inserter(flags));
    return flags;
  }();
  return all;
}

const ServeFlag* find_serve_flag(const std::string& name) {
  for (const ServeFlag& flag : serve_flags()) {
    if (std::ranges::count(flag.names, name)) return &flag;
  }
  const bool negated = name.starts_with("--no-") && !name.starts_with("--no-no-");
  const ServeFlag* opposite = negated ? find_serve_flag("--" + name.substr(5)) : nullptr;
  return opposite && opposite->takes == Takes::nothing ? opposite : nullptr;
}

std::string plain_flag_name(std::string name) {
  std::ranges::replace(name, '_', '-');
  return name;
}

}  // namespace troupe
