#include "runtime/adapter/build_pack.h"

#include <algorithm>
#include <cmath>

#include "runtime/adapter/changes.h"
#include "runtime/adapter/dora.h"
#include "runtime/adapter/pack_bytes.h"
#include "runtime/adapter/table_rows.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

using Floats = std::vector<float>;

Floats transpose(const Floats& matrix, size_t rows) {
  const size_t columns = matrix.size() / rows;
  Floats turned(matrix.size());
  for (size_t row = 0; row < rows; ++row) {
    for (size_t column = 0; column < columns; ++column)
      turned[column * rows + row] = matrix[row * columns + column];
  }
  return turned;
}

// From the module's order of outputs to the kernels'.
Floats in_kernel_order(const Module& module, Floats values) {
  if (module.row_order.empty()) return values;
  const size_t width = values.size() / module.rows;
  Floats ordered(values.size());
  for (int row = 0; row < module.rows; ++row) {
    std::copy_n(&values[module.row_order[row] * width], width, &ordered[row * width]);
  }
  return ordered;
}

class PackBuilder {
 public:
  PackBuilder(const Architecture& architecture, const Weights& weights, int vocab)
      : model_(architecture), weights_(weights), vocab_(vocab), writer_(architecture.modules.size(), vocab) {}

  void add(int site, const ModuleChange& change) {
    const Module& module = model_.modules[site];
    if (module.kind == ModuleKind::norm) return add_norm(site, change);

    const ModuleSize size = module_size(module, vocab_);
    writer_.site(site).inputs = size.inputs;
    writer_.site(site).outputs = size.outputs;
    ReplacedRows replaced(change, module, weights_);
    Floats gain;
    if (change.down) gain = add_low_rank(site, change, replaced);
    if (!gain.empty()) writer_.site(site).gain = add_vector(module, gain);
    add_shift(site, change, gain);
    add_rows(site, std::move(replaced));
    kernels::SiteChange& entry = writer_.site(site);
    if (entry.rank == 0 && entry.shift == 0 && entry.row_count == 0) entry = {};  // a copy of the base's
  }

  // The tables come last. They may be gigabytes, so they don't pass through the writer.
  Pack seal(std::span<const kernels::TokenId> invocation, const HostAllocator& allocate) {
    TrailingTiles trailing;
    for (const Table& table : tables_) {
      for (const int site : table.sites)
        writer_.site(site).rows = writer_.size() / kernels::kTileBytes + trailing.count;
      trailing.count += table.rows.tile_count();
    }
    trailing.write = [&](std::span<std::byte> zeros) {
      for (const Table& table : tables_) {
        table.rows.write_tiles(zeros);
        zeros = zeros.subspan(table.rows.tile_count() * kernels::kTileBytes);
      }
    };
    return seal_pack(writer_, invocation, allocate, trailing);
  }

 private:
  void add_norm(int site, const ModuleChange& change) {
    const Module& module = model_.modules[site];
    const Floats base_weight = weights_.read_norm(module);
    const Floats base_bias = module.has_bias ? weights_.read_bias(module) : Floats{};
    Floats weight = change.weight ? change.weight->second.floats() : base_weight;
    const Floats bias = change.bias ? change.bias->second.floats() : base_bias;
    if (weight == base_weight && bias == base_bias) return;
    for (float& value : weight) value += model_.norm_offset;
    writer_.site(site).outputs = module.rows;
    writer_.site(site).gain = add_vector(module, weight);
    if (module.has_bias) writer_.site(site).shift = add_vector(module, bias);
  }

  // Returns DoRA's gains, if it has any.
  Floats add_low_rank(int site, const ModuleChange& change, const ReplacedRows& replaced) {
    const Module& module = model_.modules[site];
    const ModuleSize size = module_size(module, vocab_);
    const auto scale = static_cast<float>(change.scale);
    Floats down = change.down->second.floats();
    Floats up = change.up->second.floats();
    if (change.transposed) {
      down = transpose(down, size.inputs);
      up = transpose(up, change.rank);
    }
    writer_.set_low_rank(site, change.rank, scale, down, in_kernel_order(module, up));
    if (!change.magnitude) return {};

    // An embedding's table is [inputs, outputs], so its update is the transpose of up * down.
    const bool lookup = is_embedding(module);
    const Floats left = lookup ? transpose(down, change.rank) : up;
    const Floats right = lookup ? transpose(up, size.outputs) : down;
    const auto read = [&](int first_row, std::span<kernels::Bf16> out) {
      replaced.read_table(first_row, out);
    };
    return dora_gains({size.rows, module.columns, read, change.rank, scale, left, right},
                      change.magnitude->second.floats(), lookup);
  }

  // The kernels scale the base's bias by the gain, and PEFT doesn't; the shift takes that back.
  void add_shift(int site, const ModuleChange& change, const Floats& gain) {
    if (!change.bias && !change.up_bias && gain.empty()) return;
    const Module& module = model_.modules[site];
    Floats base = module.has_bias ? weights_.read_bias(module) : Floats{};
    base.resize(writer_.site(site).outputs);
    Floats shift = change.bias ? change.bias->second.floats() : base;
    const Floats up_bias = change.up_bias ? change.up_bias->second.floats() : Floats(shift.size());
    for (size_t i = 0; i < shift.size(); ++i) {
      const float factor = gain.empty() ? 1 : gain[i];
      shift[i] += factor * (static_cast<float>(change.scale) * up_bias[i] - base[i]);
    }
    if (std::ranges::any_of(shift, [](float value) { return value != 0; })) {
      writer_.site(site).shift = add_vector(module, shift);
    }
  }

  void add_rows(int site, ReplacedRows replaced) {
    if (replaced.ids().empty()) return;
    kernels::SiteChange& entry = writer_.site(site);
    entry.row_count = replaced.ids().size();
    if (const auto twin = std::ranges::find(tables_, replaced, &Table::rows); twin != tables_.end()) {
      entry.row_ids = writer_.site(twin->sites.front()).row_ids;
      twin->sites.push_back(site);
      return;
    }
    entry.row_ids = writer_.add_ids(replaced.ids());
    tables_.push_back({{site}, std::move(replaced)});
  }

  kernels::TileIndex add_vector(const Module& module, const Floats& values) {
    if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
      refuse("the adapter's values for {} overflow; training diverged, so use an earlier checkpoint",
             module.path);
    }
    return writer_.add_floats(in_kernel_order(module, values));
  }

  struct Table {
    std::vector<int> sites;  // a head with the embedding's rows shares its tiles
    ReplacedRows rows;
  };

  const Architecture& model_;
  const Weights& weights_;
  int vocab_;
  kernels::PackWriter writer_;
  std::vector<Table> tables_;
};

}  // namespace

Pack build_pack(const AdapterContent& content, const Architecture& architecture, const Weights& weights,
                const HostAllocator& allocate) {
  const AdapterChanges changes = resolve_changes(content, architecture);
  PackBuilder builder(architecture, weights, changes.vocab);
  for (const auto& [site, change] : changes.sites) builder.add(site, change);
  return builder.seal(changes.config.invocation, allocate);
}

}  // namespace troupe
