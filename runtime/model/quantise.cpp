#include "runtime/model/quantise.h"

#include <algorithm>
#include <cmath>

namespace troupe {
namespace {

using kernels::kNf4Values;
using kernels::kPackedBlock;
using BlockValues = std::array<float, kPackedBlock>;

void encode_nf4(const BlockValues& values, uint8_t* codes) {
  std::array<int, kPackedBlock> nearest{};
  for (size_t code = 1; code < kNf4Values.size(); ++code) {
    const float midpoint = (kNf4Values[code - 1] + kNf4Values[code]) / 2;
    for (int i = 0; i < kPackedBlock; ++i) nearest[i] += values[i] > midpoint ? 1 : 0;
  }
  std::ranges::copy(nearest, codes);
}

}  // namespace

void quantise(std::span<const kernels::Bf16> weights, const PackedTarget& target) {
  kernels::PackedRows& rows = target.rows;
  const bool nf4 = rows.packing.codes == kernels::Codes::nf4;
  for (size_t block = target.first * rows.groups(); !weights.empty();
       ++block, weights = weights.subspan(kPackedBlock)) {
    BlockValues values;
    float largest = 0;
    for (int i = 0; i < kPackedBlock; ++i) {
      values[i] = to_float(weights[i]);
      largest = std::max(largest, std::abs(values[i]));
    }
    rows.scales[block] = nf4 ? largest : largest / kernels::kLargestFp8;
    const float inverse = 1 / std::max(rows.scales[block], 1e-38F);
    for (float& value : values) value *= inverse;

    uint8_t* out = &rows.codes[block * kPackedBlock];
    if (nf4) {
      encode_nf4(values, out);
    } else {
      std::ranges::transform(values, out, kernels::to_fp8);
    }
  }
}

std::vector<kernels::Bf16> dequantise(const kernels::PackedRows& rows) {
  std::array<float, 256> values{};
  for (int code = 0; code < 1 << rows.packing.code_bits(); ++code)
    values[code] = code_value(rows.packing.codes, code);
  std::vector<kernels::Bf16> weights(rows.codes.size());
  const size_t size = rows.packing.group;
  for (size_t group = 0; group < rows.scales.size(); ++group) {
    const float scale = rows.scales[group] * rows.factors[group / rows.groups()];
    const float zero_point = rows.zero_points[group];
    for (size_t i = group * size; i < (group + 1) * size; ++i)
      weights[i] = kernels::to_bf16((values[rows.codes[i]] - zero_point) * scale);
  }
  return weights;
}

std::vector<int32_t> order_by_group(std::span<const int32_t> groups, int multiple) {
  std::vector<std::vector<int32_t>> members(std::ranges::max(groups) + 1);
  for (int32_t column = 0; column < std::ssize(groups); ++column) members[groups[column]].push_back(column);
  std::vector<int32_t> order;
  for (const std::vector<int32_t>& columns : members) {
    order.insert(order.end(), columns.begin(), columns.end());
    order.resize((order.size() + multiple - 1) / multiple * multiple, -1);
  }
  return order;
}

}  // namespace troupe
