#include "runtime/model/architecture.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/common/error.h"
#include "runtime/model/cache_groups.h"
#include "runtime/model/config_fields.h"
#include "runtime/model/family.h"
#include "runtime/model/packing_config.h"
#include "runtime/model/rope.h"

namespace troupe {
namespace {

constexpr int kMaxLayers = 1024;
constexpr int kMaxHeads = 1024;
constexpr int kMaxHeadSize = 256;
constexpr std::string_view kLlamaDefaults =
    R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000,
                                                "max_position_embeddings": 2048, "tie_word_embeddings": false})";

// A multimodal model wraps its text model's config. That must name its type only where there is a choice.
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
  if (file.has("tie_word_embeddings")) text["tie_word_embeddings"] = file.flag("tie_word_embeddings");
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
  for (const auto& [key, value] : required.items()) {
    if (config.has(key) && config.json()[key] != value)
      config.refuse_field(key, "Troupe supports only " + value.dump());
  }
  Json given = config.json();
  for (const auto& [own, llama] : family.renamed) {
    if (config.has(std::string(own))) given[std::string(llama)] = config.json()[std::string(own)];
  }
  Json fields = Json::parse(kLlamaDefaults);
  fields.update(Json::parse(family.defaults));
  fields.update(given);
  return {fields, config.where()};
}

