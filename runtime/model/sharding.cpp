#include "runtime/model/sharding.h"

#include <fmt/format.h>

#include <algorithm>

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
  if (shape.kv_heads % shards != 0 && shards % shape.kv_heads != 0) {
    return fmt::format("it is neither a divisor nor a multiple of the model's {} KV heads", shape.kv_heads);
  }
  if (model.packing != kernels::Packing::none &&
      shape.heads / shards * shape.head_size % kernels::kPackedBlock != 0) {
    return fmt::format("a shard's heads would end inside a block of {} weights", name_of(model.packing));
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

// The parts are either a module each, or all in one.
void split_outputs(Sharding& sharding, const std::vector<int>& sites, const std::vector<FusedPart>& parts) {
  for (const int site : sites) sharding.sites[site].rows.clear();
  int first = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    const bool fused = sites.size() == 1;
    sharding.sites[sites[fused ? 0 : i]].rows.push_back({first + parts[i].own.first, parts[i].own.count});
    if (fused) first += parts[i].outputs;
  }
}

void split_inputs(Sharding& sharding, int site, const Share& share) {
  ModuleSlice& slice = sharding.sites[site];
  slice.columns = share.range;
  slice.zero = share.zero;
  slice.adds_bias = sharding.shard.index == 0;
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
  for (const Module& module : model.modules)
    sharding.sites.push_back({{{0, module.rows}}, {0, module.columns}});

  const Share mlp =
      share_of(whole.intermediate,
               model.packing == kernels::Packing::none ? kernels::kTileWidth : kernels::kPackedBlock, shard);
  sharding.shape.heads = whole.heads / shard.count;
  sharding.shape.kv_heads = std::max(whole.kv_heads / shard.count, 1);
  sharding.shape.intermediate = mlp.range.count;
  const int size = whole.head_size;
  const FusedPart queries{whole.heads * size,
                          {shard.index * sharding.shape.heads * size, sharding.shape.heads * size}};
  const FusedPart keys{whole.kv_heads * size,
                       {shard.index * whole.kv_heads / shard.count * size, sharding.shape.kv_heads * size}};

  for (const LayerSites& layer : model.layers) {
    split_outputs(sharding, layer.qkv, {queries, keys, keys});
    split_inputs(sharding, layer.attention_out, {queries.own});
    const size_t mlp_parts =
        layer.mlp_in.size() * model.modules[layer.mlp_in.front()].rows / whole.intermediate;
    split_outputs(sharding, layer.mlp_in, std::vector(mlp_parts, FusedPart{whole.intermediate, mlp.range}));
    split_inputs(sharding, layer.mlp_out, mlp);
  }
  const Share hidden = share_of(whole.hidden, kernels::kTileWidth, shard);
  split_inputs(sharding, model.embedding, hidden);
  split_inputs(sharding, model.head, hidden);
  return sharding;
}

kernels::Packing fused_packing(const Architecture& model, const std::vector<int>& sites) {
  const bool all =
      std::ranges::all_of(sites, [&](int site) { return model.modules[site].packing == model.packing; });
  return all ? model.packing : kernels::Packing::none;
}

}  // namespace troupe
