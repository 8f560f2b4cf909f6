#include "kernels/cpu/strip_matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

namespace troupe::kernels::cpu {
namespace {

constexpr int kRowsPerRead = 256;

float take_out_largest(std::span<float> scales) {
  const float largest = std::abs(std::ranges::max(scales, {}, [](float scale) { return std::abs(scale); }));
  for (float& scale : scales) scale = largest > 0 ? scale / largest : scale;
  return largest;
}

}  // namespace

StripMatrix::StripMatrix(const Simd& simd, Arena& arena, int outputs, int inputs, Packing packing)
    : simd_(simd),
      outputs_(outputs),
      inputs_(inputs),
      packing_(packing),
      memory_(arena.allocate(packed_bytes(packing, round_up(outputs, kStrip) * inputs))) {}

StripMatrix::StripMatrix(const Simd& simd, Arena& arena, int outputs, int inputs, const RowReader& read)
    : StripMatrix(simd, arena, outputs, inputs, Packing::none) {
  std::vector<Bf16> rows;
  for (int first = 0; first < outputs; first += kRowsPerRead) {
    const size_t count = std::min(kRowsPerRead, outputs - first);
    rows.resize(count * inputs);
    read(first, rows);
    for (size_t row = 0; row < count; ++row) {
      Bf16* to = row_start(first + row);
      for (int input = 0; input < inputs; input += 2) {
        std::copy_n(&rows[row * inputs + input], 2, to + paired_index(input, 0, kStrip));
      }
    }
  }
}

StripMatrix::StripMatrix(const Simd& simd, Arena& arena, int outputs, int inputs, Packing packing,
                         const PackedReader& read)
    : StripMatrix(simd, arena, outputs, inputs, packing) {
  constexpr int kBlockWeights = kPackedBlock * kStrip;
  std::vector<Nibble> places(kBlockWeights);
  for (int weight = 0; weight < kBlockWeights; ++weight) places[weight] = nf4_place(weight, simd.lanes);
  const auto put_block = [&](const uint8_t* from, float scale, size_t column, std::byte* block) {
    std::memcpy(block + column * sizeof scale, &scale, sizeof scale);
    auto* codes = reinterpret_cast<uint8_t*>(block + kStrip * sizeof scale);
    for (int input = 0; input < kPackedBlock; ++input) {
      if (packing == Packing::fp8) {
        codes[input * kStrip + column] = from[input];
      } else {
        const Nibble place = places[input * kStrip + column];
        codes[place.byte] |= (from[input / 2] >> (input % 2 ? 0 : 4) & 15) << place.shift;
      }
    }
  };

  if (packing == Packing::fp8) output_scales_.resize(round_up(outputs, kStrip));
  const size_t blocks = inputs / kPackedBlock;
  std::vector<uint8_t> codes;
  std::vector<float> scales;
  for (int first = 0; first < outputs; first += kRowsPerRead) {
    const size_t count = std::min(kRowsPerRead, outputs - first);
    codes.resize(code_bytes(packing, count * inputs));
    scales.resize(count * blocks);
    read(first, codes, scales);
    for (size_t row = 0; packing == Packing::fp8 && row < count; ++row) {
      output_scales_[first + row] = take_out_largest(std::span(scales).subspan(row * blocks, blocks));
    }
    for (size_t i = 0; i < scales.size(); ++i) {
      const size_t row = first + i / blocks;
      put_block(&codes[code_bytes(packing, i * kPackedBlock)], scales[i], row % kStrip,
                bytes_of(row / kStrip) + packed_bytes(packing, i % blocks * kBlockWeights));
    }
  }
}

void StripMatrix::multiply(size_t first, int count, Operands in, const float* bias, Rows out) const {
  const size_t weight_bytes = packing_ == Packing::none ? sizeof(Bf16) : simd_.operand_bytes;
  const size_t blocks = divide_up(inputs_ * weight_bytes * kStrip, kBlockBytes);
  const int block_inputs = round_up(divide_up(inputs_, blocks), kPackedBlock);
  const size_t block_bytes = packed_bytes(packing_, size_t{kStrip} * block_inputs);
  if (bias) bias += first * kStrip;
  const bool scaled_last = !output_scales_.empty();
  Product product{.in = in,
                  .weights = bytes_of(first),
                  .strips = count,
                  .strip_bytes = packed_bytes(packing_, size_t{kStrip} * inputs_),
                  .start = {scaled_last ? nullptr : const_cast<float*>(bias), 0, in.count},
                  .out = out};
  // Sums pass from block to block through `out` unrounded, so the blocks' size changes no result.
  for (int done = 0; done < inputs_; done += block_inputs) {
    product.inputs = std::min(block_inputs, inputs_ - done);
    product.next = done + block_inputs < inputs_ ? product.weights + block_bytes : bytes_of(first + count);
    if (packing_ == Packing::none) {
      simd_.multiply(product);
    } else {
      thread_local Scratch spare;
      (packing_ == Packing::nf4 ? simd_.multiply_nf4 : simd_.multiply_fp8)(
          product, spare.room<std::byte>(kPanelStrips * kBlockBytes));
    }
    product.in.data += block_inputs * simd_.operand_bytes;
    product.weights = product.next;
    product.start = product.out;
  }
  for (int row = 0; scaled_last && row < in.count; ++row) {
    simd_.scale_and_shift(product.out[row], count * kStrip, &output_scales_[first * kStrip], bias);
  }
}

void StripMatrix::read_row(int row, float* out) const {
  const Bf16* from = row_start(row);
  for (int input = 0; input < inputs_; ++input) out[input] = to_float(from[paired_index(input, 0, kStrip)]);
}

std::byte* StripMatrix::bytes_of(size_t strip) const {
  return memory_.get() + packed_bytes(packing_, strip * kStrip * inputs_);
}

Bf16* StripMatrix::row_start(size_t row) const {
  return reinterpret_cast<Bf16*>(bytes_of(row / kStrip)) + paired_index(0, row % kStrip, kStrip);
}

}  // namespace troupe::kernels::cpu