kernels::ModelShape read_shape(const ConfigFields& config, const Family& family) {
  kernels::ModelShape shape{.layers = config.count("num_hidden_layers"),
                            .hidden = config.count("hidden_size"),
                            .heads = config.count("num_attention_heads"),
                            .vocab = config.count("vocab_size")};
  shape.intermediate = family.gated_mlp ? config.count("intermediate_size")
                                        : config.count("intermediate_size", 4 * shape.hidden);
  if (family.intermediate_counts_both) shape.intermediate /= 2;
  shape.kv_heads = config.count("num_key_value_heads", shape.heads);
  shape.head_size = config.count("head_dim", shape.hidden / shape.heads);

  if (shape.layers > kMaxLayers)
    config.refuse_field("num_hidden_layers", fmt::format("the limit is {}", kMaxLayers));
  if (shape.heads > kMaxHeads)
    config.refuse_field("num_attention_heads", fmt::format("the limit is {}", kMaxHeads));
  if (shape.heads % shape.kv_heads != 0)
    config.refuse_field("num_key_value_heads", "it must divide num_attention_heads");
  if (shape.head_size > kMaxHeadSize)
    refuse("{}: head_dim is {}; the limit is {}", config.where(), shape.head_size, kMaxHeadSize);
  for (const auto& [name, width] : {std::pair{"hidden_size", shape.hidden},
                                    {"intermediate_size", shape.intermediate},
                                    {"head_dim", shape.head_size}}) {
    if (width == 0 || width % kernels::kTileWidth != 0) {
      refuse("{}: {} comes to {}, but the kernels need a multiple of {}", config.where(), name, width,
             kernels::kTileWidth);
    }
  }
  return shape;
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

bool has_window(const ConfigFields& config, const Family& family, int layer) {
  if (family.windows == WindowRule::none || !config.has("sliding_window")) return false;
  if (family.windows == WindowRule::all_layers) return true;
  if (family.windows == WindowRule::upper_layers && !config.flag("use_sliding_window")) return false;
  if (config.has("layer_types")) {
    const Json& types = config.json()["layer_types"];
    if (!types.is_array() || std::ssize(types) <= layer ||
        (types[layer] != "sliding_attention" && types[layer] != "full_attention")) {
      config.refuse_field("layer_types", "it must say sliding_attention or full_attention for each layer");
    }
    return types[layer] == "sliding_attention";
  }
  if (family.windows == WindowRule::upper_layers) return layer >= config.number("max_window_layers");
  return (layer + 1) % config.count("sliding_window_pattern") != 0;
}

bool has_rope(const ConfigFields& config, const Family& family, int layer) {
  if (!family.model.positions.empty()) return false;
  if (!family.rope_gaps) return true;
  if (!config.has("no_rope_layers")) return (layer + 1) % config.count("no_rope_layer_interval") != 0;
  const Json& rotated = config.json()["no_rope_layers"];
  if (!rotated.is_array() || std::ssize(rotated) <= layer || (rotated[layer] != 0 && rotated[layer] != 1))
    config.refuse_field("no_rope_layers", "it must say 0 or 1 for each layer");
  return rotated[layer] == 1;
}

// Sorts rows that lie as (queries, key, value) for each KV head into all queries, all keys, all values.
std::vector<int> ungrouped_rows(const kernels::ModelShape& shape) {
  const int queries = shape.heads / shape.kv_heads;
  std::vector<int> order;
  for (const auto& [first, count] : {std::pair{0, queries}, {queries, 1}, {queries + 1, 1}}) {
    for (int group = 0; group < shape.kv_heads; ++group) {
      const int first_row = (group * (queries + 2) + first) * shape.head_size;
      for (int row = 0; row < count * shape.head_size; ++row) order.push_back(first_row + row);
    }
  }
  return order;
}

// Lists a model's modules, which gives each its site.
class ModuleLister {
 public:
  ModuleLister(const ConfigFields& config, const Family& family, Architecture& model)
      : config_(config), family_(family), model_(model), shape_(model.shape) {}

  void list() {
    const ModelNames& names = family_.model;
    model_.embedding =
        add(names.embedding, {.kind = ModuleKind::embedding, .rows = shape_.vocab, .columns = shape_.hidden});
    if (!names.positions.empty()) {
      model_.positions =
          add(names.positions,
              {.kind = ModuleKind::positions, .rows = model_.max_context, .columns = shape_.hidden});
    }
    for (layer_ = 0; layer_ < shape_.layers; ++layer_) model_.layers.push_back(list_layer());
    layer_ = -1;
    model_.final_norm = *add_norm(names.final_norm, shape_.hidden);
    model_.head = static_cast<int>(model_.modules.size());
    model_.modules.push_back({std::string(names.head), ModuleKind::head, shape_.vocab, shape_.hidden});
    model_.shape.sites = static_cast<int>(model_.modules.size());
  }

 private:
  LayerSites list_layer() {
    const LayerNames& names = family_.layer;
    const int queries = shape_.heads * shape_.head_size;
    const int keys = shape_.kv_heads * shape_.head_size;
    LayerSites sites;
    sites.attention_norm = add_norm(names.attention_norm, shape_.hidden);
    sites.qkv = add_fused(names.qkv, {queries, keys, keys}, family_.qkv_bias);
    if (family_.grouped_qkv) model_.modules.back().row_order = ungrouped_rows(shape_);
    sites.query_norm = add_norm(names.query_norm, family_.joint_head_norms ? queries : shape_.head_size);
    sites.key_norm = add_norm(names.key_norm, family_.joint_head_norms ? keys : shape_.head_size);
    sites.attention_out = add_linear(names.attention_out, shape_.hidden, queries, family_.attention_out_bias);
    sites.post_attention_norm = add_norm(names.post_attention_norm, shape_.hidden);
    sites.mlp_norm = add_norm(names.mlp_norm, shape_.hidden);
    sites.mlp_in = add_fused(names.mlp_in, std::vector(family_.gated_mlp ? 2 : 1, shape_.intermediate),
                             family_.mlp_bias);
    sites.mlp_out = add_linear(names.mlp_out, shape_.hidden, shape_.intermediate, family_.mlp_bias);
    sites.post_mlp_norm = add_norm(names.post_mlp_norm, shape_.hidden);
    return sites;
  }

  int add(std::string_view name, Module module) {
    const ModelNames& names = family_.model;
    module.path = layer_ < 0 ? fmt::format("{}.{}", names.body, name)
                             : fmt::format("{}.{}.{}.{}", names.body, names.layers, layer_, name);
    module.layer = layer_;
    model_.modules.push_back(std::move(module));
    return static_cast<int>(model_.modules.size()) - 1;
  }

  std::optional<int> add_norm(std::string_view name, int width) {
    if (name.empty()) return std::nullopt;
    return add(name, {.kind = ModuleKind::norm,
                      .rows = width,
                      .columns = 1,
                      .has_bias = family_.norm == kernels::NormKind::layer});
  }

  int add_linear(std::string_view name, int outputs, int inputs, const BiasRule& bias) {
    return add(name, {.rows = outputs,
                      .columns = inputs,
                      .has_bias = config_.flag(std::string(bias.field), bias.fallback),
                      .transposed = family_.transposed});
  }

  std::vector<int> add_fused(const std::vector<std::string_view>& names, std::vector<int> outputs,
                             const BiasRule& bias) {
    if (names.size() == 1) outputs = {std::accumulate(outputs.begin(), outputs.end(), 0)};
    std::vector<int> sites(names.size());
    for (size_t i = 0; i < names.size(); ++i)
      sites[i] = add_linear(names[i], outputs[i], shape_.hidden, bias);
    return sites;
  }

  const ConfigFields& config_;
  const Family& family_;
  Architecture& model_;
  const kernels::ModelShape& shape_;
  int layer_ = -1;
};

void describe_attention(const ConfigFields& config, const Family& family, Architecture& model) {
  const int head_size = model.shape.head_size;
  model.attention_scale =
      1 /
      std::sqrt(static_cast<float>(family.query_scalar ? config.count("query_pre_attn_scalar") : head_size));
  if (family.attention_soft_cap)
    model.attention_soft_cap = static_cast<float>(config.number("attn_logit_softcapping", 0));
  for (int index = 0; index < model.shape.layers; ++index) {
    LayerSites& layer = model.layers[index];
    if (has_window(config, family, index)) layer.window = config.count("sliding_window");
    if (!has_rope(config, family, index)) continue;
    RopeSetting rope = read_rope(config, family, head_size, layer.window != 0);
    layer.rope = std::move(rope.table);
    model.max_context = std::max(model.max_context, rope.context);
    model.long_rope_after = std::max(model.long_rope_after, rope.long_after);
  }
}

void apply_multipliers(const ConfigFields& config, Architecture& model) {
  const auto multiplier = [&](const std::string& key) {
    const double value = config.number(key, 1);
    if (value < 1e-6 || value > 1e6) config.refuse_field(key, "it must lie between 1e-6 and 1e6");
    return static_cast<float>(value);
  };
  // Only RMS norms read the residual. So it can be kept divided by its branches' multiplier, which then
  // remains only in the embedding and the norms' epsilon.
  const float branches = multiplier("residual_multiplier");
  model.embedding_scale = multiplier("embedding_multiplier") / branches;
  model.norm_epsilon /= branches * branches;
  model.attention_scale = multiplier("attention_multiplier");
  model.logit_scale = 1 / multiplier("logits_scaling");
}

}  // namespace

