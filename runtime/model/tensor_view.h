#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/bf16.h"

namespace troupe {

enum class DType { f32, f16, bf16 };

size_t dtype_bytes(DType type);

// A row-major tensor in memory that someone else owns. `bytes` need not be aligned.
struct TensorView {
  DType type = DType::f32;
  std::vector<int64_t> shape;
  std::string_view bytes;

  size_t elements() const { return bytes.size() / dtype_bytes(type); }
  // Converts out.size() elements, from element `first` on.
  void read(size_t first, std::span<float> out) const;
  void read(size_t first, std::span<kernels::Bf16> out) const;
  // The same for every step-th element.
  void read(size_t first, size_t step, std::span<kernels::Bf16> out) const;
  std::vector<float> floats() const;
};

// Such as "[64, 8]".
std::string describe_shape(std::span<const int64_t> shape);

}  // namespace troupe
