#pragma once

// Packed weights become bf16 in registers, as the wide operand of an mma.

#include "kernels/cuda/lora.cuh"

namespace troupe::kernels::cuda {

// One of the two bytes of four of a table's values in bf16: with two such words, select_bytes looks up eight.
constexpr uint32_t table_word(Codes codes, int first_code, int byte) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i)
    word |= (to_bf16(table_of(codes)[first_code + i]).bits >> (8 * byte) & 0xFFU) << (8 * i);
  return word;
}

template <Codes kCodes, int kFirstCode, int kByte>
constexpr uint32_t kTableWord = table_word(kCodes, kFirstCode, kByte);

inline constexpr uint32_t kNegativeZeros = 0x80008000;  // adding these changes nothing

// A lane's part of a tile: 16 inputs of outputs g and g + 8, its two halves. Each half lies in one group.
template <Codes kCodes>
class LaneCodes {
 public:
  // A stripe is kPackedRows outputs, and a block kPackedBlock inputs.
  __device__ __forceinline__ void read(const PackedView& weight, int stripe, int block) {
    const size_t tile = static_cast<size_t>(stripe) * (weight.inputs / kPackedBlock) + block;
#pragma unroll
    for (int i = 0; i < kWords / 2; ++i) {
      const uint4 four = load_constant(weight.tiles + tile * packed_tile_bytes(kBits) +
                                       packed_codes_at(kBits, lane_index(), i));
      words_[4 * i] = four.x;
      words_[4 * i + 1] = four.y;
      words_[4 * i + 2] = four.z;
      words_[4 * i + 3] = four.w;
    }
    const size_t group = (tile * kPackedBlock + lane_t() * kLaneInputs) >> weight.group_bits;
    const size_t first = packed_scale_index(group, lane_g());
    if constexpr (kIntegers) {
      scales_.x = load<uint32_t>(weight.scales + first * 2);
      scales_.y = load<uint16_t>(weight.zero_points + first);
    } else if constexpr (kCodes == Codes::fp4) {
      scales_.x = load<uint16_t>(weight.scales + first);
    } else {
      scales_ = load<uint2>(weight.scales + first * 4);
    }
  }

  // Fragment i has inputs 4i to 4i + 3. The outputs' factors are left out.
  __device__ __forceinline__ void decode(const PackedView& weight, uint4 (&fragments)[4]) const {
    const Scale upper = scale_of(weight, 0);
    const Scale lower = scale_of(weight, 1);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const uint2 first = weights(0, quarter, upper);
      const uint2 second = weights(1, quarter, lower);
      fragments[quarter] = {first.x, second.x, first.y, second.y};
    }
  }

 private:
  static constexpr int kBits = Packing{kCodes}.code_bits();
  static constexpr bool kIntegers = Packing{kCodes}.has_zero_points();
  static constexpr int kWords = kLaneInputs * kBits / 32;  // in a half

  // A scale has more bits than bf16, so it is applied as the sum of two pairs.
  struct Scale {
    float value;
    uint32_t high;
    uint32_t low;
    uint32_t zero_point;
  };

  __device__ __forceinline__ Scale scale_of(const PackedView& weight, int half) const {
    float value = 0;
    if constexpr (kIntegers) {
      value = f16_to_float(scales_.x >> 16 * half);
    } else if constexpr (kCodes == Codes::fp4) {
      const uint8_t code = scales_.x >> 8 * half;
      value = weight.packing.scale_type == ScaleType::e4m3 ? fp8_to_float(code) : e8m0_to_float(code);
    } else {
      value = __uint_as_float(half == 0 ? scales_.x : scales_.y);
    }
    const uint32_t high = pack_bf16(value, value);
    const float rest = value - __uint_as_float(high << 16);
    return {value, high, pack_bf16(rest, rest), kIntegers ? scales_.y >> 8 * half & 0xFF : 0};
  }

  __device__ __forceinline__ static uint32_t scaled(uint32_t pair, const Scale& scale) {
    return fma_bf16_pairs(
        pair, scale.high,
        kCodes == Codes::fp4 ? kNegativeZeros : fma_bf16_pairs(pair, scale.low, kNegativeZeros));
  }

  // Looks up four codes, given as their low three bits and as the choice that their top bits make.
  template <int kByte>
  __device__ __forceinline__ static uint32_t table_bytes(uint32_t low_bits, uint32_t choice) {
    return select_bytes(select_bytes(kTableWord<kCodes, 0, kByte>, kTableWord<kCodes, 4, kByte>, low_bits),
                        select_bytes(kTableWord<kCodes, 8, kByte>, kTableWord<kCodes, 12, kByte>, low_bits),
                        choice);
  }

  // Four inputs of one output, as two pairs of bf16.
  __device__ __forceinline__ uint2 weights(int half, int quarter, const Scale& scale) const {
    const uint32_t word = words_[half * kWords + quarter * kBits / 8];
    if constexpr (kCodes == Codes::int4) {
      // A code in the low bits of 128 adds itself to that, and the subtraction is exact.
      constexpr uint32_t k128 = 0x43004300;
      constexpr uint32_t kOnes = 0x3F803F80;
      const auto pair = [&](int index) {
        const uint32_t codes = (word >> 4 * index & 0x000F000F) | k128;
        return scaled(fma_bf16_pairs(codes, kOnes, (k128 | kNegativeZeros) + 0x10001 * scale.zero_point),
                      scale);
      };
      return {pair(quarter % 2 * 2), pair(quarter % 2 * 2 + 1)};
    } else if constexpr (kCodes == Codes::int8) {
      // The same in fp32, since bf16 has no room for the sum.
      constexpr uint32_t kTwoToThe23 = 0x4B000000;
      const auto one = [&](int byte) {
        return (__uint_as_float(select_bytes(word, kTwoToThe23, 0x7650 + byte)) -
                __uint_as_float(kTwoToThe23 + scale.zero_point)) *
               scale.value;
      };
      return {pack_bf16(one(0), one(1)), pack_bf16(one(2), one(3))};
    } else if constexpr (kCodes == Codes::fp8) {
      // As fp8_to_float, for a code in the high byte of each half.
      constexpr uint32_t kTwoToThe120 = 0x7B807B80;
      const auto pair = [&](uint32_t codes) {
        const uint32_t moved = (codes & 0x80008000) | (codes & 0x7F007F00) >> 4;
        return scaled(fma_bf16_pairs(moved, kTwoToThe120, kNegativeZeros), scale);
      };
      return {pair(word << 8), pair(word)};
    } else {
      const int shift = quarter % 2 * 16;
      const uint32_t low_bits = (word & 0x77777777) >> shift;
      const uint32_t choice = ((word >> 1 & 0x44444444) | 0x32103210) >> shift;
      const uint32_t low = table_bytes<0>(low_bits, choice);
      const uint32_t high = table_bytes<1>(low_bits, choice);
      return {scaled(select_bytes(low, high, 0x5140), scale), scaled(select_bytes(low, high, 0x7362), scale)};
    }
  }

  uint32_t words_[2 * kWords];
  uint2 scales_;  // of both halves, as stored; integers have their zero points in y
};

}  // namespace troupe::kernels::cuda
