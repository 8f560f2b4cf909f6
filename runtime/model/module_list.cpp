#include "runtime/model/module_list.h"

#include <fmt/format.h>

#include <numeric>

namespace troupe {
namespace {

using kernels::KvSource;

// The stored rows are `groups` runs, each made of parts with these `sizes`. Returns the order of rows that
// brings each part's together, with the parts in the order that `parts` lists.
std::vector<int> ungrouped_rows(int groups, const std::vector<int>& sizes, const std::vector<int>& parts) {
  const int group_size = std::accumulate(sizes.begin(), sizes.end(), 0);
  std::vector<int> order;
  for (const int part : parts) {
    const int first = std::accumulate(sizes.begin(), sizes.begin() + part, 0);
    for (int group = 0; group < groups; ++group) {
      for (int row = 0; row < sizes[part]; ++row) order.push_back(group * group_size + first + row);
    }
  }
  return order;
}

class ModuleLister {
 public:
  ModuleLister(const ConfigFields& config, const Family& family, Architecture& model)
      : config_(config), family_(family), model_(model), shape_(model.shape) {}

  void list(const std::vector<LayerKind>& kinds) {
    const ModelNames& names = family_.model;
    model_.embedding =
        add(names.embedding, {.kind = ModuleKind::embedding, .rows = shape_.vocab, .columns = shape_.hidden});
    if (!names.positions.empty()) {
      model_.positions =
          add(names.positions,
              {.kind = ModuleKind::positions, .rows = model_.max_context, .columns = shape_.hidden});
    }
    if (const int width = shape_.layers * shape_.layer_input; width > 0) {
      model_.layer_embedding = {add("embed_tokens_per_layer",
                                    {.kind = ModuleKind::embedding, .rows = shape_.vocab, .columns = width}),
                                add_linear("per_layer_model_projection", width, shape_.hidden),
                                *add_norm("per_layer_projection_norm", shape_.layer_input)};
    }
    for (layer_ = 0; layer_ < shape_.layers; ++layer_) model_.layers.push_back(list_layer(kinds[layer_]));
    layer_ = -1;
    model_.final_norm = *add_norm(names.final_norm, shape_.hidden);
    model_.head = static_cast<int>(model_.modules.size());
    model_.modules.push_back({std::string(names.head), ModuleKind::head, shape_.vocab, shape_.hidden});
    model_.shape.sites = static_cast<int>(model_.modules.size());
  }

 private:
  LayerSites list_layer(const LayerKind& kind) {
    const LayerNames& names = family_.layer;
    LayerSites sites;
    sites.mixer_norm = add_norm(names.attention_norm, shape_.hidden);
    if (kind.recurrent) {
      sites.recurrence = list_recurrence();
    } else {
      sites.attention = list_attention(kind);
    }
    sites.post_mixer_norm = add_norm(names.post_attention_norm, shape_.hidden);
    sites.mlp_norm = add_norm(names.mlp_norm, shape_.hidden);
    if (kind.mlp_width > 0) sites.mlp = list_mlp(kind);
    if (kind.experts) sites.experts = list_experts();
    sites.post_mlp_norm = add_norm(names.post_mlp_norm, shape_.hidden);
    if (shape_.layer_input > 0) {
      sites.input = {add_linear("per_layer_input_gate", shape_.layer_input, shape_.hidden),
                     add_linear("per_layer_projection", shape_.hidden, shape_.layer_input),
                     *add_norm("post_per_layer_input_norm", shape_.hidden)};
    }
    if (family_.varied_layers) sites.scalar = add_parameter("layer_scalar", {1});
    return sites;
  }

