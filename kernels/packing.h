#pragma once

// Base weights in fewer bits. A weight is the value of its code times the fp32 scale of its block, which is
// 64 consecutive inputs of one output.

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace troupe::kernels {

enum class Packing {
  none,  // bf16
  nf4,   // two codes to a byte, the earlier input in the high half
  fp8,   // E4M3, whose largest value is 448; never NaN
};

inline constexpr int kPackedBlock = 64;

// bitsandbytes defines these.
inline constexpr std::array<float, 16> kNf4Values = {-1.0F,
                                                     -0.6961928009986877F,
                                                     -0.5250730514526367F,
                                                     -0.39491748809814453F,
                                                     -0.28444138169288635F,
                                                     -0.18477343022823334F,
                                                     -0.09105003625154495F,
                                                     0.0F,
                                                     0.07958029955625534F,
                                                     0.16093020141124725F,
                                                     0.24611230194568634F,
                                                     0.33791524171829224F,
                                                     0.44070982933044434F,
                                                     0.5626170039176941F,
                                                     0.7229568362236023F,
                                                     1.0F};

constexpr float fp8_to_float(uint8_t code) {
  // The product moves the exponent's bias, and normalises subnormals.
  return std::bit_cast<float>(uint32_t{code & 0x80U} << 24 | uint32_t{code & 0x7FU} << 20) * 0x1p120F;
}

constexpr size_t code_bytes(Packing packing, size_t weights) {
  return packing == Packing::nf4 ? weights / 2 : packing == Packing::fp8 ? weights : weights * 2;
}

// With the scales.
constexpr size_t packed_bytes(Packing packing, size_t weights) {
  return code_bytes(packing, weights) +
         (packing == Packing::none ? 0 : weights / kPackedBlock * sizeof(float));
}

}  // namespace troupe::kernels
