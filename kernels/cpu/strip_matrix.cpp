#include "kernels/cpu/strip_matrix.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace troupe::kernels::cpu {
namespace {

constexpr int kRowsPerRead = 256;

}  // namespace

StripMatrix::StripMatrix(const Simd& simd, Arena& arena, int outputs, int inputs, Packing packing)
    : simd_(simd),
      outputs_(outputs),
      inputs_(inputs),
      packing_(packing),
      memory_(arena.allocate(packed_bytes(packing, round_up(outputs, kStrip) * inputs))) {}

StripMatrix::StripMatrix(const Simd& simd, Arena& arena, int outputs, int inputs, const RowReader& read)
    : StripMatrix(simd, arena, outputs, inputs, Packing::none) {
  const size_t spacing = 2 * simd.lanes;
  std::vector<Bf16> rows;
  for (int first = 0; first < outputs; first += kRowsPerRead) {
    const size_t count = std::min(kRowsPerRead, outputs - first);
    rows.resize(count * inputs);
    read(first, rows);
    for (size_t row = 0; row < count; ++row) {
      Bf16* to = row_start(first + row);
      for (int input = 0; input < inputs; ++input) to[input * spacing] = rows[row * inputs + input];
    }
  }
}

StripMatrix::StripMatrix(const Simd& simd, Arena& arena, int outputs, int inputs, Packing packing,
                         const PackedReader& read)
    : StripMatrix(simd, arena, outputs, inputs, packing) {
  constexpr int kBlockWeights = kPackedBlock * kStrip;
  std::vector<Nibble> places(kBlockWeights);
  for (int weight = 0; weight < kBlockWeights; ++weight) places[weight] = nf4_place(weight, simd.lanes);
  const auto put_block = [&](const uint8_t* from, float scale, size_t column, uint8_t* block) {
    std::memcpy(block + column * sizeof scale, &scale, sizeof scale);
    uint8_t* codes = block + kStrip * sizeof scale;
    for (int input = 0; input < kPackedBlock; ++input) {
      if (packing == Packing::fp8) {
        codes[input * kStrip + column] = from[input];
      } else {
        const Nibble place = places[input * kStrip + column];
        codes[place.byte] |= (from[input / 2] >> (input % 2 ? 0 : 4) & 15) << place.shift;
      }
    }
  };

  const size_t blocks = inputs / kPackedBlock;
  std::vector<uint8_t> codes;
  std::vector<float> scales;
  for (int first = 0; first < outputs; first += kRowsPerRead) {
    const size_t count = std::min(kRowsPerRead, outputs - first);
    codes.resize(code_bytes(packing, count * inputs));
    scales.resize(count * blocks);
    read(first, codes, scales);
    for (size_t i = 0; i < scales.size(); ++i) {
      const size_t row = first + i / blocks;
      put_block(&codes[code_bytes(packing, i * kPackedBlock)], scales[i], row % kStrip,
                bytes_of(row / kStrip) + packed_bytes(packing, i % blocks * kBlockWeights));
    }
  }
}

void StripMatrix::multiply(size_t strip, const float* in, const float* bias, Rows out) const {
  if (bias) bias += strip * kStrip;
  out = out.from_column(strip * kStrip);
  if (packing_ == Packing::none) {
    return simd_.multiply_strip(in, inputs_, reinterpret_cast<const Bf16*>(bytes_of(strip)), bias, out);
  }
  struct alignas(64) InputWeights {
    float values[kStrip];
  };
  thread_local std::vector<InputWeights> spare;
  if (std::ssize(spare) < inputs_) spare.resize(inputs_);
  const auto product = packing_ == Packing::nf4 ? simd_.multiply_nf4 : simd_.multiply_fp8;
  product(in, inputs_, bytes_of(strip), bias, out, spare[0].values);
}

void StripMatrix::read_row(int row, float* out) const {
  const Bf16* from = row_start(row);
  for (int input = 0; input < inputs_; ++input) out[input] = to_float(from[input * 2 * simd_.lanes]);
}

uint8_t* StripMatrix::bytes_of(size_t strip) const {
  return reinterpret_cast<uint8_t*>(memory_.get()) + packed_bytes(packing_, strip * kStrip * inputs_);
}

Bf16* StripMatrix::row_start(size_t row) const {
  const size_t lanes = simd_.lanes;
  const size_t in_panel = row % (2 * lanes);
  return reinterpret_cast<Bf16*>(memory_.get()) + (row - in_panel) * inputs_ + in_panel % lanes * 2 +
         in_panel / lanes;
}

}  // namespace troupe::kernels::cpu
