#include "kernels/packing.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace troupe::kernels {

PackedRows::PackedRows(Packing packing, int rows, int inputs)
    : packing(packing),
      inputs(inputs),
      codes(rows * this->inputs),
      scales(rows * groups()),
      zero_points(scales.size()),
      factors(rows, 1) {}

void PackedRows::normalise() {
  if (packing.scale_bytes() == 1) return;
  for (size_t row = 0; row < factors.size(); ++row) {
    const std::span own = std::span(scales).subspan(row * groups(), groups());
    const auto [least, most] = std::ranges::minmax(own);
    const float largest = std::max(-least, most);
    if (largest == 0) continue;
    // Dividing by a power of two rounds nothing. The largest scale then lies near the top of f16's range.
    constexpr int kTopExponent = 14;
    const float common =
        least == most ? most : std::ldexp(1.0F, std::max(std::ilogb(largest) - kTopExponent, -126));
    for (float& scale : own) scale /= common;
    factors[row] *= common;
  }
}

void PackedRows::store_scale(size_t index, std::byte* to) const {
  const float scale = scales[index];
  const auto store = [to](auto value) { std::memcpy(to, &value, sizeof value); };
  switch (packing.scale_type) {
    case ScaleType::f32:
      return store(scale);
    case ScaleType::f16:
      return store(to_f16(scale));
    case ScaleType::e4m3:
      return store(to_fp8(scale));
    case ScaleType::e8m0:
      return store(static_cast<uint8_t>(std::bit_cast<uint32_t>(scale) >> 23));
  }
}

}  // namespace troupe::kernels
