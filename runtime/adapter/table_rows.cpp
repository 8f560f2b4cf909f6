#include "runtime/adapter/table_rows.h"

#include <algorithm>
#include <cmath>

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

ReplacedRows find_replaced_rows(const ModuleChange& change, const Module& module, const Weights& weights) {
  std::map<int, size_t> tokens;  // id → its row of token_rows; of two for one id, the last counts
  for (size_t row = 0; row < change.token_ids.size(); ++row) tokens[change.token_ids[row]] = row;

  const size_t width = module.columns;
  std::vector<Bf16> row(width);
  std::vector<Bf16> base(width);
  ReplacedRows replaced;
  const auto consider = [&](int id) {
    const auto token = tokens.find(id);
    if (token != tokens.end()) {
      change.token_rows->second.read(token->second * width, row);
    } else {
      change.weight->second.read(id * width, row);
    }
    if (id < module.rows) {
      weights.read_rows(module, id, base);
      if (same_row(row, base)) return;
    }
    replaced.ids.push_back(id);
    replaced.values.insert(replaced.values.end(), row.begin(), row.end());
  };
  if (change.weight) {
    for (int id = 0; id < change.weight->second.shape[0]; ++id) consider(id);
  } else {
    for (const auto& token : tokens) consider(token.first);
  }
  return replaced;
}

void read_with_replaced(const Weights& weights, const Module& module, const ReplacedRows& replaced,
                        int first_row, std::span<Bf16> out) {
  const size_t width = module.columns;
  const int end = first_row + static_cast<int>(out.size() / width);
  const int base_rows = std::min(end, module.rows) - first_row;
  if (base_rows > 0) weights.read_rows(module, first_row, out.first(base_rows * width));
  for (auto id = std::ranges::lower_bound(replaced.ids, first_row); id != replaced.ids.end() && *id < end;
       ++id) {
    std::copy_n(&replaced.values[(id - replaced.ids.begin()) * width], width,
                &out[(*id - first_row) * width]);
  }
}

}  // namespace troupe
