#include "kernels/cpu/token_ops.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace troupe::kernels::cpu {
namespace {

std::optional<size_t> find_replaced_row(const PackView& pack, const SiteChange& change, int id) {
  for (size_t low = 0, high = change.row_count; low < high;) {
    const size_t middle = (low + high) / 2;
    const auto found = pack.element<int32_t>(change.row_ids, middle);
    if (found == id) return middle;
    if (found < id) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return std::nullopt;
}

void change_entry(const Simd& simd, const PackView& pack, const SiteChange& change, int id, int width,
                  float* out) {
  thread_local std::vector<std::byte> spare;
  if (const auto row = find_replaced_row(pack, change, id)) {
    const size_t first = *row / kTileRanks * kTileRanks;
    const Bf16* rows = pack.read<Bf16>(change.rows, first * width, kTileRanks * width, spare);
    for (int i = 0; i < width; ++i) out[i] = to_float(rows[down_index(*row - first, i, width)]);
  }
  if (change.rank && id < static_cast<int>(change.inputs)) {
    std::vector<float> column(change.rank);
    for (size_t r = 0; r < change.rank; ++r) {
      column[r] = change.scale * to_float(pack.element<Bf16>(change.down, down_index(r, id, change.inputs)));
    }
    const Bf16* up = pack.read<Bf16>(change.up, 0, column.size() * width, spare);
    add_low_rank(simd, {column.data(), 0, 1}, change.rank, up, width, {out, 0, 1});
  }
  if (change.gain) simd.scale_and_shift(out, width, pack.read<float>(change.gain, 0, width, spare), nullptr);
}

}  // namespace

void look_up(const Simd& simd, const Embedding& embedding, const PackView* pack, int id,
             std::span<float> row) {
  const StripMatrix& table = strips_of(embedding.table);
  const int width = table.inputs();
  std::fill(row.begin(), row.end(), 0.0F);
  float* out = &row[embedding.first_column];
  if (id < table.outputs()) table.read_row(id, out);
  if (pack) change_entry(simd, *pack, pack->site(embedding.site), id, width, out);
  if (embedding.scale == 1) return;
  for (int i = 0; i < width; ++i) out[i] *= embedding.scale;
}

void apply_norm(const Simd& simd, const Norm& norm, const PackView* pack, const float* in, int width,
                float* out) {
  if (!norm.weight) return simd.scale(in, width, 1, out);
  const float* weight = floats(norm.weight);
  const float* bias = floats(norm.bias);
  if (pack && norm.site != kNoSite) {
    thread_local std::vector<std::byte> spare_weight, spare_bias;
    const SiteChange& change = pack->site(norm.site);
    if (change.gain) weight = pack->read<float>(change.gain, 0, width, spare_weight);
    if (change.shift) bias = pack->read<float>(change.shift, 0, width, spare_bias);
  }
  simd.normalize(in, width, norm.kind, norm.epsilon, weight, bias, out);
}

void apply_part_of_norm(const Simd& simd, const Norm& norm, const PackView* pack, float mean_square,
                        int first, std::span<float> part) {
  thread_local std::vector<std::byte> spare;
  const float* weight = floats(norm.weight) + first;
  if (pack && pack->site(norm.site).gain)
    weight = pack->read<float>(pack->site(norm.site).gain, first, part.size(), spare);
  const int width = static_cast<int>(part.size());
  simd.scale(part.data(), width, 1 / std::sqrt(mean_square + norm.epsilon), part.data());
  simd.scale_and_shift(part.data(), width, weight, nullptr);
}

}  // namespace troupe::kernels::cpu
