#include "runtime/model/packed_tensor.h"

#include <algorithm>

#include "runtime/common/error.h"
#include "runtime/model/config_fields.h"

namespace troupe {
namespace {

constexpr const char* kNf4State = ".quant_state.bitsandbytes__nf4";
constexpr int64_t kFp8Block = 128;

}  // namespace

std::optional<PackedTensor> PackedTensor::claim(TensorFiles& files, const Module& module,
                                                kernels::Packing packing) {
  PackedTensor tensor(module, packing);
  const bool nf4 = packing == kernels::Packing::nf4;
  if (nf4 ? !files.has(tensor.key_ + kNf4State) : !files.has(tensor.key_) || files.has_floats(tensor.key_))
    return std::nullopt;
  if (module.columns % kernels::kPackedBlock != 0) {
    refuse("{}: tensor {} is packed, but its inputs are no multiple of {}", files.folder(), tensor.key_,
           kernels::kPackedBlock);
  }
  nf4 ? tensor.claim_nf4(files) : tensor.claim_fp8(files);
  return tensor;
}

PackedTensor::PackedTensor(const Module& module, kernels::Packing packing)
    : key_(module.path + ".weight"), packing_(packing), rows_(module.rows), columns_(module.columns) {}

void PackedTensor::claim_nf4(TensorFiles& files) {
  const std::string where = fmt::format("{}: {}{}", files.folder(), key_, kNf4State);
  const ConfigFields state(parse_json(files.claim_bytes(key_ + kNf4State).bytes, where), where);
  if (state.count("blocksize") != kernels::kPackedBlock)
    state.refuse_field("blocksize", "Troupe supports only 64");
  if (state.numbers("shape", 2) != std::vector{static_cast<double>(rows_), static_cast<double>(columns_)}) {
    state.refuse_field("shape", fmt::format("config.json implies [{}, {}]", rows_, columns_));
  }
  if (!std::ranges::equal(files.claim(key_ + ".quant_map").floats(), kernels::kNf4Values)) {
    refuse("{}: tensor {}.quant_map doesn't hold NF4's values", files.folder(), key_);
  }
  codes_ = files.claim_bytes(key_, rows_ * columns_ / 2).bytes;

  const int64_t blocks = rows_ * columns_ / kernels::kPackedBlock;
  if (!state.has("nested_blocksize")) {
    scales_ = files.claim(key_ + ".absmax", {blocks});
    return;
  }
  const int64_t nested_block = state.count("nested_blocksize");
  nested_block_ = nested_block;
  scale_offset_ = static_cast<float>(state.number("nested_offset"));
  scale_codes_ = files.claim_bytes(key_ + ".absmax", blocks).bytes;
  scale_values_ = files.claim(key_ + ".nested_quant_map", {256}).floats();
  scales_ = files.claim(key_ + ".nested_absmax", {(blocks + nested_block - 1) / nested_block});
}

void PackedTensor::claim_fp8(TensorFiles& files) {
  const OtherTensor weight = files.claim_bytes(key_, rows_ * columns_);
  if (weight.type != "F8_E4M3" || weight.shape != std::vector{rows_, columns_}) {
    refuse("{}: tensor {} is {} {}, but config.json implies F8_E4M3 [{}, {}]", files.folder(), key_,
           weight.type, describe_shape(weight.shape), rows_, columns_);
  }
  codes_ = weight.bytes;

  // Despite its name, weight_scale_inv multiplies too.
  const std::string scale_key = key_ + (files.has(key_ + "_scale_inv") ? "_scale_inv" : "_scale");
  scales_ = files.claim(scale_key);
  std::vector<int64_t> grid = scales_.shape;
  grid.resize(2, 1);
  const auto covered_by_one = [&](int64_t scales, int64_t weights) {
    for (const int64_t size : {weights, kFp8Block}) {
      if (scales == (weights + size - 1) / size) return size;
    }
    refuse(
        "{}: tensor {} has shape {}, which is one scale neither for all, for each row nor for 128 by 128 "
        "weights",
        files.folder(), scale_key, describe_shape(scales_.shape));
  };
  scale_rows_ = grid[0] == rows_ ? 1 : covered_by_one(grid[0], rows_);
  scale_columns_ = covered_by_one(grid[1], columns_);

  // Only the weights are packed. Activations keep their precision, so they need no scale.
  for (const char* name : {".input_scale", ".activation_scale"}) {
    const std::string key = key_.substr(0, key_.rfind('.')) + name;
    if (files.has(key)) files.claim(key);
  }
}

void PackedTensor::read(const Block& block, std::span<uint8_t> codes, std::span<float> scales) const {
  const size_t row_bytes = kernels::code_bytes(packing_, block.columns);
  auto scale = scales.begin();
  for (size_t i = 0; i < codes.size() / row_bytes; ++i) {
    const size_t row = block.first_row + i;
    std::copy_n(&codes_[kernels::code_bytes(packing_, row * columns_ + block.first_column)], row_bytes,
                &codes[i * row_bytes]);
    for (int column = 0; column < block.columns; column += kernels::kPackedBlock)
      *scale++ = scale_at(row, block.first_column + column);
  }
  if (packing_ == kernels::Packing::fp8 &&
      std::ranges::count_if(codes, [](uint8_t code) { return (code & 0x7F) == 0x7F; }) > 0) {
    refuse("tensor {} holds NaN", key_);
  }
}

float PackedTensor::scale_at(size_t row, size_t column) const {
  const size_t index =
      row / scale_rows_ * ((columns_ + scale_columns_ - 1) / scale_columns_) + column / scale_columns_;
  float scale = 0;
  scales_.read(nested_block_ == 0 ? index : index / nested_block_, {&scale, 1});
  if (nested_block_ == 0) return scale;
  // bitsandbytes rounds the product before it adds; a fused multiply-add wouldn't.
  const volatile float product = scale_values_[static_cast<uint8_t>(scale_codes_[index])] * scale;
  return product + scale_offset_;
}

}  // namespace troupe
