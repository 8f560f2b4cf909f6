#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/cpu/mapping.h"
#include "kernels/cpu/simd.h"

namespace troupe::kernels::cpu {

// A base matrix, laid out in the order in which one instruction set's products read it.
class StripMatrix final : public Matrix {
 public:
  StripMatrix(const Simd& simd, Arena& arena, int outputs, int inputs, const RowReader& read);
  StripMatrix(const Simd& simd, Arena& arena, int outputs, int inputs, Packing packing,
              const PackedReader& read);

  int outputs() const { return outputs_; }
  int inputs() const { return inputs_; }
  size_t strips() const { return divide_up(outputs_, kStrip); }

  // Writes one strip's columns of `out`. `in` is interleaved; `bias` may be null.
  void multiply(size_t strip, const float* in, const float* bias, Rows out) const;
  // Of a bf16 matrix.
  void read_row(int row, float* out) const;

 private:
  StripMatrix(const Simd& simd, Arena& arena, int outputs, int inputs, Packing packing);

  uint8_t* bytes_of(size_t strip) const;
  // A bf16 row's elements lie 2 * lanes apart.
  Bf16* row_start(size_t row) const;

  const Simd& simd_;
  int outputs_;
  int inputs_;
  Packing packing_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace troupe::kernels::cpu