std::optional<int> Architecture::find_site(std::string_view path) const {
  const auto module = std::ranges::find(modules, path, &Module::path);
  if (module == modules.end()) return std::nullopt;
  return static_cast<int>(module - modules.begin());
}

Architecture read_architecture(const std::filesystem::path& folder, kernels::Packing at_load) {
  const std::filesystem::path path = folder / "config.json";
  const ConfigFields file(read_json_object(path), path.string());
  const ConfigFields text_model = text_model_of(file);
  const Family& family = family_of(text_model);
  const ConfigFields config = in_llama_terms(text_model, family);

  Architecture model{.family = std::string(family.model_type),
                     .shape = read_shape(config, family),
                     .max_context = config.count("max_position_embeddings"),
                     .tied_head = config.flag("tie_word_embeddings"),
                     .norm_kind = family.norm,
                     .norm_epsilon = static_cast<float>(config.number("rms_norm_eps")),
                     .activation = read_activation(config, family),
                     .joint_head_norms = family.joint_head_norms,
                     .image_modules = family.image_modules};
  if (family.gemma_scaling) {
    model.norm_offset = 1;
    model.embedding_scale = std::sqrt(static_cast<float>(model.shape.hidden));
  }
  if (family.query_scalar)
    model.logit_soft_cap = static_cast<float>(config.number("final_logit_softcapping", 0));
  ModuleLister(config, family, model).list();
  describe_attention(config, family, model);
  if (family.multipliers) apply_multipliers(config, model);
  assign_cache_groups(model);
  choose_packing(file, at_load, model);
  return model;
}

}  // namespace troupe
