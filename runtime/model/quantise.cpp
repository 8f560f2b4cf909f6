#include "runtime/model/quantise.h"

#include <algorithm>
#include <cmath>

namespace troupe {
namespace {

using kernels::kNf4Values;
using kernels::kPackedBlock;
using BlockValues = std::array<float, kPackedBlock>;

constexpr float kLargestFp8 = 448;

void encode_nf4(const BlockValues& values, uint8_t* codes) {
  std::array<int, kPackedBlock> nearest{};
  for (size_t code = 1; code < kNf4Values.size(); ++code) {
    const float midpoint = (kNf4Values[code - 1] + kNf4Values[code]) / 2;
    for (int i = 0; i < kPackedBlock; ++i) nearest[i] += values[i] > midpoint ? 1 : 0;
  }
  for (int i = 0; i < kPackedBlock / 2; ++i) codes[i] = nearest[2 * i] << 4 | nearest[2 * i + 1];
}

// To the nearest, ties to even.
uint8_t encode_fp8(float value) {
  constexpr float kSmallestNormal = 0x1p-6F;
  const float magnitude = std::min(std::abs(value), kLargestFp8);
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - (120U << 23);
  const uint32_t code = magnitude < kSmallestNormal ? std::lrint(magnitude * 0x1p9F)
                                                    : (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20;
  return code | (std::signbit(value) ? 0x80 : 0);
}

}  // namespace

void quantise(kernels::Packing packing, std::span<const kernels::Bf16> weights, std::span<uint8_t> codes,
              std::span<float> scales) {
  for (size_t block = 0; block < scales.size(); ++block) {
    BlockValues values;
    float largest = 0;
    for (int i = 0; i < kPackedBlock; ++i) {
      values[i] = to_float(weights[block * kPackedBlock + i]);
      largest = std::max(largest, std::abs(values[i]));
    }
    scales[block] = packing == kernels::Packing::nf4 ? largest : largest / kLargestFp8;
    const float inverse = 1 / std::max(scales[block], 1e-38F);
    for (float& value : values) value *= inverse;

    uint8_t* out = &codes[kernels::code_bytes(packing, block * kPackedBlock)];
    if (packing == kernels::Packing::nf4) {
      encode_nf4(values, out);
    } else {
      std::ranges::transform(values, out, encode_fp8);
    }
  }
}

void dequantise(kernels::Packing packing, std::span<const uint8_t> codes, std::span<const float> scales,
                std::span<kernels::Bf16> weights) {
  for (size_t i = 0; i < weights.size(); ++i) {
    const float value = packing == kernels::Packing::nf4
                            ? kNf4Values[codes[i / 2] >> (i % 2 == 0 ? 4 : 0) & 0xF]
                            : kernels::fp8_to_float(codes[i]);
    weights[i] = kernels::to_bf16(value * scales[i / kPackedBlock]);
  }
}

}  // namespace troupe
