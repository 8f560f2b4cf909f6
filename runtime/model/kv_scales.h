#pragma once

#include <string>
#include <vector>

#include "runtime/model/tensor_files.h"

namespace troupe {

// The scales of an attention module's FP8 cache, as in kernels::Attention. Empty if the files have none.
std::vector<float> claim_kv_scales(TensorFiles& files, const std::string& attention, int kv_heads);

}  // namespace troupe
