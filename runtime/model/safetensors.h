#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/model/tensor_view.h"

namespace troupe {

inline constexpr size_t kMaxTensorNameBytes = 512;
inline constexpr size_t kMaxTensorDimensions = 8;

// A tensor whose type is no DType.
struct OtherTensor {
  std::string type;  // such as "U8"
  std::vector<int64_t> shape;
  std::string_view bytes;  // not checked against the shape
};

struct Safetensors {
  std::map<std::string, TensorView> tensors;
  std::map<std::string, OtherTensor> others;
  std::map<std::string, std::string> metadata;
};

// The views point into `file`. Refuses a damaged file with an Error that begins with `what`.
Safetensors parse_safetensors(std::string_view file, std::string_view what);

// Equal tensors and metadata give equal bytes.
std::string write_safetensors(const Safetensors& content);
void write_safetensors(const Safetensors& content, const std::function<void(std::string_view)>& append);

}  // namespace troupe
