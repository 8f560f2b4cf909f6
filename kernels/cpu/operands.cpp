#include "kernels/cpu/operands.h"

#include <algorithm>

namespace troupe::kernels::cpu {

FloatVector::FloatVector(std::span<const float> source) : values(round_up(source.size(), kStrip)) {
  std::copy(source.begin(), source.end(), values.begin());
}

RowBuffer::RowBuffer(int capacity, int width)
    : width_(width), stride_(stride_for(width)), memory_(map_memory(capacity * stride_ * sizeof(float))) {}

}  // namespace troupe::kernels::cpu
