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
  StripMatrix(const Simd& simd, Arena& arena, const PackedMatrix& matrix, const PackedReader& read);

  int outputs() const { return outputs_; }
  int inputs() const { return width_; }
  size_t strips() const { return divide_up(outputs_, kStrip); }

  // If so, multiply() takes rows from make_operand(), and not from Simd::operands.
  bool has_own_operands() const { return !input_order_.empty() || takes_integers(); }
  size_t operand_stride_bytes() const;
  void make_operand(const float* row, int expert, std::byte* to) const;

  // Writes the strips [first, first + count) from the start of `out`. `bias`, of all outputs, may be null.
  void multiply(size_t first, int count, Operands in, const float* bias, Rows out) const;
  // Only a bf16 matrix can be read by rows.
  void read_row(int row, float* out) const;

 private:
  StripMatrix(const Simd& simd, Arena& arena, int outputs, int inputs, Packing packing);

  void lay_out(const PackedRows& rows, int first_row, std::span<const int> places);
  bool takes_integers() const {
    return decodes_to_integers(packing_, simd_.lanes) && simd_.integer_operands != nullptr;
  }
  size_t operand_bytes(size_t inputs) const;
  std::byte* bytes_of(size_t strip) const;
  // A bf16 row's elements lie at paired_index from here.
  Bf16* row_start(size_t row) const;

  const Simd& simd_;
  int outputs_;
  int inputs_;
  int width_ = inputs_;  // of the activations; padding in an input order makes inputs_ larger
  Packing packing_;
  std::shared_ptr<std::byte> memory_;
  std::vector<float> factors_;
  std::vector<int32_t> input_order_;
};

}  // namespace troupe::kernels::cpu
