#include "runtime/model/weights.h"

#include "runtime/model/quantise.h"

namespace troupe {

void Weights::read_block(const Module& module, const Block& block, std::span<kernels::Bf16> out) const {
  if (!module.packed && !holds_packed(module)) return read_stored(module, block, out);

  // Whole rows, since the columns may begin and end inside a group.
  const size_t count = out.size() / block.columns;
  const std::span<const int32_t> groups = input_groups(module, block.expert);
  const std::vector<int32_t> order = groups.empty() ? std::vector<int32_t>() : order_by_group(groups, 1);
  kernels::PackedRows rows(module.format.packing, static_cast<int>(count), module.columns);
  read_packed(module, {block.first_row, 0, module.columns, block.expert}, {rows, 0, count, order});
  const std::vector<kernels::Bf16> whole = dequantise(rows);
  for (size_t row = 0; row < count; ++row) {
    for (int input = 0; input < module.columns; ++input) {
      const int column = (order.empty() ? input : order[input]) - block.first_column;
      if (column >= 0 && column < block.columns)
        out[row * block.columns + column] = whole[row * module.columns + input];
    }
  }
}

void Weights::read_packed(const Module& module, const Block& block, const PackedTarget& target) const {
  if (holds_packed(module)) return read_stored_packed(module, block, target);
  std::vector<kernels::Bf16> values(target.count * block.columns);
  read_stored(module, block, values);
  quantise(values, target);
}

}  // namespace troupe
