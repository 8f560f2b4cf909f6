#pragma once

#include <span>

#include "kernels/bf16.h"
#include "kernels/packing.h"

namespace troupe {

// Both take one scale for each kPackedBlock weights. NF4's results are bitsandbytes', bit for bit.
void quantise(kernels::Packing packing, std::span<const kernels::Bf16> weights, std::span<uint8_t> codes,
              std::span<float> scales);
void dequantise(kernels::Packing packing, std::span<const uint8_t> codes, std::span<const float> scales,
                std::span<kernels::Bf16> weights);

}  // namespace troupe
