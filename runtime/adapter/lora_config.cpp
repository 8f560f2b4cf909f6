#include "runtime/adapter/lora_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <limits>

#include "runtime/adapter/content.h"
#include "runtime/common/error.h"
#include "runtime/common/json.h"
#include "runtime/common/letter_case.h"

namespace troupe {
namespace {

constexpr size_t kMaxConfigNames = 4096;  // in a list of modules or of patterns
constexpr size_t kMaxInvocationTokens = 1024;
constexpr size_t kMaxUnknownFields = 1024;

// The lists below hold every field of this release of PEFT.
constexpr std::pair kKnownPeft = {0, 22};

// These bear only on training or initialisation, or repeat what the tensors and the base model say.
constexpr std::string_view kInertFields[] = {
    "astra_config",    "auto_mapping",      "bias",          "corda_config",   "eva_config",
    "fan_in_fan_out",  "inference_mode",    "loftq_config",  "lora_dropout",   "lora_ga_config",
    "megatron_config", "megatron_core",     "merge_weights", "modules_to_tie", "monteclora_config",
    "peft_version",    "qalora_group_size", "revision",      "runtime_config", "target_modules_to_tie",
    "velora_config"};

constexpr std::pair<std::string_view, std::string_view> kUnservedFields[] = {
    {"arrow_config", "Arrow routes among several adapters; add each of them on its own"},
    {"kasa_config", "KaSA changes the base's weights; merge it and serve the result as a model"},
    {"layer_replication", "it changes the number of layers; merge it and serve the result as a model"},
    {"use_bdlora", "block-diagonal LoRA is not served; train a plain LoRA"},
    {"use_qalora", "QA-LoRA needs a GPTQ base; merge it and serve the result as a model"},
};

constexpr std::string_view kHarmlessInitialisations[] = {"gaussian", "eva", "orthogonal", "mica", "nora"};

bool same_word(std::string_view a, std::string_view b) { return ascii_lower(a) == ascii_lower(b); }

// A value in the config, and the field that it belongs to.
struct ConfigValue {
  std::string_view field;
  const Json& json;

  [[noreturn]] void reject(std::string_view advice) const {
    refuse("{} has {} = {:.200}: {}", kAdapterConfigFile, printable(field), json.dump(), advice);
  }

  bool active() const { return !json.empty() && json != false && json != ""; }

  bool flag() const {
    if (!json.is_boolean()) reject("it must be true or false");
    return json.get<bool>();
  }
  std::string text() const {
    if (!json.is_string()) reject("it must be a string");
    return json.get<std::string>();
  }
  double number() const {
    if (!json.is_number() || std::abs(json.get<double>()) > std::numeric_limits<int>::max()) {
      reject("it must be a number, below 2^31 in size");
    }
    return json.get<double>();
  }
  int whole(int least) const {
    const double value = number();
    if (value < least || value != std::floor(value))
      reject(fmt::format("it must be a whole number from {}", least));
    return static_cast<int>(value);
  }

  // One value counts as a list of one.
  template <class Read>
  auto list(Read read, size_t limit) const {
    if (json.size() > limit) reject(fmt::format("it may have at most {} entries", limit));
    if (json.is_object()) reject("it must be a list");
    std::vector<decltype(read(*this))> values;
    values.reserve(json.size());
    for (const Json& item : json) values.push_back(read(ConfigValue{field, item}));
    return values;
  }
  std::vector<std::string> names() const {
    return list([](const ConfigValue& item) { return item.text(); }, kMaxConfigNames);
  }
  std::vector<int> indices(size_t limit = 1 << 20) const {
    return list([](const ConfigValue& item) { return item.whole(0); }, limit);
  }

  ModuleChoice modules() const {
    return json.is_string() ? ModuleChoice{{}, text()} : ModuleChoice{names(), {}};
  }

