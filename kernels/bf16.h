#pragma once

#include <bit>
#include <cstdint>

namespace troupe::kernels {

struct Bf16 {
  uint16_t bits;
  bool operator==(const Bf16&) const = default;
};

constexpr float to_float(Bf16 value) { return std::bit_cast<float>(uint32_t{value.bits} << 16); }

// Rounds to the nearest value, ties to even.
constexpr Bf16 to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return {0x7FC0};  // rounding could turn NaN into infinity
  return {static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)};
}

}  // namespace troupe::kernels
