#pragma once

// The tensors in which each tool stores a quantised matrix.

#include "runtime/model/packed_tensor.h"
#include "runtime/model/tensor_files.h"
#include "runtime/model/weight_format.h"

namespace troupe {

struct StoredMatrix {
  std::string key;  // as it would be in bf16
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t count = 0;        // if not 0, the tensors have a leading dimension of so many experts
  bool transposed = false;  // in bf16
};

bool is_stored_packed(const TensorFiles& files, const std::string& key);

// Claims the matrix's tensors, and refuses by name one that is not as the format implies.
PackedTensor claim_packed(TensorFiles& files, const StoredMatrix& matrix, Quantisation method,
                          const WeightFormat& format);

}  // namespace troupe
