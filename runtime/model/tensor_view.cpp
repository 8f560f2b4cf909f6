#include "runtime/model/tensor_view.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>

#include "kernels/small_floats.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

using kernels::Bf16;

// Unlike a kernel's scales, a file may hold infinity and NaN.
float half_to_float(uint16_t half) {
  const float value = kernels::f16_to_float(half);
  return (half & 0x7C00) == 0x7C00 ? std::bit_cast<float>(std::bit_cast<uint32_t>(value) | 0x7F800000)
                                   : value;
}

template <class Stored, class Out, class Convert>
void convert_elements(const char* bytes, std::span<Out> out, Convert convert) {
  for (size_t i = 0; i < out.size(); ++i) {
    Stored stored;
    std::memcpy(&stored, bytes + i * sizeof(Stored), sizeof(Stored));
    out[i] = convert(stored);
  }
}

const char* element_address(const TensorView& tensor, size_t first, size_t count) {
  if (first + count > tensor.elements()) fail(ErrorKind::internal, "read past the end of a tensor");
  return tensor.bytes.data() + first * dtype_bytes(tensor.type);
}

}  // namespace

size_t dtype_bytes(DType type) { return type == DType::f32 ? 4 : 2; }

void TensorView::read(size_t first, std::span<float> out) const {
  const char* from = element_address(*this, first, out.size());
  switch (type) {
    case DType::f32:
      return convert_elements<float>(from, out, std::identity());
    case DType::f16:
      return convert_elements<uint16_t>(from, out, [](uint16_t half) { return half_to_float(half); });
    case DType::bf16:
      return convert_elements<Bf16>(from, out, [](Bf16 value) { return to_float(value); });
  }
}

void TensorView::read(size_t first, std::span<Bf16> out) const {
  const char* from = element_address(*this, first, out.size());
  switch (type) {
    case DType::f32:
      return convert_elements<float>(from, out, [](float value) { return kernels::to_bf16(value); });
    case DType::f16:
      return convert_elements<uint16_t>(from, out,
                                        [](uint16_t half) { return kernels::to_bf16(half_to_float(half)); });
    case DType::bf16:
      std::copy_n(from, out.size_bytes(), reinterpret_cast<char*>(out.data()));
  }
}

void TensorView::read(size_t first, size_t step, std::span<Bf16> out) const {
  if (step == 1 || out.empty()) return read(first, out);
  const char* from = element_address(*this, first, (out.size() - 1) * step + 1);
  for (size_t i = 0; i < out.size(); ++i) {
    if (type == DType::bf16) {
      std::memcpy(&out[i], from + i * step * sizeof(Bf16), sizeof(Bf16));
    } else {
      read(first + i * step, out.subspan(i, 1));
    }
  }
}

std::vector<float> TensorView::floats() const {
  std::vector<float> values(elements());
  read(0, values);
  return values;
}

std::string describe_shape(std::span<const int64_t> shape) {
  return fmt::format("[{}]", fmt::join(shape, ", "));
}

}  // namespace troupe
