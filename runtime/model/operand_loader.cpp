#include "runtime/model/operand_loader.h"

#include <algorithm>
#include <cmath>

namespace troupe {
namespace {

// Calls read(module, block, at, count) for each run of rows that are neighbours in their module.
void for_each_run(const auto& rows, Range columns, const auto& read) {
  for (size_t at = 0, end = 1; at < rows.size(); at = end++) {
    while (end < rows.size() && rows[end].module == rows[at].module && rows[end].row == rows[end - 1].row + 1)
      ++end;
    if (rows[at].module != nullptr)
      read(*rows[at].module, Block{rows[at].row, columns.first, columns.count, rows[at].expert}, at,
           end - at);
  }
}

}  // namespace

kernels::Norm OperandLoader::norm(int site) {
  const Module& module = model_.modules[site];
  std::vector<float> weight = weights_.read_norm(module);
  for (float& value : weight) value += module.norm_offset;
  return {model_.norm_kind, backend_.load_vector(weight),
          module.has_bias ? backend_.load_vector(weights_.read_bias(module)) : nullptr, model_.norm_epsilon,
          site};
}

std::optional<kernels::Norm> OperandLoader::norm_if_any(std::optional<int> site) {
  if (!site) return std::nullopt;
  return norm(*site);
}

kernels::Norm OperandLoader::fixed_norm(const std::vector<float>& weight) {
  return {.weight = backend_.load_vector(weight), .epsilon = model_.norm_epsilon, .site = kernels::kNoSite};
}

kernels::Linear OperandLoader::linear(const std::vector<int>& sites) {
  kernels::Linear linear;
  std::vector<std::vector<float>> stored_biases;
  int outputs = 0;
  for (const int site : sites) {
    const Module& module = model_.modules[site];
    linear.parts.push_back({site, outputs, slices_[site].row_count()});
    outputs += slices_[site].row_count();
    stored_biases.push_back(module.has_bias && slices_[site].adds_bias ? weights_.read_bias(module)
                                                                       : std::vector<float>());
  }

  std::vector<SourceRow> rows;
  std::vector<float> bias;
  const auto add_part = [&](int expert, int site, const std::vector<float>& stored_bias) {
    const Module& module = model_.modules[site];
    for (const Range& range : slices_[site].rows) {
      for (int place = range.first; place < range.first + range.count; ++place) {
        const bool exists = place < module.rows;
        const int row = exists && !module.row_order.empty() ? module.row_order[place] : place;
        rows.push_back({exists ? &module : nullptr, row, expert});
        if (!stored_bias.empty()) bias.push_back(exists ? stored_bias[expert * module.rows + row] : 0);
      }
    }
  };
  for (int expert = 0; expert < std::max(model_.modules[sites.front()].experts, 1); ++expert) {
    for (size_t part = 0; part < sites.size(); ++part) add_part(expert, sites[part], stored_biases[part]);
  }
  if (!bias.empty()) linear.bias = backend_.load_vector(bias);
  linear.weight = matrix(rows, slices_[sites.front()], fused_packing(model_, sites));
  return linear;
}

kernels::Embedding OperandLoader::table(int site, float scale) {
  return {linear({site}).weight, site, scale, slices_[site].columns.first};
}

kernels::Attention OperandLoader::attention(const AttentionSites& sites) {
  kernels::Attention attention{.layer = sites.place_in_page,
                               .query_norm = norm_if_any(sites.query_norm),
                               .key_norm = norm_if_any(sites.key_norm),
                               .rope = rope(sites.rope),
                               .scale = model_.attention_scale,
                               .soft_cap = model_.attention_soft_cap,
                               .window = sites.window,
                               .cache_group = sites.cache_group,
                               .kv_source = sites.kv_source,
                               .global_heads = sites.global_heads,
                               .gated = model_.gated_attention};
  if (model_.joint_head_norms)
    attention.joint_norms = {slices_[sites.qkv.at(0)].rows.front().first,
                             slices_[sites.qkv.at(1)].rows.front().first};
  if (model_.normed_values) {
    const int size = sites.global_heads ? model_.shape.global.size : model_.shape.head_size;
    attention.value_norm = fixed_norm(std::vector<float>(size, 1));
  }
  if (sites.sinks) attention.sinks = backend_.load_vector(own_heads(*sites.sinks));
  return attention;
}

kernels::Recurrence OperandLoader::recurrence(const RecurrenceSites& sites, int layer) {
  const std::vector<float> stored = parameter(sites.convolution);
  std::vector<float> taps;
  for (int tap = 0; tap < kernels::kConvolutionTaps; ++tap) {
    // The channels are the projection's first three parts.
    for (const Range& range : std::span(slices_[sites.in.front()].rows).first(3)) {
      for (int channel = range.first; channel < range.first + range.count; ++channel)
        taps.push_back(stored[channel * kernels::kConvolutionTaps + tap]);
    }
  }
  std::vector<float> decay = own_heads(sites.log_decay);
  for (float& value : decay) value = -std::exp(value);
  const int first_head = sharding_.shard.index * sharding_.shape.recurrent.value_heads;
  const int b_columns =
      sites.rates.size() == 1 ? model_.shape.recurrent.value_heads : slices_[sites.rates.front()].row_count();
  return {.layer = layer,
          .convolution = backend_.load_vector(taps),
          .decay = backend_.load_vector(decay),
          .step_bias = backend_.load_vector(own_heads(sites.step_bias)),
          .norm = norm(sites.norm),
          .first_a = b_columns + first_head,
          .first_b = first_head};
}

kernels::Experts OperandLoader::experts(const ExpertSites& sites) {
  kernels::Experts experts{.gate_and_up = linear({sites.gate, sites.up}),
                           .down = linear({sites.down}),
                           .activation = model_.activation,
                           .limit = model_.expert_limit,
                           .sharpness = model_.expert_sharpness,
                           .softmax_over_all = model_.softmax_over_all};
  if (sites.beside_mlp) experts.scales = backend_.load_vector(parameter(sites.beside_mlp->expert_scales));
  if (sites.router.size() > 1) experts.shared_gate = slices_[sites.router.front()].row_count();
  return experts;
}

std::shared_ptr<const kernels::Matrix> OperandLoader::matrix(std::span<const SourceRow> rows,
                                                             const ModuleSlice& slice,
                                                             kernels::Packing packing) {
  const int outputs = static_cast<int>(rows.size());
  const int inputs = slice.columns.count;
  if (packing == kernels::Packing::none) {
    return backend_.load_matrix(outputs, inputs, [&](int first_row, std::span<kernels::Bf16> out) {
      std::ranges::fill(out, kernels::Bf16{});
      if (slice.zero) return;
      for_each_run(rows.subspan(first_row, out.size() / inputs), slice.columns,
                   [&](const Module& module, Block block, size_t at, size_t count) {
                     weights_.read_block(module, block, out.subspan(at * inputs, count * inputs));
                   });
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

std::vector<float> OperandLoader::own_heads(int parameter_index) const {
  const std::vector<float> all = parameter(parameter_index);
  const auto count = std::ssize(all) / sharding_.shard.count;
  return {all.begin() + sharding_.shard.index * count, all.begin() + (sharding_.shard.index + 1) * count};
}

// Layers with equal frequencies share one vector, so that a back end can share what it derives from it.
std::optional<kernels::Rope> OperandLoader::rope(const std::optional<RopeTable>& table) {
  if (!table) return std::nullopt;
  const auto shared = [&](const std::vector<float>& frequencies) {
    std::shared_ptr<const kernels::Vector>& loaded = frequencies_[frequencies];
    if (!loaded) loaded = backend_.load_vector(frequencies);
    return loaded;
  };
  return kernels::Rope{2 * static_cast<int>(table->frequencies.size()),
                       shared(table->frequencies),
                       shared(table->long_frequencies),
                       table->scale,
                       table->query_growth,
                       table->growth_period};
}

}  // namespace troupe
