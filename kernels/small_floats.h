#pragma once

// Floats of 8 bits, and IEEE's of 16. Rounding is to the nearest value, ties to even.

#include <bit>
#include <cstdint>

namespace troupe::kernels {

// E4M3 has no infinity, and one NaN of each sign.
inline constexpr float kLargestFp8 = 448;
inline constexpr uint8_t kFp8Nan = 0x7F;

// The code must be finite. The product moves the exponent's bias, and normalises subnormals.
constexpr float fp8_to_float(uint8_t code) {
  return std::bit_cast<float>(uint32_t{code & 0x80U} << 24 | uint32_t{code & 0x7FU} << 20) * 0x1p120F;
}

constexpr float f16_to_float(uint16_t code) {
  return std::bit_cast<float>(uint32_t{code & 0x8000U} << 16 | uint32_t{code & 0x7FFFU} << 13) * 0x1p112F;
}

// E8M0 is an exponent alone.
constexpr float e8m0_to_float(uint8_t code) { return std::bit_cast<float>(uint32_t{code} << 23); }

// The exponent and the mantissa of a magnitude that the smaller type can hold.
template <int kMantissaBits, int kBias>
constexpr uint32_t narrowed(float magnitude) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  constexpr auto kSmallestNormal = std::bit_cast<float>(kRebias + (1U << 23));
  // The last place of this number is worth one subnormal step, so adding it rounds to those.
  constexpr float kRounder = kSmallestNormal * (1 << kDropped);
  if (magnitude < kSmallestNormal)
    return std::bit_cast<uint32_t>(magnitude + kRounder) - std::bit_cast<uint32_t>(kRounder);
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - kRebias;
  return (bits + (1U << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
}

// A large value becomes the largest, and one that is not finite becomes NaN.
constexpr uint8_t to_fp8(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7F800000) == 0x7F800000) return kFp8Nan;
  const auto magnitude = std::bit_cast<float>(bits & 0x7FFFFFFF);
  return narrowed<3, 7>(magnitude < kLargestFp8 ? magnitude : kLargestFp8) | (bits >> 24 & 0x80);
}

// The value must lie within f16's range.
constexpr uint16_t to_f16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return narrowed<10, 15>(std::bit_cast<float>(bits & 0x7FFFFFFF)) | (bits >> 16 & 0x8000);
}

}  // namespace troupe::kernels
