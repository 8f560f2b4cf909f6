#include "runtime/adapter/build_pack.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "runtime/adapter/changes.h"
#include "runtime/adapter/dora.h"
#include "runtime/adapter/pack_draft.h"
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

// The kernels may keep a module's outputs in another order. Returns the output that they have at `place`.
size_t output_at(const Module& module, size_t place) {
  return module.row_order.empty() ? place : module.row_order[place];
}

// Hands `put` each value of a matrix with its row and column, holding only one row at a time.
template <class Put>
void for_each_value(const TensorView& matrix, Put put) {
  std::vector<kernels::Bf16> values(matrix.shape[1]);
  for (int64_t row = 0; row < matrix.shape[0]; ++row) {
    matrix.read(row * values.size(), values);
    for (size_t column = 0; column < values.size(); ++column) put(row, column, values[column]);
  }
}

void put_value(std::span<std::byte> tiles, size_t index, kernels::Bf16 value) {
  std::memcpy(&tiles[index * sizeof value], &value, sizeof value);
}

void write_down(const ModuleChange& change, size_t inputs, std::span<std::byte> zeros) {
  for_each_value(change.down->second, [&](size_t r, size_t input, kernels::Bf16 value) {
    if (change.transposed) std::swap(r, input);
    put_value(zeros, kernels::down_index(r, input, inputs), value);
  });
}

void write_up(const ModuleChange& change, const Module& module, size_t outputs, std::span<std::byte> zeros) {
  std::vector<size_t> places(outputs);
  for (size_t place = 0; place < outputs; ++place) places[output_at(module, place)] = place;
  for_each_value(change.up->second, [&](size_t output, size_t r, kernels::Bf16 value) {
    if (change.transposed) std::swap(output, r);
    put_value(zeros, kernels::up_index(places[output], r, change.rank), value);
  });
}

// Writes each expert's [rows, columns] to its own tiles, at index(row, column).
void write_stack(const MatrixStack& stack, int rows, int columns, size_t tiles_each,
                 std::span<std::byte> zeros, const auto& index) {
  std::vector<kernels::Bf16> values(size_t{1} * rows * columns);
  for (size_t expert = 0; expert * tiles_each * kernels::kTileBytes < zeros.size(); ++expert) {
    stack.read({0, 0, columns, static_cast<int>(expert)}, values);
    const std::span<std::byte> tiles = zeros.subspan(expert * tiles_each * kernels::kTileBytes);
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < columns; ++column)
        put_value(tiles, index(row, column), values[size_t{1} * row * columns + column]);
    }
  }
}

class PackBuilder {
 public:
  PackBuilder(const Architecture& architecture, const Weights& weights, int vocab)
      : model_(architecture), weights_(weights), vocab_(vocab), draft_(architecture.modules.size(), vocab) {}

  // `change` must last until the pack is sealed.
  void add(int site, const ModuleChange& change) {
    const Module& module = model_.modules[site];
    if (module.kind == ModuleKind::norm) return add_norm(site, change);

    const ModuleSize size = module_size(module, vocab_);
    draft_.site(site).inputs = size.inputs;
    draft_.site(site).outputs = size.outputs;
    ReplacedRows replaced(change, module, weights_);
    if (change.down) add_low_rank(site, change);
    if (change.experts) add_experts(site, change);
    const Floats gain = change.magnitude ? gains_of(module, change, replaced) : Floats();
    if (!gain.empty()) draft_.site(site).gain = add_vector(module, gain);
    add_shift(site, change, gain);
    add_rows(site, std::move(replaced));
    kernels::SiteChange& entry = draft_.site(site);
    if (entry.rank == 0 && entry.shift == 0 && entry.row_count == 0) entry = {};  // a copy of the base's
  }

  void add_score(const TensorView& score) {
    const Floats values = score.floats();
    draft_.site(model_.head).labels = score.shape[0];
    draft_.site(model_.head).score = draft_.add_copy(std::as_bytes(std::span(values)));
  }

  // The tables come last, when it is known which sites share one.
  Pack seal(std::span<const kernels::TokenId> invocation, const HostAllocator& allocate) {
    for (const Table& table : tables_) {
      const kernels::TileIndex rows = draft_.add_tiles(
          table.rows.tile_count(), [&table](std::span<std::byte> zeros) { table.rows.write_tiles(zeros); });
      for (const int site : table.sites) draft_.site(site).rows = rows;
    }
    return draft_.seal(invocation, allocate);
  }

 private:
  void add_norm(int site, const ModuleChange& change) {
    const Module& module = model_.modules[site];
    const Floats base_weight = weights_.read_norm(module);
    const Floats base_bias = module.has_bias ? weights_.read_bias(module) : Floats{};
    Floats weight = change.weight ? change.weight->second.floats() : base_weight;
    const Floats bias = change.bias ? change.bias->second.floats() : base_bias;
    if (weight == base_weight && bias == base_bias) return;
    for (float& value : weight) value += module.norm_offset;
    draft_.site(site).outputs = module.rows;
    draft_.site(site).gain = add_vector(module, weight);
    if (module.has_bias) draft_.site(site).shift = add_vector(module, bias);
  }

