#include "runtime/model/weights.h"

#include "runtime/model/quantise.h"

namespace troupe {

using kernels::Packing;

void Weights::read_block(const Module& module, const Block& block, std::span<kernels::Bf16> out) const {
  const Packing packing = module.packing != Packing::none ? module.packing : stored_packing(module);
  if (packing == Packing::none) return read_stored(module, block, out);

  // Whole rows, since the columns may begin and end inside a packed block.
  const size_t rows = out.size() / block.columns;
  std::vector<kernels::Bf16> whole(rows * module.columns);
  std::vector<uint8_t> codes(kernels::code_bytes(packing, whole.size()));
  std::vector<float> scales(whole.size() / kernels::kPackedBlock);
  read_packed(module, {block.first_row, 0, module.columns}, codes, scales);
  dequantise(packing, codes, scales, whole);
  for (size_t row = 0; row < rows; ++row) {
    std::copy_n(&whole[row * module.columns + block.first_column], block.columns, &out[row * block.columns]);
  }
}

void Weights::read_packed(const Module& module, const Block& block, std::span<uint8_t> codes,
                          std::span<float> scales) const {
  if (stored_packing(module) != Packing::none) return read_stored_packed(module, block, codes, scales);
  std::vector<kernels::Bf16> values(scales.size() * kernels::kPackedBlock);
  read_stored(module, block, values);
  quantise(module.packing, values, codes, scales);
}

}  // namespace troupe
