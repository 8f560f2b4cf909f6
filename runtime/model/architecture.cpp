#include "runtime/model/architecture.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "runtime/common/error.h"
#include "runtime/model/cache_groups.h"
#include "runtime/model/config_fields.h"
#include "runtime/model/family.h"
#include "runtime/model/module_list.h"
#include "runtime/model/packing_config.h"
#include "runtime/model/rope.h"

namespace troupe {
namespace {

constexpr std::string_view kLlamaDefaults =
    R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000,
        "max_position_embeddings": 2048, "tie_word_embeddings": false})";

// A multimodal model wraps its text model's config. The inner model_type counts only if several families
// share that wrapper.
ConfigFields text_model_of(const ConfigFields& file) {
  std::vector<std::string> choices;
  for (const Family& family : families()) {
    if (!family.wrapper.empty() && family.wrapper == file.text("model_type"))
      choices.emplace_back(family.model_type);
  }
  if (choices.empty()) return file;
  const ConfigFields given = file.object("text_config");
  Json text = given.json();
  if (choices.size() == 1 || !given.has("model_type")) {
    text["model_type"] = choices.front();
  } else if (std::ranges::count(choices, given.text("model_type")) == 0) {
    given.refuse_field("model_type", fmt::format("Troupe serves {} here", fmt::join(choices, " and ")));
  }
  // transformers saves the wrapper's default of true even around a text model with a head of its own.
  if (file.has("tie_word_embeddings"))
    text["tie_word_embeddings"] = file.flag("tie_word_embeddings") && given.flag("tie_word_embeddings", true);
  return {text, file.where()};
}

const Family& family_of(const ConfigFields& config) {
  std::vector<std::string_view> known;
  for (const Family& family : families()) {
    if (family.model_type == config.text("model_type")) return family;
    known.push_back(family.model_type);
    if (!family.wrapper.empty() && std::ranges::count(known, family.wrapper) == 0)
      known.push_back(family.wrapper);
  }
  config.refuse_field("model_type", fmt::format("Troupe serves {}", fmt::join(known, ", ")));
}

ConfigFields in_llama_terms(const ConfigFields& config, const Family& family) {
  const Json required = Json::parse(family.required);
  for (const auto& [key, value] : required.items()) config.require(key, value);
  Json given = config.json();
  for (const auto& [own, llama] : family.renamed) {
    if (config.has(std::string(own))) given[std::string(llama)] = config.json()[std::string(own)];
  }
  Json fields = Json::parse(kLlamaDefaults);
  fields.update(Json::parse(family.defaults));
  fields.update(given);
  return {fields, config.where()};
}

kernels::Activation read_activation(const ConfigFields& config, const Family& family) {
  const std::string spelling = config.text("hidden_act");
  const std::string_view name = family.meaning_of(spelling);
  if (name == "silu" || name == "swish") return kernels::Activation::silu;
  if (name == "gelu") return kernels::Activation::gelu;
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh")
    return kernels::Activation::gelu_tanh;
  config.refuse_field("hidden_act", "Troupe knows silu, gelu, gelu_new and gelu_pytorch_tanh");
}

void describe_attention(const ConfigFields& config, const Family& family, const std::vector<LayerKind>& kinds,
                        Architecture& model) {
  const int scalar = family.query_scalar ? config.count("query_pre_attn_scalar") : model.shape.head_size;
  model.attention_scale = family.varied_layers ? 1 : 1 / std::sqrt(static_cast<float>(scalar));
  if (family.attention_soft_cap)
    model.attention_soft_cap = static_cast<float>(config.number("attn_logit_softcapping", 0));
  for (int index = 0; index < model.shape.layers; ++index) {
    const LayerKind& kind = kinds[index];
    if (kind.recurrent || !kind.rotated) continue;
    const int head_size = kind.global_heads ? model.shape.global.size : model.shape.head_size;
    RopeSetting rope = read_rope(config, family, head_size, kind.window != 0);
    model.layers[index].attention->rope = std::move(rope.table);
    model.max_context = std::max(model.max_context, rope.context);
    model.long_rope_after = std::max(model.long_rope_after, rope.long_after);
  }
}

