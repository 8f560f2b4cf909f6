#include "runtime/model/decoder.h"

#include <algorithm>
#include <map>

namespace troupe {

// Brings modules onto the device as the kernels' operands.
class Decoder::Loader {
 public:
  Loader(const Architecture& model, const Weights& weights, kernels::Backend& backend)
      : model_(model), weights_(weights), backend_(backend) {}

  size_t bytes() const { return bytes_; }

  Layer layer(int index) {
    const LayerSites& sites = model_.layers[index];
    return {.attention_norm = norm(sites.attention_norm),
            .qkv = linear(sites.qkv),
            .attention = {.layer = index,
                          .query_norm = norm_if_any(sites.query_norm),
                          .key_norm = norm_if_any(sites.key_norm),
                          .rope = rope(sites.rope),
                          .scale = model_.attention_scale,
                          .soft_cap = model_.attention_soft_cap,
                          .window = sites.window},
            .attention_out = linear({sites.attention_out}),
            .post_attention_norm = norm_if_any(sites.post_attention_norm),
            .mlp_norm = norm(sites.mlp_norm),
            .mlp_in = linear(sites.mlp_in),
            .mlp_out = linear({sites.mlp_out}),
            .post_mlp_norm = norm_if_any(sites.post_mlp_norm)};
  }

  kernels::Norm norm(int site) {
    const Module& module = model_.modules[site];
    std::vector<float> weight = weights_.read_norm(module);
    for (float& value : weight) value += model_.norm_offset;
    return {model_.norm_kind, vector(weight), module.has_bias ? vector(weights_.read_bias(module)) : nullptr,
            model_.norm_epsilon, site};
  }

  // Fuses the modules, which share their input, into one matrix.
  kernels::Linear linear(const std::vector<int>& sites) {
    kernels::Linear linear;
    std::vector<float> bias;
    int outputs = 0;
    for (const int site : sites) {
      const Module& module = model_.modules[site];
      linear.parts.push_back({site, outputs, module.rows});
      outputs += module.rows;
      if (!module.has_bias) continue;
      const std::vector<float> stored = weights_.read_bias(module);
      for (int row = 0; row < module.rows; ++row)
        bias.push_back(stored[module.row_order.empty() ? row : module.row_order[row]]);
    }
    if (!bias.empty()) linear.bias = vector(bias);

    const int inputs = model_.modules[sites.front()].columns;
    linear.weight = backend_.load_matrix(outputs, inputs, [&](int first_row, std::span<kernels::Bf16> rows) {
      for (const kernels::LinearPart& part : linear.parts) {
        const int begin = std::max(first_row, part.first_output);
        const int end =
            std::min(first_row + static_cast<int>(rows.size() / inputs), part.first_output + part.outputs);
        if (begin >= end) continue;
        read_in_order(model_.modules[part.site], begin - part.first_output,
                      rows.subspan(static_cast<size_t>(begin - first_row) * inputs,
                                   static_cast<size_t>(end - begin) * inputs));
      }
    });
    bytes_ += sizeof(kernels::Bf16) * outputs * inputs;
    return linear;
  }

  kernels::Embedding table(int site, float scale) { return {linear({site}).weight, site, scale}; }

 private:
  void read_in_order(const Module& module, int first_row, std::span<kernels::Bf16> rows) const {
    if (module.row_order.empty()) return weights_.read_rows(module, first_row, rows);
    for (size_t row = 0; row < rows.size() / module.columns; ++row) {
      weights_.read_rows(module, module.row_order[first_row + row],
                         rows.subspan(row * module.columns, module.columns));
    }
  }

  std::shared_ptr<const kernels::Vector> vector(const std::vector<float>& values) {
    bytes_ += values.size() * sizeof(float);
    return backend_.load_vector(values);
  }

  std::optional<kernels::Norm> norm_if_any(std::optional<int> site) {
    if (!site) return std::nullopt;
    return norm(*site);
  }

  // Layers with equal frequencies share one vector, so that a back end can share what it derives from it.
  std::optional<kernels::Rope> rope(const std::optional<RopeTable>& table) {
    if (!table) return std::nullopt;
    const auto shared = [&](const std::vector<float>& frequencies) {
      std::shared_ptr<const kernels::Vector>& loaded = frequencies_[frequencies];
      if (!loaded) loaded = vector(frequencies);
      return loaded;
    };
    return kernels::Rope{2 * static_cast<int>(table->frequencies.size()), shared(table->frequencies),
                         shared(table->long_frequencies), table->scale};
  }

  const Architecture& model_;
  const Weights& weights_;
  kernels::Backend& backend_;
  std::map<std::vector<float>, std::shared_ptr<const kernels::Vector>> frequencies_;
  size_t bytes_ = 0;
};

Decoder::Decoder(const Architecture& architecture, const Weights& weights, kernels::Backend& backend)
    : backend_(backend), activation_(architecture.activation) {
  const kernels::ModelShape& shape = architecture.shape;
  Loader load(architecture, weights, backend);
  embedding_ = load.table(architecture.embedding, architecture.embedding_scale);
  if (architecture.positions) positions_ = load.table(*architecture.positions, 1);
  for (int index = 0; index < shape.layers; ++index) layers_.push_back(load.layer(index));
  final_norm_ = load.norm(architecture.final_norm);
  head_.linear = architecture.tied_head
                     ? kernels::Linear{embedding_.table, nullptr, {{architecture.head, 0, shape.vocab}}}
                     : load.linear({architecture.head});
  head_.soft_cap = architecture.logit_soft_cap;
  weight_bytes_ = load.bytes();

  const auto width = [](const kernels::Linear& linear) {
    return linear.parts.back().first_output + linear.parts.back().outputs;
  };
  residual_ = backend.make_activations(shape.hidden);
  normed_ = backend.make_activations(shape.hidden);
  qkv_ = backend.make_activations(width(layers_.front().qkv));
  attended_ = backend.make_activations(shape.heads * shape.head_size);
  widened_ = backend.make_activations(width(layers_.front().mlp_in));
  activated_ = backend.make_activations(shape.intermediate);
  branch_ = backend.make_activations(shape.hidden);
}

void Decoder::forward() {
  backend_.embed(embedding_, *residual_);
  if (positions_) backend_.add_positions(*positions_, *residual_);
  backend_.norm(layers_.front().attention_norm, *residual_, *normed_);

  for (size_t index = 0; index < layers_.size(); ++index) {
    const Layer& layer = layers_[index];
    backend_.linear(layer.qkv, *normed_, *qkv_);
    backend_.attend(layer.attention, *qkv_, *attended_);
    backend_.linear(layer.attention_out, *attended_, *branch_);
    if (layer.post_attention_norm) backend_.norm(*layer.post_attention_norm, *branch_, *branch_);
    backend_.add_norm(layer.mlp_norm, *branch_, *residual_, *normed_);

    backend_.linear(layer.mlp_in, *normed_, *widened_);
    backend_.activate(activation_, *widened_, *activated_);
    backend_.linear(layer.mlp_out, *activated_, *branch_);
    if (layer.post_mlp_norm) backend_.norm(*layer.post_mlp_norm, *branch_, *branch_);
    const kernels::Norm& next_norm =
        index + 1 < layers_.size() ? layers_[index + 1].attention_norm : final_norm_;
    backend_.add_norm(next_norm, *branch_, *residual_, *normed_);
  }
  backend_.sample(head_, *normed_);
}

}  // namespace troupe
