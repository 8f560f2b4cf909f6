#pragma once

#include <span>
#include <vector>

#include "kernels/backend.h"

namespace troupe {

// The matrix W + scale * left * right, all row-major.
struct UpdatedMatrix {
  int rows = 0;
  int columns = 0;
  kernels::RowReader read;  // of W; called from several threads
  int rank = 0;
  float scale = 0;
  std::span<const float> left;
  std::span<const float> right;
};

// DoRA's factors: each magnitude over the norm of its row or, for an embedding, of its column.
std::vector<float> dora_gains(const UpdatedMatrix& matrix, std::span<const float> magnitudes, bool by_column);

}  // namespace troupe