void describe_experts(const ConfigFields& config, const ExpertRule& rule, Architecture& model) {
  model.softmax_over_all = rule.dense_layers && !config.flag("norm_topk_prob");
  if (!rule.clamped) return;
  model.expert_limit = static_cast<float>(config.number("swiglu_limit"));
  model.expert_sharpness = static_cast<float>(config.number("swiglu_alpha"));
  if (model.expert_limit == 0) config.refuse_field("swiglu_limit", "it must be above zero");
}

void apply_multipliers(const ConfigFields& config, Architecture& model) {
  const auto multiplier = [&](const std::string& key) {
    const double value = config.number(key, 1);
    if (value < 1e-6 || value > 1e6) config.refuse_field(key, "it must lie between 1e-6 and 1e6");
    return static_cast<float>(value);
  };
  // Only RMS norms read the residual, and they cancel a common factor. So we keep the residual divided by the
  // branches' multiplier, which then shows only in the embedding's scale and the norms' epsilon.
  const float branches = multiplier("residual_multiplier");
  model.embedding_scale = multiplier("embedding_multiplier") / branches;
  model.norm_epsilon /= branches * branches;
  model.attention_scale = multiplier("attention_multiplier");
  model.logit_scale = 1 / multiplier("logits_scaling");
}

}  // namespace

std::vector<std::vector<int>> LayerSites::matrices() const {
  std::vector<std::vector<int>> all;
  if (attention) all.insert(all.end(), {attention->qkv, {attention->out}});
  if (recurrence) all.insert(all.end(), {recurrence->in, recurrence->rates, {recurrence->out}});
  if (mlp) all.insert(all.end(), {mlp->in, {mlp->out}});
  if (experts) all.insert(all.end(), {experts->router, {experts->gate, experts->up}, {experts->down}});
  if (input) all.insert(all.end(), {std::vector{input->gate}, std::vector{input->out}});
  return all;
}

bool Architecture::is_unused(std::string_view path) const {
  return std::ranges::any_of(unused_modules,
                             [&](const std::string& start) { return path.starts_with(start); });
}

Architecture read_architecture(const std::filesystem::path& folder, Quantisation wanted) {
  const std::filesystem::path path = folder / "config.json";
  const ConfigFields file(read_json_object(path, kMaxModelConfigKeys), path.string());
  const ConfigFields text_model = text_model_of(file);
  const Family& family = family_of(text_model);
  const ConfigFields config = in_llama_terms(text_model, family);

  const LayerKinds kinds = read_layer_kinds(config, family);
  Architecture model{.family = std::string(family.model_type),
                     .shape = kinds.shape,
                     .max_context = config.count("max_position_embeddings"),
                     .tied_head = config.flag("tie_word_embeddings"),
                     .norm_kind = family.norm,
                     .norm_epsilon = static_cast<float>(config.number("rms_norm_eps")),
                     .activation = read_activation(config, family),
                     .joint_head_norms = family.joint_head_norms,
                     .gated_attention = family.gated_attention,
                     .normed_values = family.varied_layers,
                     .unused_modules = family.unused_modules};
  if (family.scaled_embeddings) model.embedding_scale = std::sqrt(static_cast<float>(model.shape.hidden));
  if (family.query_scalar || family.varied_layers)
    model.logit_soft_cap = static_cast<float>(config.number("final_logit_softcapping", 0));
  list_modules(config, family, kinds.layers, model);
  describe_attention(config, family, kinds.layers, model);
  describe_experts(config, family.experts, model);
  if (family.multipliers) apply_multipliers(config, model);
  assign_cache_groups(model);
  choose_packing(folder, file, wanted, model);
  return model;
}

}  // namespace troupe