  void add_low_rank(int site, const ModuleChange& change) {
    const Module& module = model_.modules[site];
    kernels::SiteChange& entry = draft_.site(site);
    entry.rank = kernels::tiles_down(change.rank) * kernels::kTileRanks;
    entry.scale = static_cast<float>(change.scale);
    entry.down =
        draft_.add_tiles(kernels::matrix_tiles(entry.rank, entry.inputs),
                         [&](std::span<std::byte> zeros) { write_down(change, entry.inputs, zeros); });
    entry.up =
        draft_.add_tiles(kernels::matrix_tiles(entry.rank, entry.outputs),
                         [&](std::span<std::byte> zeros) { write_up(change, module, entry.outputs, zeros); });
  }

  void add_experts(int site, const ModuleChange& change) {
    const Module& module = model_.modules[site];
    const ExpertUpdates& updates = *change.experts;
    kernels::SiteChange& entry = draft_.site(site);
    entry.rank = kernels::tiles_down(change.rank) * kernels::kTileRanks;
    entry.scale = static_cast<float>(change.scale);
    const size_t down_tiles = kernels::matrix_tiles(entry.rank, entry.inputs);
    const size_t up_tiles = kernels::matrix_tiles(entry.rank, entry.outputs);
    entry.down_step = updates.down.shared() ? 0 : down_tiles;
    entry.up_step = updates.up.shared() ? 0 : up_tiles;
    const auto write_downs = [&, down_tiles](std::span<std::byte> zeros) {
      write_stack(updates.down, change.rank, module.columns, down_tiles, zeros,
                  [&](size_t r, size_t input) { return kernels::down_index(r, input, entry.inputs); });
    };
    const auto write_ups = [&, up_tiles](std::span<std::byte> zeros) {
      write_stack(updates.up, module.rows, change.rank, up_tiles, zeros,
                  [&](size_t output, size_t r) { return kernels::up_index(output, r, entry.rank); });
    };
    entry.down =
        updates.shares_down
            ? draft_.site(site - 1).down
            : draft_.add_tiles(down_tiles + (module.experts - 1) * size_t{entry.down_step}, write_downs);
    entry.up = draft_.add_tiles(up_tiles + (module.experts - 1) * size_t{entry.up_step}, write_ups);
  }

  // DoRA's factor for each output.
  Floats gains_of(const Module& module, const ModuleChange& change, const ReplacedRows& replaced) const {
    const ModuleSize size = module_size(module, vocab_);
    const auto scale = static_cast<float>(change.scale);
    Floats down = change.down->second.floats();
    Floats up = change.up->second.floats();
    if (change.transposed) {
      down = transpose(down, size.inputs);
      up = transpose(up, change.rank);
    }

    // An embedding's table is [inputs, outputs], so its update is the transpose of up * down.
    const bool lookup = is_embedding(module);
    const Floats& left = lookup ? down : up;
    const Floats& right = lookup ? up : down;
    if (lookup) {
      down = transpose(down, change.rank);
      up = transpose(up, size.outputs);
    }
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
    base.resize(draft_.site(site).outputs);
    Floats shift = change.bias ? change.bias->second.floats() : base;
    const Floats up_bias = change.up_bias ? change.up_bias->second.floats() : Floats(shift.size());
    for (size_t i = 0; i < shift.size(); ++i) {
      const float factor = gain.empty() ? 1 : gain[i];
      shift[i] += factor * (static_cast<float>(change.scale) * up_bias[i] - base[i]);
    }
    if (std::ranges::any_of(shift, [](float value) { return value != 0; })) {
      draft_.site(site).shift = add_vector(module, shift);
    }
  }

  void add_rows(int site, ReplacedRows replaced) {
    if (replaced.ids().empty()) return;
    kernels::SiteChange& entry = draft_.site(site);
    entry.row_count = replaced.ids().size();
    if (const auto twin = std::ranges::find(tables_, replaced, &Table::rows); twin != tables_.end()) {
      entry.row_ids = draft_.site(twin->sites.front()).row_ids;
      twin->sites.push_back(site);
      return;
    }
    entry.row_ids = draft_.add_copy(std::as_bytes(std::span(replaced.ids())));
    tables_.push_back({{site}, std::move(replaced)});
  }

  kernels::TileIndex add_vector(const Module& module, const Floats& values) {
    if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
      refuse("the adapter's values for {} overflow; training diverged, so use an earlier checkpoint",
             module.path);
    }
    Floats ordered(values.size());
    for (size_t place = 0; place < values.size(); ++place) ordered[place] = values[output_at(module, place)];
    return draft_.add_copy(std::as_bytes(std::span(ordered)));
  }

  struct Table {
    std::vector<int> sites;  // a head with the embedding's rows shares its tiles
    ReplacedRows rows;
  };

  const Architecture& model_;
  const Weights& weights_;
  int vocab_;
  PackDraft draft_;
  std::vector<Table> tables_;
};

}  // namespace

Pack build_pack(const AdapterContent& content, const Architecture& architecture, const Weights& weights,
                const HostAllocator& allocate) {
  const AdapterChanges changes = resolve_changes(content, architecture);
  PackBuilder builder(architecture, weights, changes.vocab);
  for (const auto& [site, change] : changes.sites) builder.add(site, change);
  if (changes.score) builder.add_score(changes.score->second);
  return builder.seal(changes.config.invocation, allocate);
}

}  // namespace troupe
