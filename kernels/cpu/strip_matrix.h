#pragma once

#include <memory>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cpu/mapping.h"
#include "kernels/cpu/simd.h"

namespace troupe::kernels::cpu {

// A base matrix, laid out in the order in which the products read it.
class StripMatrix final : public Matrix {
 public:
  static constexpr size_t kBlockBytes = 64 << 10;  // of one strip, once it is unpacked

  StripMatrix(const Simd& simd, Arena& arena, int outputs, int inputs, const RowReader& read);
  StripMatrix(const Simd& simd, Arena& arena, int outputs, int inputs, Packing packing,
              const PackedReader& read);

  int outputs() const { return outputs_; }
  int inputs() const { return inputs_; }
  size_t strips() const { return divide_up(outputs_, kStrip); }

  // Writes the strips [first, first + count) from the start of `out`. `bias`, of all outputs, may be null.
  void multiply(size_t first, int count, Operands in, const float* bias, Rows out) const;
  // Of a bf16 matrix.
  void read_row(int row, float* out) const;

 private:
  StripMatrix(const Simd& simd, Arena& arena, int outputs, int inputs, Packing packing);

  std::byte* bytes_of(size_t strip) const;
  // A bf16 row's elements lie at paired_index from here.
  Bf16* row_start(size_t row) const;

  const Simd& simd_;
  int outputs_;
  int inputs_;
  Packing packing_;
  std::shared_ptr<std::byte> memory_;
  // Of FP8, whose codes are exact in bf16. A scale that a whole row shares is applied to its sum, so that
  // matrix instructions round no weight.
  std::vector<float> output_scales_;
};

}  // namespace troupe::kernels::cpu
