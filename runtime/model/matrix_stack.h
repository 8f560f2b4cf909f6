#pragma once

#include <span>
#include <vector>

#include "runtime/model/safetensors.h"

namespace troupe {

// Some of a module's [rows, columns]. How many rows follows from the buffer that they are read into.
struct Block {
  int first_row = 0;
  int first_column = 0;
  int columns = 0;
  int expert = 0;
};

// A matrix for each expert, or a single one, however files lay them out. The steps count elements.
struct MatrixStack {
  std::vector<TensorView> tensors;  // one for all, or one for each; an empty one stands for zeros
  size_t row_step = 0;
  size_t column_step = 1;
  size_t expert_step = 0;
  size_t first = 0;

  bool shared() const { return tensors.size() == 1 && expert_step == 0; }
  void read(const Block& block, std::span<kernels::Bf16> out) const;
  // The gate's rows, or up's, of fused matrices with `rows` of each.
  MatrixStack half(bool up, int rows, bool interleaved) const;
};

}  // namespace troupe
