#include "runtime/model/operand_loader.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/model/quantise.h"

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
  for (int expert = 0; expert < model_.modules[sites.front()].matrix_count(); ++expert) {
    for (size_t part = 0; part < sites.size(); ++part) add_part(expert, sites[part], stored_biases[part]);
  }
  if (!bias.empty()) linear.bias = backend_.load_vector(bias);
  const MatrixForm form = matrix_form(model_, sharding_, sites);
  linear.weight =
      form.packing.packed() ? packed_matrix(rows, sites.front(), form) : matrix(rows, slices_[sites.front()]);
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
  if (const std::vector<float> scales = own_kv_scales(sites); !scales.empty())
    attention.kv_scales = backend_.load_vector(scales);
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
                                                             const ModuleSlice& slice) {
  const int inputs = slice.columns.count;
  return backend_.load_matrix(
      static_cast<int>(rows.size()), inputs, [&](int first_row, std::span<kernels::Bf16> out) {
        std::ranges::fill(out, kernels::Bf16{});
        if (slice.zero) return;
        for_each_run(rows.subspan(first_row, out.size() / inputs), slice.columns,
                     [&](const Module& module, Block block, size_t at, size_t count) {
                       weights_.read_block(module, block, out.subspan(at * inputs, count * inputs));
                     });
      });
}

std::shared_ptr<const kernels::Matrix> OperandLoader::packed_matrix(std::span<const SourceRow> rows, int site,
                                                                    const MatrixForm& form) {
  const ModuleSlice& slice = slices_[site];
  kernels::PackedMatrix matrix{form.packing, static_cast<int>(rows.size()), slice.columns.count,
                               model_.modules[site].matrix_count()};
  if (form.reordered) order_inputs(site, matrix);
  return backend_.load_packed(matrix, [&](int first_row, kernels::PackedRows& out) {
    if (slice.zero) return;
    for_each_run(rows.subspan(first_row, out.rows()), slice.columns,
                 [&](const Module& module, Block block, size_t at, size_t count) {
                   PackedTarget target{out, at, count, matrix.input_order};
                   if (form.reordered)
                     target.input_order = target.input_order.subspan(block.expert * out.inputs, out.inputs);
                   weights_.read_packed(module, block, target);
                 });
  });
}

void OperandLoader::order_inputs(int site, kernels::PackedMatrix& matrix) const {
  const Range columns = slices_[site].columns;
  std::vector<std::vector<int32_t>> orders(matrix.experts, std::vector<int32_t>(columns.count));
  for (int expert = 0; expert < matrix.experts; ++expert) {
    std::vector<int32_t>& order = orders[expert];
    std::iota(order.begin(), order.end(), 0);
    if (const auto groups = weights_.input_groups(model_.modules[site], expert); !groups.empty())
      order = order_by_group(groups.subspan(columns.first, columns.count), matrix.packing.group);
    while (matrix.inputs < std::ssize(order)) matrix.inputs += kernels::kPackedBlock;
  }
  matrix.source_width = columns.count;
  for (std::vector<int32_t>& order : orders) {
    order.resize(matrix.inputs, -1);
    matrix.input_order.insert(matrix.input_order.end(), order.begin(), order.end());
  }
}

std::vector<float> OperandLoader::own_kv_scales(const AttentionSites& sites) const {
  const std::vector<float> all = weights_.read_kv_scales(sites.kv_layer);
  const auto heads = std::ssize(all) / 2;
  const auto first = all.begin() + sharding_.shard.index * heads / sharding_.shard.count;
  const auto count = (heads + sharding_.shard.count - 1) / sharding_.shard.count;
  std::vector<float> own(first, first + count);
  own.insert(own.end(), first + heads, first + heads + count);
  return own;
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