  NumberPatterns patterns(bool ranks) const {
    if (!json.is_object() || json.size() > kMaxConfigNames) {
      reject(fmt::format("it must map at most {} patterns to numbers", kMaxConfigNames));
    }
    NumberPatterns patterns;
    for (const auto& [pattern, item] : json.items()) {
      const ConfigValue value{field, item};
      patterns.emplace_back(pattern, ranks ? value.whole(1) : value.number());
    }
    return patterns;
  }

  std::vector<TrainableTokens> trainable_tokens() const {
    if (!json.is_object()) return {{"", indices()}};
    if (json.size() > 3) reject("it may name only the embeddings and the head");
    std::vector<TrainableTokens> tokens;
    for (const auto& [module, ids] : json.items())
      tokens.push_back({module, ConfigValue{field, ids}.indices()});
    return tokens;
  }
};

void check_initialisation(const ConfigValue& value) {
  if (value.json.is_boolean()) return;
  const std::string name = value.text();
  if (std::ranges::any_of(kHarmlessInitialisations, [&](auto known) { return same_word(name, known); }))
    return;
  if (same_word(name, "loftq")) {
    value.reject("it was trained on LoftQ's changed base; serve that base, and set this field to true");
  }
  value.reject(
      "this initialisation changes the base's weights, or is unknown; convert the adapter to plain LoRA by "
      "saving it with path_initial_model_for_weight_conversion");
}

// Returns whether the field is known.
bool check_other_field(const ConfigValue& value) {
  for (const auto& [field, advice] : kUnservedFields) {
    if (field == value.field && value.active()) value.reject(advice);
  }
  return std::ranges::count(kInertFields, value.field) > 0 ||
         std::ranges::count(kUnservedFields, value.field, [](const auto& each) { return each.first; }) > 0;
}

// Returns whether the field is known.
bool read_config_field(const ConfigValue& value, LoraConfig& config) {
  const std::string_view field = value.field;
  // clang-format off
  if (field == "r") config.rank = value.whole(1);
  else if (field == "lora_alpha") config.alpha = value.number();
  else if (field == "rank_pattern") config.rank_pattern = value.patterns(true);
  else if (field == "alpha_pattern") config.alpha_pattern = value.patterns(false);
  else if (field == "use_rslora") config.rslora = value.flag();
  else if (field == "use_dora") config.dora = value.flag();
  else if (field == "lora_bias") config.lora_bias = value.flag();
  else if (field == "ensure_weight_tying") config.ensure_weight_tying = value.flag();
  else if (field == "target_modules") config.targets = value.modules();
  else if (field == "exclude_modules") config.excluded = value.modules();
  else if (field == "target_parameters") config.parameters = value.names();
  else if (field == "troupe_expert_blocks") config.expert_blocks = value.flag();
  else if (field == "layers_to_transform") config.layers = value.indices(kMaxConfigNames);
  else if (field == "layers_pattern") config.layers_pattern = value.names();
  else if (field == "modules_to_save") config.modules_to_save = value.names();
  else if (field == "trainable_token_indices") config.trainable_tokens = value.trainable_tokens();
  else if (field == "alora_invocation_tokens") config.invocation = value.indices(kMaxInvocationTokens);
  else if (field == "base_model_name_or_path") config.base_model = value.text();
  else if (field == "init_lora_weights") check_initialisation(value);
  else if (field != "peft_type" && field != "task_type") return check_other_field(value);
  // clang-format on
  return true;
}

// Between two releases, PEFT's own code goes by a version such as 0.22.1.dev0.
bool is_from_newer_peft(const Json& config) {
  const Json version = config.value("peft_version", Json());
  if (!version.is_string()) return false;
  const auto& text = version.get_ref<const std::string&>();
  int major = 0, minor = 0, patch = 0;
  std::sscanf(text.c_str(), "%4d.%4d.%4d", &major, &minor, &patch);
  const bool on_the_way = patch > 0 && text.find("dev") != std::string::npos;
  return std::pair(major, minor + on_the_way) > kKnownPeft;
}

// PEFT ignores a field that it doesn't know, such as a trainer's label, and so does Troupe. Two kinds are
// refused, since they may be meant to change the answers: a misspelt field, and one from a newer PEFT.
void check_unknown_field(const ConfigValue& value, const Json& config) {
  std::string plain = ascii_lower(value.field);
  std::erase(plain, ' ');
  std::ranges::replace(plain, '-', '_');
  LoraConfig unused;
  if (!config.contains(plain) && !std::ranges::count(kInertFields, plain) &&
      read_config_field({plain, value.json}, unused))
    value.reject(fmt::format("PEFT would ignore it in this spelling; write {}", plain));
  if (is_from_newer_peft(config)) {
    value.reject(fmt::format(
        "it was saved by a PEFT newer than {}.{}, and Troupe doesn't know this field; remove it if it has no "
        "effect on inference",
        kKnownPeft.first, kKnownPeft.second));
  }
}

void warn_of_scales(const Json& json, LoraConfig& config) {
  if (json.value("lora_alpha", Json()).is_null())
    config.warnings.emplace_back("its config has no lora_alpha, so PEFT's default of 8 scales its updates");
  if (config.alpha == 0)
    config.warnings.emplace_back("its lora_alpha is 0, so the updates that this scales have no effect");
  const auto zero = std::ranges::find(config.alpha_pattern, 0, &NumberPatterns::value_type::second);
  if (zero != config.alpha_pattern.end()) {
    config.warnings.push_back(fmt::format("its alpha_pattern is 0 for {}, so those updates have no effect",
                                          printable(zero->first)));
  }
}

}  // namespace

LoraConfig parse_lora_config(std::string_view text) {
  if (text.size() > kMaxConfigBytes) refuse("{} has more than {} bytes", kAdapterConfigFile, kMaxConfigBytes);
  const Json json = parse_json(text, kAdapterConfigFile);
  if (!json.contains("peft_type")) {
    refuse("{} has no peft_type; only adapters in PEFT's format are served", kAdapterConfigFile);
  }
  const ConfigValue method{"peft_type", json["peft_type"]};
  if (!same_word(method.text(), "LORA")) {
    method.reject("only LORA is served; merge the adapter and serve the result as a model");
  }
  const Json task_json = json.value("task_type", Json());
  const ConfigValue task{"task_type", task_json};
  const auto task_is = [&](std::string_view name) { return task.active() && same_word(task.text(), name); };
  if (task.active() && !task_is("CAUSAL_LM") && !task_is("SEQ_CLS") && !task_is("FEATURE_EXTRACTION"))
    task.reject("only CAUSAL_LM, SEQ_CLS and FEATURE_EXTRACTION are served");

  LoraConfig config{.classifier = task_is("SEQ_CLS")};
  std::vector<std::string_view> ignored;
  for (const auto& [field, value] : json.get_ref<const Json::object_t&>()) {
    const bool unset =
        value.is_null() || value == Json::array() || (value == "" && field == "layers_pattern");
    const ConfigValue given{field, value};
    if (unset || read_config_field(given, config) || !given.active()) continue;
    if (ignored.size() == kMaxUnknownFields)
      refuse("{} has more than {} fields that PEFT doesn't know", kAdapterConfigFile, kMaxUnknownFields);
    check_unknown_field(given, json);
    ignored.emplace_back(field);
  }
  if (!ignored.empty()) {
    config.warnings.push_back(fmt::format("its config has fields that have no effect, here or in PEFT: {}",
                                          printable(fmt::to_string(fmt::join(ignored, ", ")))));
  }
  warn_of_scales(json, config);
  if (!config.invocation.empty() && !task_is("CAUSAL_LM")) {
    task.reject("PEFT applies alora_invocation_tokens only for CAUSAL_LM; set it to that");
  }
  if (config.lora_bias && config.dora == true) {
    refuse("{} sets both lora_bias and use_dora, which PEFT forbids; correct it", kAdapterConfigFile);
  }
  return config;
}

}  // namespace troupe
