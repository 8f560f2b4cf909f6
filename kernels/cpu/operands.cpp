#include "kernels/cpu/operands.h"

#include <algorithm>

namespace troupe::kernels::cpu {

FloatVector::FloatVector(std::span<const float> source) : values(round_up(source.size(), kStrip)) {
  std::copy(source.begin(), source.end(), values.begin());
}

RowBuffer::RowBuffer(int capacity, int width, const Seating& seating)
    : width_(width),
      stride_(stride_for(width)),
      memory_(map_memory(capacity * stride_ * sizeof(float), seating)) {}

void add_low_rank(const Simd& simd, Rows shrunk, int rank, const Bf16* up, int outputs, Rows out) {
  thread_local Scratch rounded;
  const size_t stride = rounded_stride_bytes(rank);
  simd.multiply({.in = simd.operands(shrunk, rank, rounded.room<std::byte>(shrunk.count * stride), stride),
                 .inputs = rank,
                 .weights = reinterpret_cast<const std::byte*>(up),
                 .strips = outputs / kStrip,
                 .strip_bytes = sizeof(Bf16) * kStrip * rank,
                 .start = out,
                 .out = out});
}

}  // namespace troupe::kernels::cpu
