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
      memory_(arena.allocate(packing.bytes(round_up(outputs, kStrip) * inputs))) {}

StripMatrix::StripMatrix(const Simd& simd, Arena& arena, int outputs, int inputs, const RowReader& read)
    : StripMatrix(simd, arena, outputs, inputs, Packing{}) {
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

StripMatrix::StripMatrix(const Simd& simd, Arena& arena, const PackedMatrix& matrix, const PackedReader& read)
    : StripMatrix(simd, arena, matrix.outputs, matrix.inputs, matrix.packing) {
  width_ = matrix.width();
  input_order_ = matrix.input_order;
  factors_.resize(round_up(outputs_, kStrip));
  std::vector<int> places;  // of a group's codes, by output and then by input
  for (int column = 0; column < kStrip; ++column) {
    for (int input = 0; input < packing_.group; ++input)
      places.push_back(code_place(packing_, input, column, simd.lanes));
  }
  for (int first = 0; first < outputs_; first += kRowsPerRead) {
    PackedRows rows(packing_, std::min(kRowsPerRead, outputs_ - first), inputs_);
    read(first, rows);
    rows.normalise();
    lay_out(rows, first, places);
  }
}

void StripMatrix::lay_out(const PackedRows& rows, int first_row, std::span<const int> places) {
  std::ranges::copy(rows.factors, factors_.begin() + first_row);
  const size_t size = packing_.group;
  const size_t group_bytes = packing_.bytes(kStrip * size);
  for (size_t index = 0; index < rows.scales.size(); ++index) {
    const size_t row = first_row + index / rows.groups();
    const size_t column = row % kStrip;
    std::byte* at = bytes_of(row / kStrip) + index % rows.groups() * group_bytes;
    rows.store_scale(index, at + column * packing_.scale_bytes());
    at += kStrip * packing_.scale_bytes();
    if (packing_.has_zero_points()) {
      at[column] = std::byte{rows.zero_points[index]};
      at += kStrip;
    }
    const uint8_t* codes = &rows.codes[index * size];
    for (const unsigned place : places.subspan(column * size, size))
      at[place / 8] |= std::byte{*codes++} << place % 8;
  }
}

size_t StripMatrix::operand_bytes(size_t inputs) const {
  return takes_integers() ? integer_operand_bytes(inputs, packing_.group) : inputs * simd_.operand_bytes;
}

// An odd number of cache lines keeps rows from competing for one set of the cache.
size_t StripMatrix::operand_stride_bytes() const { return round_up(operand_bytes(inputs_), 64) | 64; }

void StripMatrix::make_operand(const float* row, int expert, std::byte* to) const {
  if (!input_order_.empty()) {
    thread_local Scratch scratch;
    float* ordered = scratch.room<float>(inputs_);
    std::ranges::transform(std::span(input_order_).subspan(size_t{1} * expert * inputs_, inputs_), ordered,
                           [row](int32_t column) { return column < 0 ? 0 : row[column]; });
    row = ordered;
  }
  if (takes_integers()) return simd_.integer_operands(row, inputs_, packing_.group, to);
  const Operands made = simd_.operands({const_cast<float*>(row), 0, 1}, inputs_, to, 0);
  if (made.data != to) std::memcpy(to, made.data, operand_bytes(inputs_));
}

void StripMatrix::multiply(size_t first, int count, Operands in, const float* bias, Rows out) const {
  const size_t weight_bytes = packing_.packed() && !takes_integers() ? simd_.operand_bytes : sizeof(Bf16);
  const size_t blocks = divide_up(inputs_ * weight_bytes * kStrip, kBlockBytes);
  const int block_inputs = round_up(divide_up(inputs_, blocks), std::max(kPackedBlock, packing_.group));
  const size_t block_bytes = packing_.bytes(size_t{kStrip} * block_inputs);
  if (bias) bias += first * kStrip;
  Product product{.in = in,
                  .weights = bytes_of(first),
                  .strips = count,
                  .strip_bytes = packing_.bytes(size_t{kStrip} * inputs_),
                  .start = {packing_.packed() ? nullptr : const_cast<float*>(bias), 0, in.count},
                  .out = out};
  // Sums pass from block to block through `out` unrounded, so the blocks' size changes no result.
  for (int done = 0; done < inputs_; done += block_inputs) {
    product.inputs = std::min(block_inputs, inputs_ - done);
    product.next = done + block_inputs < inputs_ ? product.weights + block_bytes : bytes_of(first + count);
    if (packing_.packed()) {
      thread_local Scratch spare;
      simd_.multiply_packed(product, packing_, spare.room<std::byte>(kPanelStrips * kBlockBytes));
    } else {
      simd_.multiply(product);
    }
    product.in.data += operand_bytes(block_inputs);
    product.weights = product.next;
    product.start = product.out;
  }
  for (int row = 0; packing_.packed() && row < in.count; ++row) {
    simd_.scale_and_shift(product.out[row], count * kStrip, &factors_[first * kStrip], bias);
  }
}

void StripMatrix::read_row(int row, float* out) const {
  const Bf16* from = row_start(row);
  for (int input = 0; input < inputs_; ++input) out[input] = to_float(from[paired_index(input, 0, kStrip)]);
}

std::byte* StripMatrix::bytes_of(size_t strip) const {
  return memory_.get() + packing_.bytes(strip * kStrip * inputs_);
}

Bf16* StripMatrix::row_start(size_t row) const {
  return reinterpret_cast<Bf16*>(bytes_of(row / kStrip)) + paired_index(0, row % kStrip, kStrip);
}

}  // namespace troupe::kernels::cpu