  AttentionSites list_attention(const LayerKind& kind) {
    const LayerNames& names = family_.layer;
    const kernels::ModelShape shape = kind.global_heads ? shape_.with_global_heads() : shape_;
    const int size = shape.head_size;
    const int queries = shape.heads * size;
    const int keys = shape.kv_heads * size;
    AttentionSites sites{.window = kind.window,
                         .global_heads = kind.global_heads,
                         .kv_source = kind.kv_source,
                         .kv_layer = kind.kv_layer};
    std::vector<std::string_view> projections = names.qkv;
    if (kind.kv_source != KvSource::projections)
      projections.resize(kind.kv_source == KvSource::key_projection ? 2 : 1);
    const bool has_keys = kind.kv_source != KvSource::earlier_layer;
    sites.qkv = add_fused(projections,
                          has_keys ? std::vector{family_.gated_attention ? 2 * queries : queries, keys, keys}
                                   : std::vector{queries},
                          family_.qkv_bias);
    std::vector<int>& order = model_.modules[sites.qkv.front()].row_order;
    if (family_.grouped_qkv)
      order = ungrouped_rows(shape.kv_heads, {queries / shape.kv_heads, size, size}, {0, 1, 2});
    if (family_.gated_attention) order = ungrouped_rows(shape.heads, {size, size}, {1, 0});

    sites.query_norm = add_norm(names.query_norm, family_.joint_head_norms ? queries : size);
    if (has_keys) {
      sites.key_norm = add_norm(names.key_norm, family_.joint_head_norms ? keys : size);
    } else {
      // The published files hold these tensors even for layers that don't use them.
      for (const std::string_view name : {names.qkv[1], names.qkv[2], names.key_norm})
        model_.unused_modules.push_back(fmt::format("{}.{}.{}.", family_.model.layers, layer_, name));
    }
    sites.out = add_linear(names.attention_out, shape_.hidden, queries, family_.attention_out_bias);
    if (family_.sinks) sites.sinks = add_parameter("self_attn.sinks", {shape.heads});
    return sites;
  }

  RecurrenceSites list_recurrence() {
    const kernels::RecurrentShape& shape = shape_.recurrent;
    RecurrenceSites sites;
    if (family_.recurrence == RecurrenceRule::apart) {
      sites.in = {add_linear("linear_attn.in_proj_qkv", shape.channels(), shape_.hidden),
                  add_linear("linear_attn.in_proj_z", shape.value_width(), shape_.hidden)};
      sites.rates = {add_narrow("linear_attn.in_proj_b", shape.value_heads),
                     add_narrow("linear_attn.in_proj_a", shape.value_heads)};
    } else {
      const int sharing = shape.value_heads / shape.key_heads;
      const int values = sharing * shape.value_size;
      sites.in = {
          add_linear("linear_attn.in_proj_qkvz", shape.channels() + shape.value_width(), shape_.hidden)};
      model_.modules.back().row_order =
          ungrouped_rows(shape.key_heads, {shape.key_size, shape.key_size, values, values}, {0, 1, 2, 3});
      sites.rates = {add_narrow("linear_attn.in_proj_ba", 2 * shape.value_heads)};
      model_.modules.back().row_order = ungrouped_rows(shape.key_heads, {sharing, sharing}, {0, 1});
    }
    sites.norm = *add_norm("linear_attn.norm", shape.value_size);
    model_.modules.back().norm_offset = 0;
    sites.out = add_linear("linear_attn.out_proj", shape_.hidden, shape.value_width());
    sites.convolution =
        add_parameter("linear_attn.conv1d.weight", {shape.channels(), 1, kernels::kConvolutionTaps}, 0.5F);
    sites.log_decay = add_parameter("linear_attn.A_log", {shape.value_heads}, -3);
    sites.step_bias = add_parameter("linear_attn.dt_bias", {shape.value_heads});
    return sites;
  }

