#include "runtime/model/layer_kinds.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "kernels/pack_layout.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

constexpr int kMaxLayers = 1024;
constexpr int kMaxHeads = 1024;
constexpr int kMaxWidth = 1 << 24;
constexpr int kMaxPlainHeadSize = 256;

class KindReader {
 public:
  KindReader(const ConfigFields& config, const Family& family) : config_(config), family_(family) {}

  LayerKinds read() && {
    read_sizes();
    layers_.resize(shape_.layers);
    for (int index = 0; index < shape_.layers; ++index) {
      LayerKind& layer = layers_[index];
      layer.recurrent = is_recurrent(index);
      layer.window = has_window(index) ? config_.count("sliding_window") : 0;
      layer.rotated = has_rope(index);
      layer.kv_layer = index;
      layer.experts = has_experts(index);
      layer.mlp_width = mlp_width(layer.experts);
    }
    if (family_.varied_layers) vary_layers();
    if (std::ranges::any_of(layers_, &LayerKind::experts)) read_experts();
    if (std::ranges::any_of(layers_, &LayerKind::recurrent)) read_recurrence();
    shape_.intermediate = std::ranges::max(layers_, {}, &LayerKind::mlp_width).mlp_width;
    return {shape_, std::move(layers_)};
  }

 private:
  int at_most(const std::string& key, int value, int limit) const {
    if (value > limit) refuse("{}: {} is {}; the limit is {}", config_.where(), key, value, limit);
    return value;
  }
  int count(const std::string& key, int limit) const { return at_most(key, config_.count(key), limit); }

  int width(const std::string& key, int value, int limit = kMaxWidth) const {
    if (at_most(key, value, limit) == 0 || value % kernels::kTileWidth != 0) {
      refuse("{}: {} comes to {}, but the kernels need a multiple of {}", config_.where(), key, value,
             kernels::kTileWidth);
    }
    return value;
  }
  int width(const std::string& key) const { return width(key, config_.count(key)); }

  void read_sizes() {
    shape_.layers = count("num_hidden_layers", kMaxLayers);
    shape_.hidden = width("hidden_size");
    shape_.heads = count("num_attention_heads", kMaxHeads);
    shape_.vocab = config_.count("vocab_size");
    shape_.kv_heads = config_.count("num_key_value_heads", shape_.heads);
    if (shape_.heads % shape_.kv_heads != 0)
      config_.refuse_field("num_key_value_heads", "it must divide num_attention_heads");
    shape_.head_size =
        width("head_dim", config_.count("head_dim", shape_.hidden / shape_.heads), kMaxPlainHeadSize);
  }

  // Whether layer_types gives the layer this type, and not full_attention.
  bool has_type(int layer, const char* type) const {
    const Json& types = config_.json()["layer_types"];
    if (!types.is_array() || std::ssize(types) <= layer ||
        (types[layer] != type && types[layer] != "full_attention"))
      config_.refuse_field("layer_types",
                           fmt::format("it must say {} or full_attention for each layer", type));
    return types[layer] == type;
  }

  bool is_recurrent(int layer) const {
    if (family_.recurrence == RecurrenceRule::none) return false;
    if (config_.has("layer_types")) return has_type(layer, "linear_attention");
    return (layer + 1) % config_.count("full_attention_interval", 4) != 0;
  }

  bool has_window(int layer) const {
    if (family_.windows == WindowRule::none || !config_.has("sliding_window")) return false;
    if (family_.windows == WindowRule::all_layers) return true;
    if (family_.windows == WindowRule::upper_layers && !config_.flag("use_sliding_window")) return false;
    if (family_.varied_layers && layer + 1 == shape_.layers) return false;  // whatever the config says
    if (config_.has("layer_types")) return has_type(layer, "sliding_attention");
    if (family_.windows == WindowRule::upper_layers) return layer >= config_.number("max_window_layers");
    return (layer + 1) % config_.count("sliding_window_pattern") != 0;
  }

  bool has_rope(int layer) const {
    if (!family_.model.positions.empty()) return false;
    if (!family_.rope_gaps) return true;
    if (!config_.has("no_rope_layers")) return (layer + 1) % config_.count("no_rope_layer_interval") != 0;
    const Json& rotated = config_.json()["no_rope_layers"];
    if (!rotated.is_array() || std::ssize(rotated) <= layer || (rotated[layer] != 0 && rotated[layer] != 1))
      config_.refuse_field("no_rope_layers", "it must say 0 or 1 for each layer");
    return rotated[layer] == 1;
  }

  bool has_experts(int layer) const {
    const ExpertRule& rule = family_.experts;
    if (rule.beside_mlp) return config_.flag("enable_moe_block");
    if (!rule.dense_layers) return !rule.router.empty();
    if (config_.has("mlp_only_layers")) {
      const Json& dense = config_.json()["mlp_only_layers"];
      if (!dense.is_array() || !std::ranges::all_of(dense, &Json::is_number_integer))
        config_.refuse_field("mlp_only_layers", "it must list layers' numbers");
      if (std::find(dense.begin(), dense.end(), layer) != dense.end()) return false;
    }
    return config_.count_or_zero("num_experts") > 0 &&
           (layer + 1) % config_.count("decoder_sparse_step", 1) == 0;
  }

