#pragma once

#include "runtime/model/tensor_files.h"
#include "runtime/model/weights.h"

namespace troupe {

// A matrix of a quantised checkpoint, read out in the kernels' form.
class PackedTensor {
 public:
  // Claims the module's tensors, if the files hold it packed.
  static std::optional<PackedTensor> claim(TensorFiles& files, const Module& module,
                                           kernels::Packing packing);

  kernels::Packing packing() const { return packing_; }
  void read(const Block& block, std::span<uint8_t> codes, std::span<float> scales) const;

 private:
  PackedTensor(const Module& module, kernels::Packing packing);
  void claim_nf4(TensorFiles& files);
  void claim_fp8(TensorFiles& files);
  float scale_at(size_t row, size_t column) const;

  std::string key_;
  kernels::Packing packing_;
  int64_t rows_;
  int64_t columns_;
  std::string_view codes_;
  // A grid of scales, each for scale_rows_ by scale_columns_ weights.
  TensorView scales_;
  size_t scale_rows_ = 1;
  size_t scale_columns_ = kernels::kPackedBlock;
  // Double quantisation: the grid is then codes, and scales_ has one for each nested_block_ of them.
  std::string_view scale_codes_;
  std::vector<float> scale_values_;
  size_t nested_block_ = 0;
  float scale_offset_ = 0;
};

}  // namespace troupe
