#pragma once

// Reads the pickle in which torch.save describes a dictionary of tensors. It calls nothing: the few
// functions that such a pickle names are recognised, and any other is refused.

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/model/safetensors.h"

namespace troupe {

// A view of a storage, which lies elsewhere in the archive. No number is negative; all count elements.
struct PickledTensor {
  DType type = DType::f32;
  std::string storage;
  int64_t offset = 0;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
};

// Errors begin with `what`.
std::map<std::string, PickledTensor> read_pickled_tensors(std::string_view pickle, std::string_view what);

}  // namespace troupe