  int mlp_width(bool experts) const {
    if (experts && !family_.experts.beside_mlp)
      return family_.experts.shared.empty() ? 0 : width("shared_expert_intermediate_size");
    const int given = family_.gated_mlp ? config_.count("intermediate_size")
                                        : config_.count("intermediate_size", 4 * shape_.hidden);
    return width("intermediate_size", family_.intermediate_counts_both ? given / 2 : given);
  }

  void read_experts() {
    const int experts = count("num_experts", kernels::kMaxExperts);
    shape_.experts = {experts, count("num_experts_per_tok", std::min(experts, kernels::kMaxChosenExperts)),
                      width("moe_intermediate_size", config_.count("moe_intermediate_size"), 1 << 19)};
  }

  void read_recurrence() {
    const auto size = [&](const char* key) {
      return width(key, config_.count(key, 128), kernels::kMaxRecurrentHeadSize);
    };
    const auto heads = [&](const char* key, int usual) {
      return at_most(key, config_.count(key, usual), kMaxHeads);
    };
    shape_.recurrent = {static_cast<int>(std::ranges::count_if(layers_, &LayerKind::recurrent)),
                        heads("linear_num_key_heads", 16), heads("linear_num_value_heads", 32),
                        size("linear_key_head_dim"), size("linear_value_head_dim")};
    if (shape_.recurrent.value_heads % shape_.recurrent.key_heads != 0)
      refuse("{}: linear_num_key_heads must divide linear_num_value_heads", config_.where());
    if (shape_.recurrent.layers == shape_.layers)
      refuse("{}: layer_types must give some layer full_attention, whose KV sizes the pages",
             config_.where());
  }

  // As the first releases of Gemma 4 give them, or as transformers saves them now.
  kernels::GlobalHeads heads_of(int layer) const {
    kernels::GlobalHeads heads{shape_.kv_heads, shape_.head_size};
    if (!config_.json().contains("per_layer_config")) {
      if (layers_[layer].window != 0) return heads;
      if (config_.flag("attention_k_eq_v"))
        heads.kv_heads = config_.count("num_global_key_value_heads", heads.kv_heads);
      return {heads.kv_heads, config_.count("global_head_dim")};
    }
    if (!config_.has("per_layer_config")) return heads;
    const ConfigFields all = config_.object("per_layer_config");
    for (const auto& entry : all.json().items()) {
      const std::string& key = entry.key();
      int number = -1;
      if (std::from_chars(key.data(), key.data() + key.size(), number).ptr != key.data() + key.size())
        all.refuse_field(key, "a key must be a layer's number");
      if (number != layer) continue;
      const ConfigFields own = all.object(key);
      for (const auto& field : own.json().items()) {
        if (field.key() != "head_dim" && field.key() != "num_key_value_heads")
          all.refuse_field(key, "only head_dim and num_key_value_heads may differ between layers");
      }
      heads = {own.count("num_key_value_heads", heads.kv_heads), own.count("head_dim", heads.size)};
    }
    return heads;
  }

  void vary_layers() {
    const kernels::GlobalHeads global = heads_of(shape_.layers - 1);
    const bool differ = global.kv_heads != shape_.kv_heads || global.size != shape_.head_size;
    if (differ)
      shape_.global = {global.kv_heads,
                       width("the global layers' head_dim", global.size, kernels::kMaxHeadSize)};
    if (shape_.heads % global.kv_heads != 0)
      refuse("{}: the global layers' KV heads must divide num_attention_heads", config_.where());

    const int first_shared = shape_.layers - config_.count_or_zero("num_kv_shared_layers");
    std::array<std::optional<int>, 2> last_with_kv;  // by whether it has no window
    for (int index = 0; index < shape_.layers; ++index) {
      LayerKind& layer = layers_[index];
      const bool full = layer.window == 0;
      const kernels::GlobalHeads own = heads_of(index);
      if (own.kv_heads != (full ? global.kv_heads : shape_.kv_heads) ||
          own.size != (full ? global.size : shape_.head_size))
        config_.refuse_field("per_layer_config",
                             "it may change only the full_attention layers, and those alike");
      layer.global_heads = full && differ;
      if (index < first_shared) {
        last_with_kv[full] = index;
        if (full && config_.flag("attention_k_eq_v")) layer.kv_source = kernels::KvSource::key_projection;
        continue;
      }
      if (!last_with_kv[full])
        config_.refuse_field("num_kv_shared_layers",
                             "each type of layer needs an earlier one with its own KV");
      layer.kv_source = kernels::KvSource::earlier_layer;
      layer.kv_layer = *last_with_kv[full];
      if (config_.flag("use_double_wide_mlp")) layer.mlp_width *= 2;
    }

    const int input = config_.count_or_zero("hidden_size_per_layer_input");
    if (input == 0) return;
    shape_.layer_input = width("hidden_size_per_layer_input", input, kMaxWidth / kMaxLayers);
    if (config_.count("vocab_size_per_layer_input") != shape_.vocab)
      config_.refuse_field("vocab_size_per_layer_input", "it must equal vocab_size");
  }

  const ConfigFields& config_;
  const Family& family_;
  kernels::ModelShape shape_;
  std::vector<LayerKind> layers_;
};

}  // namespace

LayerKinds read_layer_kinds(const ConfigFields& config, const Family& family) {
  return KindReader(config, family).read();
}

}  // namespace troupe
