#pragma once

// Base weights in fewer bits. A group is some consecutive inputs of one output, and
//   weight = (its code's value - its group's zero point) * its group's scale * its output's factor

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/small_floats.h"

namespace troupe::kernels {

enum class Codes : uint8_t {
  none,  // bf16
  nf4,   // these two index a table of 16 values
  fp4,
  int4,  // these two are unsigned, and have a zero point
  int8,
  fp8,  // E4M3; never NaN
};

enum class ScaleType : uint8_t { f32, f16, e4m3, e8m0 };

// The inputs of a packed matrix are a multiple of this.
inline constexpr int kPackedBlock = 64;
inline constexpr int kSmallestGroup = 16;
inline constexpr int kLargestGroup = 128;

// The kernels take only the packings named below. For integers the group may be any power of two from
// kSmallestGroup to kLargestGroup.
struct Packing {
  Codes codes = Codes::none;
  ScaleType scale_type = ScaleType::f32;
  int group = kPackedBlock;

  bool operator==(const Packing&) const = default;
  constexpr bool packed() const { return codes != Codes::none; }
  constexpr bool has_zero_points() const { return codes == Codes::int4 || codes == Codes::int8; }
  constexpr int code_bits() const {
    return codes == Codes::none ? 16 : codes == Codes::int8 || codes == Codes::fp8 ? 8 : 4;
  }
  constexpr size_t scale_bytes() const {
    return scale_type == ScaleType::f32 ? 4 : scale_type == ScaleType::f16 ? 2 : 1;
  }
  // The size of so many weights with their scales and zero points. They must be whole groups.
  constexpr size_t bytes(size_t weights) const {
    const size_t for_group = packed() ? scale_bytes() + (has_zero_points() ? 1 : 0) : 0;
    return weights * code_bits() / 8 + weights / group * for_group;
  }
};

inline constexpr Packing kNf4{Codes::nf4};
inline constexpr Packing kFp8{Codes::fp8};
inline constexpr Packing kNvfp4{Codes::fp4, ScaleType::e4m3, 16};
inline constexpr Packing kMxfp4{Codes::fp4, ScaleType::e8m0, 32};
constexpr Packing integers(int bits, int group) {
  return {bits == 4 ? Codes::int4 : Codes::int8, ScaleType::f16, group};
}

using CodeTable = std::array<float, 16>;

// bitsandbytes defines these.
inline constexpr CodeTable kNf4Values = {-1.0F,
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
// E2M1
inline constexpr CodeTable kFp4Values = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                         -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

constexpr const CodeTable& table_of(Codes codes) { return codes == Codes::nf4 ? kNf4Values : kFp4Values; }

constexpr float code_value(Codes codes, uint8_t code) {
  if (codes == Codes::nf4 || codes == Codes::fp4) return table_of(codes)[code];
  return codes == Codes::fp8 ? fp8_to_float(code) : static_cast<float>(code);
}

// Rows on their way to a device, with a byte for each code. All begin as weights of zero.
struct PackedRows {
  PackedRows(Packing packing, int rows, int inputs);

  int rows() const { return static_cast<int>(factors.size()); }
  size_t groups() const { return inputs / packing.group; }
  // Moves what a row's scales have in common into its factor. That brings them into the range of f16, and
  // leaves weights exact in bf16 where the row has only one scale.
  void normalise();
  // Writes scales[index] as the packing's type of scale.
  void store_scale(size_t index, std::byte* to) const;

  Packing packing;
  size_t inputs;
  std::vector<uint8_t> codes;
  std::vector<float> scales;  // those of 8 bits must be values of their type
  std::vector<uint8_t> zero_points;
  std::vector<float> factors;
};

struct PackedMatrix {
  Packing packing;
  int outputs = 0;
  int inputs = 0;
  int experts = 1;  // which divide the outputs among them
  // If not empty, each expert's inputs are these columns of the activations, or zero where one is negative.
  std::vector<int32_t> input_order;
  int source_width = 0;  // of the activations, if there is an order

  int width() const { return input_order.empty() ? inputs : source_width; }
};

}  // namespace troupe::kernels