  MlpSites list_mlp(const LayerKind& kind) {
    const std::string shared(family_.experts.shared);
    const int width = kind.mlp_width;
    if (kind.experts && !shared.empty()) {
      return {add_fused({shared + ".gate_proj", shared + ".up_proj"}, {width, width}, {}),
              add_linear(shared + ".down_proj", shape_.hidden, width)};
    }
    return {add_fused(family_.layer.mlp_in, std::vector(family_.gated_mlp ? 2 : 1, width), family_.mlp_bias),
            add_linear(family_.layer.mlp_out, shape_.hidden, width, family_.mlp_bias)};
  }

  ExpertSites list_experts() {
    const ExpertRule& rule = family_.experts;
    const kernels::ExpertShape& shape = shape_.experts;
    const auto path_if_any = [&](std::string_view name) { return name.empty() ? "" : path_of(name); };
    ExpertSites sites{.router = {add_narrow(rule.router, shape.count)},
                      .path = path_of(rule.experts),
                      .old_gate_and_up = path_if_any(rule.old_gate_and_up),
                      .old_down = path_if_any(rule.old_down),
                      .interleaved = rule.clamped};
    model_.modules.back().has_bias = rule.clamped;
    model_.modules.back().old_path = path_if_any(rule.old_router);
    if (!rule.shared.empty()) sites.router.push_back(add_narrow(fmt::format("{}_gate", rule.shared), 1));

    const auto add_experts = [&](std::string_view name, int outputs, int inputs) {
      return add(fmt::format("{}.{}", rule.experts, name), {.rows = outputs,
                                                            .columns = inputs,
                                                            .has_bias = rule.clamped,
                                                            .transposed = rule.clamped,
                                                            .experts = shape.count});
    };
    sites.gate = add_experts("gate_proj", shape.width, shape_.hidden);
    sites.up = add_experts("up_proj", shape.width, shape_.hidden);
    sites.down = add_experts("down_proj", shape_.hidden, shape.width);
    if (rule.beside_mlp) {
      sites.beside_mlp = {*add_norm("post_feedforward_layernorm_1", shape_.hidden),
                          *add_norm("pre_feedforward_layernorm_2", shape_.hidden),
                          *add_norm("post_feedforward_layernorm_2", shape_.hidden),
                          add_parameter("router.scale", {shape_.hidden}),
                          add_parameter("router.per_expert_scale", {shape.count})};
    }
    return sites;
  }

  std::string path_of(std::string_view name) const {
    const ModelNames& names = family_.model;
    return layer_ < 0 ? fmt::format("{}.{}", names.body, name)
                      : fmt::format("{}.{}.{}.{}", names.body, names.layers, layer_, name);
  }

  int add(std::string_view name, Module module) {
    module.path = path_of(name);
    module.layer = layer_;
    model_.modules.push_back(std::move(module));
    return static_cast<int>(model_.modules.size()) - 1;
  }

  int add_parameter(std::string_view name, std::vector<int64_t> shape, float typical = 1) {
    model_.parameters.push_back({path_of(name), std::move(shape), typical});
    return static_cast<int>(model_.parameters.size()) - 1;
  }

  std::optional<int> add_norm(std::string_view name, int width) {
    if (name.empty()) return std::nullopt;
    return add(name, {.kind = ModuleKind::norm,
                      .rows = width,
                      .columns = 1,
                      .has_bias = family_.norm == kernels::NormKind::layer,
                      .norm_offset = family_.offset_norms ? 1.0F : 0.0F});
  }

  int add_linear(std::string_view name, int outputs, int inputs, const BiasRule& bias = {}) {
    return add(name, {.rows = outputs,
                      .columns = inputs,
                      .has_bias = config_.flag(std::string(bias.field), bias.fallback),
                      .transposed = family_.transposed});
  }

  int add_narrow(std::string_view name, int outputs) {
    return add(name, {.rows = outputs, .columns = shape_.hidden, .narrow = true});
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

}  // namespace

void list_modules(const ConfigFields& config, const Family& family, const std::vector<LayerKind>& kinds,
                  Architecture& model) {
  ModuleLister(config, family, model).list(kinds);
}

}  // namespace troupe
