#include "runtime/model/decoder.h"

#include <algorithm>
#include <map>

namespace troupe {

// Brings modules onto the device as the kernels' operands.
class Decoder::Loader {
 public:
  Loader(const Architecture& model, const Sharding& sharding, const Weights& weights,
         kernels::Backend& backend)
      : model_(model), slices_(sharding.sites), weights_(weights), backend_(backend) {}

  Layer layer(int index) {
    const LayerSites& sites = model_.layers[index];
    return {.attention_norm = norm_if_any(sites.attention_norm).value_or(kernels::Norm{}),
            .qkv = linear(sites.qkv),
            .attention = {.layer = sites.place_in_page,
                          .query_norm = norm_if_any(sites.query_norm),
                          .key_norm = norm_if_any(sites.key_norm),
                          .rope = rope(sites.rope),
                          .scale = model_.attention_scale,
                          .soft_cap = model_.attention_soft_cap,
                          .window = sites.window,
                          .cache_group = sites.cache_group,
                          .joint_norms = joint_norms(sites)},
            .attention_out = linear({sites.attention_out}),
            .post_attention_norm = norm_if_any(sites.post_attention_norm),
            .mlp_norm = norm_if_any(sites.mlp_norm).value_or(kernels::Norm{}),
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
    std::vector<SourceRow> rows;
    std::vector<float> bias;
    for (const int site : sites) {
      const Module& module = model_.modules[site];
      const ModuleSlice& slice = slices_[site];
      linear.parts.push_back({site, static_cast<int>(rows.size()), slice.row_count()});
      const std::vector<float> stored_bias =
          module.has_bias && slice.adds_bias ? weights_.read_bias(module) : std::vector<float>();
      for (const Range& range : slice.rows) {
        for (int row = range.first; row < range.first + range.count; ++row) {
          rows.push_back({&module, module.row_order.empty() ? row : module.row_order[row]});
          if (!stored_bias.empty()) bias.push_back(stored_bias[rows.back().row]);
        }
      }
    }
    if (!bias.empty()) linear.bias = vector(bias);
    linear.weight = matrix(rows, slices_[sites.front()], fused_packing(model_, sites));
    return linear;
  }

  kernels::Embedding table(int site, float scale) {
    return {linear({site}).weight, site, scale, slices_[site].columns.first};
  }

 private:
  struct SourceRow {
    const Module* module;
    int row;
  };

  // Calls read(module, block, at, count) for each run of rows that are neighbours in their module.
  static void for_each_run(std::span<const SourceRow> rows, Range columns, const auto& read) {
    for (size_t at = 0, end = 1; at < rows.size(); at = end++) {
      while (end < rows.size() && rows[end].module == rows[at].module &&
             rows[end].row == rows[end - 1].row + 1)
        ++end;
      read(*rows[at].module, Block{rows[at].row, columns.first, columns.count}, at, end - at);
    }
  }

  std::shared_ptr<const kernels::Matrix> matrix(std::span<const SourceRow> rows, const ModuleSlice& slice,
                                                kernels::Packing packing) {
    const int outputs = static_cast<int>(rows.size());
    const int inputs = slice.columns.count;
    if (packing == kernels::Packing::none) {
      return backend_.load_matrix(outputs, inputs, [&](int first_row, std::span<kernels::Bf16> out) {
        for_each_run(rows.subspan(first_row, out.size() / inputs), slice.columns,
                     [&](const Module& module, Block block, size_t at, size_t count) {
                       weights_.read_block(module, block, out.subspan(at * inputs, count * inputs));
                     });
        if (slice.zero) std::ranges::fill(out, kernels::Bf16{});
      });
    }
    const size_t row_codes = kernels::code_bytes(packing, inputs);
    const size_t row_scales = inputs / kernels::kPackedBlock;
    return backend_.load_packed(
        outputs, inputs, [&](int first_row, std::span<uint8_t> codes, std::span<float> scales) {
          for_each_run(rows.subspan(first_row, codes.size() / row_codes), slice.columns,
                       [&](const Module& module, Block block, size_t at, size_t count) {
                         weights_.read_packed(module, block, codes.subspan(at * row_codes, count * row_codes),
                                              scales.subspan(at * row_scales, count * row_scales));
                       });
          if (slice.zero) std::ranges::fill(scales, 0.0F);
        });
  }

  std::shared_ptr<const kernels::Vector> vector(const std::vector<float>& values) {
    return backend_.load_vector(values);
  }

  std::optional<kernels::Norm> norm_if_any(std::optional<int> site) {
    if (!site) return std::nullopt;
    return norm(*site);
  }

  std::optional<kernels::HeadColumns> joint_norms(const LayerSites& sites) const {
    if (!model_.joint_head_norms) return std::nullopt;
    return kernels::HeadColumns{slices_[sites.qkv.at(0)].rows.front().first,
                                slices_[sites.qkv.at(1)].rows.front().first};
  }

  // Layers with equal frequencies share one vector, so that a back end can share what it derives from it.
  std::optional<kernels::Rope> rope(const std::optional<RopeTable>& table) {
    if (!table) return std::nullopt;
    const auto shared = [&](const std::vector<float>& frequencies) {
      std::shared_ptr<const kernels::Vector>& loaded = frequencies_[frequencies];
      if (!loaded) loaded = vector(frequencies);
      return loaded;
    };
    return kernels::Rope{2 * static_cast<int>(table->frequencies.size()),
                         shared(table->frequencies),
                         shared(table->long_frequencies),
                         table->scale,
                         table->query_growth,
                         table->growth_period};
  }

  const Architecture& model_;
  const std::vector<ModuleSlice>& slices_;
  const Weights& weights_;
  kernels::Backend& backend_;
  std::map<std::vector<float>, std::shared_ptr<const kernels::Vector>> frequencies_;
};

Decoder::Decoder(const Architecture& architecture, const Sharding& sharding, const Weights& weights,
                 kernels::Backend& backend)
    : backend_(backend), sharded_(sharding.shard.count > 1), activation_(architecture.activation) {
  const kernels::ModelShape& shape = sharding.shape;
  Loader load(architecture, sharding, weights, backend);
  embedding_ = load.table(architecture.embedding, architecture.embedding_scale);
  if (architecture.positions) positions_ = load.table(*architecture.positions, 1);
  for (int index = 0; index < shape.layers; ++index) layers_.push_back(load.layer(index));
  final_norm_ = load.norm(architecture.final_norm);
  head_.linear = architecture.tied_head
                     ? kernels::Linear{embedding_.table, nullptr, {{architecture.head, 0, shape.vocab}}}
                     : load.linear({architecture.head});
  head_.soft_cap = architecture.logit_soft_cap;
  head_.scale = architecture.logit_scale;
  head_.first_input = sharding.sites[architecture.head].columns.first;

  const std::array buffers = {&residual_, &normed_, &qkv_, &attended_, &widened_, &activated_, &branch_};
  const std::vector<int> widths = activation_widths(architecture, sharding);
  for (size_t i = 0; i < buffers.size(); ++i) *buffers[i] = backend.make_activations(widths[i]);
}

std::vector<int> Decoder::activation_widths(const Architecture& architecture, const Sharding& sharding) {
  const auto outputs = [&](const std::vector<int>& sites) {
    int sum = 0;
    for (const int site : sites) sum += sharding.sites[site].row_count();
    return sum;
  };
  const kernels::ModelShape& shape = sharding.shape;
  const LayerSites& layer = architecture.layers.front();
  return {shape.hidden,          shape.hidden,       outputs(layer.qkv), shape.heads * shape.head_size,
          outputs(layer.mlp_in), shape.intermediate, shape.hidden};
}

size_t Decoder::weight_bytes(const Architecture& architecture, const Sharding& sharding) {
  size_t bytes = 0;
  const auto add_matrix = [&](const std::vector<int>& sites) {
    for (const int site : sites) {
      const ModuleSlice& slice = sharding.sites[site];
      bytes += kernels::packed_bytes(fused_packing(architecture, sites),
                                     static_cast<size_t>(slice.row_count()) * slice.columns.count);
    }
  };
  add_matrix({architecture.embedding});
  if (architecture.positions) add_matrix({*architecture.positions});
  if (!architecture.tied_head) add_matrix({architecture.head});
  for (const LayerSites& layer : architecture.layers) {
    for (const std::vector<int>& sites : {layer.qkv, {layer.attention_out}, layer.mlp_in, {layer.mlp_out}})
      add_matrix(sites);
  }
  for (size_t site = 0; site < architecture.modules.size(); ++site) {
    const Module& module = architecture.modules[site];
    const int vectors = (module.kind == ModuleKind::norm ? 1 : 0) +
                        (module.has_bias && sharding.sites[site].adds_bias ? 1 : 0);
    bytes += sizeof(float) * vectors * sharding.sites[site].row_count();
  }
  return bytes;
}

void Decoder::forward() {
  backend_.embed(embedding_, *residual_);
  if (sharded_) backend_.all_reduce(*residual_);
  if (positions_) backend_.add_positions(*positions_, *residual_);
  backend_.norm(layers_.front().attention_norm, *residual_, *normed_);

  for (size_t index = 0; index < layers_.size(); ++index) {
    const Layer& layer = layers_[index];
    backend_.linear(layer.qkv, *normed_, *qkv_);
    backend_.attend(layer.attention, *qkv_, *attended_);
    backend_.linear(layer.attention_out, *attended_, *branch_);
    if (sharded_) backend_.all_reduce(*branch_);
    if (layer.post_attention_norm) backend_.norm(*layer.post_attention_norm, *branch_, *branch_);
    backend_.add_norm(layer.mlp_norm, *branch_, *residual_, *normed_);

    backend_.linear(layer.mlp_in, *normed_, *widened_);
    backend_.activate(activation_, *widened_, *activated_);
    backend_.linear(layer.mlp_out, *activated_, *branch_);
    if (sharded_) backend_.all_reduce(*branch_);
    if (layer.post_mlp_norm) backend_.norm(*layer.post_mlp_norm, *branch_, *branch_);
    const kernels::Norm& next_norm =
        index + 1 < layers_.size() ? layers_[index + 1].attention_norm : final_norm_;
    backend_.add_norm(next_norm, *branch_, *residual_, *normed_);
  }
  backend_.sample(head_, *normed_);
}

}  // namespace troupe
