#include "runtime/adapter/table_rows.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/pack_layout.h"

namespace troupe {
namespace {

using kernels::Bf16;

// A copy saved in fp16 has lost the last bits of its smallest values, and is still a copy.
bool same_row(std::span<const Bf16> a, std::span<const Bf16> b) {
  constexpr float kFp16Rounding = 0x1p-25F;
  return std::ranges::equal(
      a, b, [](Bf16 x, Bf16 y) { return std::abs(to_float(x) - to_float(y)) <= kFp16Rounding; });
}

}  // namespace

ReplacedRows::ReplacedRows(const ModuleChange& change, const Module& module, const Weights& weights)
    : module_(module), weights_(weights) {
  std::map<int, size_t> tokens;  // id → its row of token_rows; of two for one id, the last counts
  for (size_t row = 0; row < change.token_ids.size(); ++row) tokens[change.token_ids[row]] = row;

  std::vector<Bf16> row(module.columns);
  std::vector<Bf16> base(module.columns);
  const auto consider = [&](int id) {
    const auto token = tokens.find(id);
    const Source source = token != tokens.end() ? Source{&change.token_rows->second, token->second}
                                                : Source{&change.weight->second, static_cast<size_t>(id)};
    if (id < module.rows) {
      source.tensor->read(source.row * row.size(), row);
      weights.read_rows(module, id, base);
      if (same_row(row, base)) return;
    }
    ids_.push_back(id);
    sources_.push_back(source);
  };
  if (change.weight) {
    for (int id = 0; id < change.weight->second.shape[0]; ++id) consider(id);
  } else {
    for (const auto& token : tokens) consider(token.first);
  }
}

bool ReplacedRows::operator==(const ReplacedRows& other) const {
  if (ids_ != other.ids_) return false;
  std::vector<Bf16> ours(module_.columns);
  std::vector<Bf16> theirs(other.module_.columns);
  for (size_t index = 0; index < ids_.size(); ++index) {
    read(index, ours);
    other.read(index, theirs);
    if (ours != theirs) return false;
  }
  return true;
}

void ReplacedRows::read_table(int first_row, std::span<Bf16> out) const {
  const size_t width = module_.columns;
  const int end = first_row + static_cast<int>(out.size() / width);
  const int base_rows = std::min(end, module_.rows) - first_row;
  if (base_rows > 0) weights_.read_rows(module_, first_row, out.first(base_rows * width));
  for (auto id = std::ranges::lower_bound(ids_, first_row); id != ids_.end() && *id < end; ++id) {
    read(id - ids_.begin(), out.subspan((*id - first_row) * width, width));
  }
}

size_t ReplacedRows::tile_count() const { return kernels::matrix_tiles(ids_.size(), module_.columns); }

// A table is a whole number of tiles wide, as the hidden size is.
void ReplacedRows::write_tiles(std::span<std::byte> zeros) const {
  std::vector<Bf16> row(module_.columns);
  for (size_t index = 0; index < ids_.size(); ++index) {
    read(index, row);
    for (size_t column = 0; column < row.size(); column += kernels::kTileWidth) {
      std::memcpy(&zeros[kernels::down_index(index, column, row.size()) * sizeof(Bf16)], &row[column],
                  kernels::kTileWidth * sizeof(Bf16));
    }
  }
}

void ReplacedRows::read(size_t index, std::span<Bf16> out) const {
  sources_[index].tensor->read(sources_[index].row * out.size(), out);
}

}  // namespace troupe
