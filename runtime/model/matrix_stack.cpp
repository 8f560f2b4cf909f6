#include "runtime/model/matrix_stack.h"

#include <algorithm>

namespace troupe {

void MatrixStack::read(const Block& block, std::span<kernels::Bf16> out) const {
  const TensorView& tensor = tensors[tensors.size() == 1 ? 0 : block.expert];
  if (tensor.bytes.empty()) return std::fill(out.begin(), out.end(), kernels::Bf16{});
  const size_t columns = block.columns;
  const size_t rows = out.size() / columns;
  const size_t corner =
      first + block.expert * expert_step + block.first_row * row_step + block.first_column * column_step;
  if (column_step <= row_step) {
    for (size_t row = 0; row < rows; ++row)
      tensor.read(corner + row * row_step, column_step, out.subspan(row * columns, columns));
    return;
  }
  // A transposed matrix is read in the order of the file, which may not be in memory yet.
  std::vector<kernels::Bf16> run(rows);
  for (size_t column = 0; column < columns; ++column) {
    tensor.read(corner + column * column_step, row_step, run);
    for (size_t row = 0; row < rows; ++row) out[row * columns + column] = run[row];
  }
}

MatrixStack MatrixStack::half(bool up, int rows, bool interleaved) const {
  MatrixStack part = *this;
  if (up) part.first += interleaved ? row_step : rows * row_step;
  if (interleaved) part.row_step *= 2;
  return part;
}

}  // namespace troupe
