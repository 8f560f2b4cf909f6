#include "runtime/model/sharding.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "runtime/common/error.h"

namespace troupe {
namespace {

constexpr std::array kShardCounts = {1, 2, 4, 8};

// Empty if nothing stands in the way.
std::string obstacle(const Architecture& model, int shards) {
  const kernels::ModelShape& shape = model.shape;
  if (std::ranges::count(kShardCounts, shards) == 0) return "a group has 2, 4 or 8 shards";
  if (shape.heads % shards != 0)
    return fmt::format("it doesn't divide the model's {} attention heads", shape.heads);
  for (const int kv_heads : {shape.kv_heads, shape.global.kv_heads}) {
    if (kv_heads % shards != 0 && shards % kv_heads != 0)
      return fmt::format("it is neither a divisor nor a multiple of the model's {} KV heads", kv_heads);
  }
  if (shape.recurrent.key_heads % shards != 0)
    return fmt::format("it doesn't divide the model's {} recurrent key heads", shape.recurrent.key_heads);
  for (const LayerSites& layer : model.layers) {
    const Module& out = model.modules[layer.attention ? layer.attention->out : layer.recurrence->out];
    if (out.packed && out.columns / shards % kernels::kPackedBlock != 0)
      return fmt::format("a shard's heads would end inside a block of {} weights",
                         name_of(out.format.packing));
  }
  return {};
}

struct Share {
  Range range;
  bool zero = false;
};

// Whole units, as evenly as can be; the earlier shards take the odd ones.
Share share_of(int width, int unit, kernels::Shard shard) {
  if (shard.count == 1) return {{0, width}};
  const int units = width / unit;
  const int count = units / shard.count + (shard.index < units % shard.count ? 1 : 0);
  if (count == 0) return {{0, unit}, true};
  return {{(units / shard.count * shard.index + std::min(shard.index, units % shard.count)) * unit,
           count * unit}};
}

// A part of a fused projection's outputs, and this shard's among them.
struct FusedPart {
  int outputs = 0;
  Range own;
};

// The parts fill one module after another. Those left over are ignored, such as `up` in an MLP with no gate.
void split_outputs(Sharding& sharding, const Architecture& model, const std::vector<int>& sites,
                   const std::vector<FusedPart>& parts) {
  auto part = parts.begin();
  for (const int site : sites) {
    std::vector<Range>& rows = sharding.sites[site].rows = {};
    for (int first = 0; first < model.modules[site].rows; first += part++->outputs)
      rows.push_back({first + part->own.first, part->own.count});
  }
}

// With fewer heads than shards, several shards hold each.
FusedPart heads_of(int heads, int size, kernels::Shard shard) {
  return {heads * size, {shard.index * heads / shard.count * size, std::max(heads / shard.count, 1) * size}};
}

void split_inputs(Sharding& sharding, int site, const Share& share) {
  ModuleSlice& slice = sharding.sites[site];
  slice.columns = share.range;
  slice.zero = share.zero;
  slice.adds_bias = sharding.shard.index == 0;
}

// Returns the shard's width.
int split_mlp(Sharding& sharding, const Architecture& model, const std::vector<int>& in, int out) {
  const int width = model.modules[out].columns;
  // This goes by `format`, and not by `packed`, since a node without the tensors must cut alike. If any
  // layer's experts are quantised, all are cut in whole blocks, so that they keep one width.
  const Module& own = model.modules[out];
  const auto has_format = [&](const Module& other) {
    return (own.experts > 0 ? other.experts > 0 : &other == &own) && other.format.packing.packed();
  };
  const bool in_blocks = width % kernels::kPackedBlock == 0 && std::ranges::any_of(model.modules, has_format);
  const Share share =
      share_of(width, in_blocks ? kernels::kPackedBlock : kernels::kTileWidth, sharding.shard);
  split_outputs(sharding, model, in, std::vector(2, FusedPart{width, share.range}));
  split_inputs(sharding, out, share);
  return share.range.count;
}

void split_layer(Sharding& sharding, const Architecture& model, const LayerSites& layer) {
  const kernels::Shard shard = sharding.shard;
  if (layer.attention) {
    const kernels::ModelShape whole =
        layer.attention->global_heads ? model.shape.with_global_heads() : model.shape;
    const FusedPart queries = heads_of(whole.heads, whole.head_size, shard);
    std::vector parts(model.gated_attention ? 2 : 1, queries);
    parts.insert(parts.end(), 2, heads_of(whole.kv_heads, whole.head_size, shard));
    split_outputs(sharding, model, layer.attention->qkv, parts);
    split_inputs(sharding, layer.attention->out, {queries.own});
  } else {
    const kernels::RecurrentShape& whole = model.shape.recurrent;
    const FusedPart keys = heads_of(whole.key_heads, whole.key_size, shard);
    const FusedPart values = heads_of(whole.value_heads, whole.value_size, shard);
    split_outputs(sharding, model, layer.recurrence->in, {keys, keys, values, values});
    split_inputs(sharding, layer.recurrence->out, {values.own});
  }
  kernels::ModelShape& shape = sharding.shape;
  if (layer.mlp)
    shape.intermediate =
        std::max(shape.intermediate, split_mlp(sharding, model, layer.mlp->in, layer.mlp->out));
  if (const auto& experts = layer.experts)
    shape.experts.width = split_mlp(sharding, model, {experts->gate, experts->up}, experts->down);
}

}  // namespace

int ModuleSlice::row_count() const {
  int count = 0;
  for (const Range& range : rows) count += range.count;
  return count;
}

Sharding shard_model(const Architecture& model, kernels::Shard shard) {
  if (const std::string cause = obstacle(model, shard.count); !cause.empty()) {
    std::vector<int> possible;
    std::ranges::copy_if(kShardCounts, std::back_inserter(possible),
                         [&](int count) { return obstacle(model, count).empty(); });
    refuse("tensor_parallel is {}, but {}; this model can take {}", shard.count, cause,
           fmt::join(possible, ", "));
  }
  const kernels::ModelShape& whole = model.shape;
  Sharding sharding{shard, whole};
  for (const Module& module : model.modules) {
    const int rows = module.narrow
                         ? static_cast<int>(kernels::tiles_across(module.rows)) * kernels::kTileWidth
                         : module.rows;
    sharding.sites.push_back({{{0, rows}}, {0, module.columns}});
  }

  kernels::ModelShape& shape = sharding.shape;
  for (int* heads : {&shape.heads, &shape.kv_heads, &shape.global.kv_heads, &shape.recurrent.key_heads,
                     &shape.recurrent.value_heads})
    *heads = (*heads + shard.count - 1) / shard.count;
  shape.intermediate = 0;
  for (const LayerSites& layer : model.layers) split_layer(sharding, model, layer);

  const auto split_table = [&](int site) {
    split_inputs(sharding, site, share_of(model.modules[site].columns, kernels::kTileWidth, shard));
  };
  split_table(model.embedding);
  split_table(model.head);
  if (model.layer_embedding) split_table(model.layer_embedding->table);
  return sharding;
}

MatrixForm matrix_form(const Architecture& model, const Sharding& sharding, const std::vector<int>& sites) {
  const Module& first = model.modules[sites.front()];
  const Range columns = sharding.sites[sites.front()].columns;
  MatrixForm form{first.format.packing, first.format.reordered, columns.count};
  for (const int site : sites) {
    const Module& module = model.modules[site];
    const kernels::Packing& own = module.format.packing;
    if (!module.packed || own.codes != form.packing.codes || own.scale_type != form.packing.scale_type ||
        module.format.reordered != form.reordered) {
      return {.most_inputs = columns.count};
    }
    form.packing.group =
        std::gcd(std::gcd(form.packing.group, own.group), std::gcd(columns.first, columns.count));
  }
  if (form.reordered && columns.count < first.columns) {
    form.packing.group = kernels::kSmallestGroup;
    const int groups = (first.columns - 1) / first.format.stored_group + 1;
    form.most_inputs +=
        (groups * (kernels::kSmallestGroup - 1) / kernels::kPackedBlock + 1) * kernels::kPackedBlock;
  }
  return form;
}

}  // namespace troupe
