#include "runtime/model/packed_tensor.h"

#include <algorithm>
#include <cmath>

#include "runtime/common/error.h"

namespace troupe {
namespace {

bool is_fp8_nan(uint8_t code) { return (code & kernels::kFp8Nan) == kernels::kFp8Nan; }

float stored_scale(const ScaleGrid& grid, kernels::ScaleType type, size_t index) {
  float scale = 0;
  if (!grid.floats.bytes.empty())
    grid.floats.read(grid.nested_block == 0 ? index : index / grid.nested_block, {&scale, 1});
  if (grid.bytes.empty()) return scale;
  const auto code = static_cast<uint8_t>(grid.bytes[index]);
  if (grid.nested_block != 0) {
    // bitsandbytes rounds the product before it adds; a fused multiply-add wouldn't.
    const volatile float product = grid.values[code] * scale;
    return product + grid.offset;
  }
  if (type == kernels::ScaleType::e8m0) return kernels::e8m0_to_float(code);
  return is_fp8_nan(code) ? NAN : kernels::fp8_to_float(code);
}

void read_codes(const PackedTensor& tensor, RowRun rows, size_t first_column, size_t columns,
                const PackedTarget& target) {
  const std::span codes = std::span(target.rows.codes)
                              .subspan(target.first * target.rows.inputs, rows.count * target.rows.inputs);
  if (target.input_order.empty()) {
    tensor.codes.read(rows, first_column, columns, codes.data());
  } else {
    std::vector<uint8_t> stored(rows.count * columns);
    tensor.codes.read(rows, first_column, columns, stored.data());
    auto code = codes.begin();
    for (size_t i = 0; i < rows.count; ++i) {
      for (const int32_t column : target.input_order) *code++ = column < 0 ? 0 : stored[i * columns + column];
    }
  }
  if (tensor.packing.codes == kernels::Codes::fp8 && std::ranges::count_if(codes, is_fp8_nan) > 0)
    refuse("tensor {} holds NaN", tensor.key);
}

// For each of the target's groups, its column of scales, or none if it is only padding.
std::vector<std::optional<size_t>> scale_columns(const PackedTensor& tensor, size_t first_column,
                                                 const PackedTarget& target) {
  std::vector<std::optional<size_t>> columns;
  for (size_t input = 0; input < target.rows.inputs; input += target.rows.packing.group) {
    const int64_t column =
        target.input_order.empty() ? static_cast<int64_t>(input) : target.input_order[input];
    if (column < 0) {
      columns.emplace_back();
    } else if (tensor.input_groups.empty()) {
      columns.emplace_back((first_column + column) / tensor.scales.block_columns);
    } else {
      columns.emplace_back(tensor.input_groups[first_column + column]);
    }
  }
  return columns;
}

}  // namespace

void PackedTensor::read(RowRun rows, size_t first_column, size_t columns, const PackedTarget& target) const {
  if (target.input_order.empty() && !input_groups.empty())
    refuse("tensor {} has its inputs reordered, but the model's settings don't say so", key);
  read_codes(*this, rows, first_column, columns, target);

  const std::vector<std::optional<size_t>> groups = scale_columns(*this, first_column, target);
  const size_t stored_groups = std::ranges::max(groups).value_or(0) + 1;
  std::vector<uint8_t> zeros(rows.count * stored_groups,
                             packing.has_zero_points() ? 1 << (packing.code_bits() - 1) : 0);
  if (zero_points) zero_points->read(rows, 0, stored_groups, zeros.data());

  kernels::PackedRows& out = target.rows;
  for (size_t i = 0; i < rows.count; ++i) {
    const size_t matrix = rows[i] / matrix_rows;
    const size_t first_scale =
        matrix * scales.matrix_step + rows[i] % matrix_rows / scales.block_rows * scales.row_step;
    out.factors[target.first + i] = factors[factors.size() == 1 ? 0 : matrix];
    size_t index = (target.first + i) * groups.size();
    for (const std::optional<size_t>& group : groups) {
      if (group) {
        out.scales[index] =
            stored_scale(scales, packing.scale_type, first_scale + *group * scales.column_step);
        out.zero_points[index] = zeros[i * stored_groups + *group];
        if (!std::isfinite(out.scales[index])) refuse("a scale of tensor {} is not finite", key);
      }
      ++index;
    }
  }
}

}  // namespace troupe
