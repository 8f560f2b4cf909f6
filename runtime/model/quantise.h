#pragma once

#include <span>
#include <vector>

#include "kernels/bf16.h"
#include "runtime/model/packed_tensor.h"

namespace troupe {

// To NF4 or FP8. NF4's results are bitsandbytes', bit for bit.
void quantise(std::span<const kernels::Bf16> weights, const PackedTarget& target);
std::vector<kernels::Bf16> dequantise(const kernels::PackedRows& rows);

// The columns by their groups, each of which is padded with -1 to a multiple of `multiple`.
std::vector<int32_t> order_by_group(std::span<const int32_t> groups, int multiple);

}  // namespace troupe
