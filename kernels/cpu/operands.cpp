#include "kernels/cpu/operands.h"

#include <algorithm>

namespace troupe::kernels::cpu {

PackedMatrix::PackedMatrix(int outputs, int inputs, const RowReader& read, int lanes, Arena& arena)
    : outputs_(outputs),
      inputs_(inputs),
      lanes_(lanes),
      memory_(arena.allocate(round_up(outputs, kStrip) * inputs * sizeof(Bf16))) {
  constexpr int kRowsAtOnce = 256;
  std::vector<Bf16> rows;
  for (int first = 0; first < outputs; first += kRowsAtOnce) {
    const size_t count = std::min(kRowsAtOnce, outputs - first);
    rows.resize(count * inputs);
    read(first, rows);
    for (size_t row = 0; row < count; ++row) {
      Bf16* to = row_start(first + row);
      for (const Bf16 value : std::span(rows).subspan(row * inputs, inputs)) {
        *to = value;
        to += 2 * lanes_;
      }
    }
  }
}

void PackedMatrix::read_row(int row, float* out) const {
  const Bf16* from = row_start(row);
  for (int input = 0; input < inputs_; ++input) out[input] = to_float(from[input * 2 * lanes_]);
}

Bf16* PackedMatrix::row_start(size_t row) const {
  const size_t in_panel = row % (2 * lanes_);
  return values() + (row - in_panel) * inputs_ + in_panel % lanes_ * 2 + in_panel / lanes_;
}

FloatVector::FloatVector(std::span<const float> source) : values(round_up(source.size(), kStrip)) {
  std::copy(source.begin(), source.end(), values.begin());
}

RowBuffer::RowBuffer(int capacity, int width)
    : width_(width), stride_(stride_for(width)), memory_(map_memory(capacity * stride_ * sizeof(float))) {}

}  // namespace troupe::kernels::cpu
