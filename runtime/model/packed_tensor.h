#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/packing.h"
#include "runtime/model/bit_fields.h"
#include "runtime/model/safetensors.h"

namespace troupe {

// Where some rows of a packed matrix are to go.
struct PackedTarget {
  kernels::PackedRows& rows;
  size_t first = 0;
  size_t count = 0;
  // If not empty, their inputs are these of the block's columns, or none where one is negative.
  std::span<const int32_t> input_order;
};

// A scale for each block of weights.
struct ScaleGrid {
  // Either floats, or bytes of the packing's type of scale.
  TensorView floats;
  std::string_view bytes;
  size_t block_rows = 1;
  size_t block_columns = kernels::kPackedBlock;
  // These steps count scales, and not bytes.
  size_t row_step = 1;
  size_t column_step = 1;
  size_t matrix_step = 0;
  // With double quantisation the bytes index these values, and one of the floats serves so many bytes.
  std::vector<float> values;
  size_t nested_block = 0;
  float offset = 0;
};

// A quantised matrix, or several one above the other, in terms that fit every tool's tensors.
struct PackedTensor {
  std::string key;
  kernels::Packing packing;
  size_t matrix_rows = 0;
  BitFields codes;
  ScaleGrid scales;
  std::optional<BitFields> zero_points;  // for each row and column of scales; else the middle code
  std::vector<float> factors = {1};      // of all matrices, or of each
  std::vector<int32_t> input_groups;     // each input's column of scales; empty if they are in order

  // Refuses a code or a scale that is not a number.
  void read(RowRun rows, size_t first_column, size_t columns, const PackedTarget& target) const;
};

}  // namespace troupe
