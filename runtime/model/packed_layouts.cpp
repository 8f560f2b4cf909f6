#include "runtime/model/packed_layouts.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "runtime/common/error.h"
#include "runtime/model/config_fields.h"

namespace troupe {
namespace {

using kernels::Codes;

constexpr const char* kNf4State = ".quant_state.bitsandbytes__nf4";
constexpr int64_t kFp8Block = 128;

int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

// The key of another of the module's tensors.
std::string sibling(const std::string& key, std::string_view name) {
  return key.ends_with(".weight") ? fmt::format("{}.{}", key.substr(0, key.rfind('.')), name)
                                  : fmt::format("{}_{}", key, name);
}

class LayoutReader {
 public:
  LayoutReader(TensorFiles& files, const StoredMatrix& matrix, const WeightFormat& format)
      : files_(files), matrix_(matrix), format_(format), key_(matrix.key) {
    tensor_ = {.key = key_, .packing = format.packing, .matrix_rows = static_cast<size_t>(rows_)};
    tensor_.codes = {.bits = bits_, .row_step = static_cast<size_t>(columns_ / in_word_)};
  }

  PackedTensor claim(Quantisation method) && {
    if (format_.packing.codes == Codes::nf4) {
      claim_bitsandbytes();
    } else if (format_.packing.codes == Codes::fp8) {
      claim_fp8();
    } else if (format_.packing.codes == Codes::fp4) {
      claim_fp4();
    } else if (method == Quantisation::compressed_tensors) {
      claim_compressed_integers();
    } else {
      claim_gptq_or_awq(method == Quantisation::awq);
    }
    // Only the weights are packed. Activations keep their precision, so they need no scale.
    for (const char* name : {"input_scale", "activation_scale", "input_global_scale"}) {
      if (files_.has(sibling(key_, name))) files_.claim(sibling(key_, name));
    }
    return std::move(tensor_);
  }

 private:
  std::vector<int64_t> stacked(std::vector<int64_t> shape) const {
    if (matrix_.count > 0) shape.insert(shape.begin(), matrix_.count);
    return shape;
  }

  std::string_view claim_typed(const std::string& key, std::string_view type, std::vector<int64_t> shape) {
    shape = stacked(std::move(shape));
    const OtherTensor tensor = files_.claim_bytes(key);
    const int64_t bytes =
        std::reduce(shape.begin(), shape.end(), int64_t{type == "I32" ? 4 : 1}, std::multiplies());
    if (tensor.type != type || tensor.shape != shape || std::ssize(tensor.bytes) != bytes) {
      refuse("{}: tensor {} is {} {} in {} bytes, but config.json implies {} {}", files_.folder(), key,
             tensor.type, describe_shape(tensor.shape), tensor.bytes.size(), type, describe_shape(shape));
    }
    return tensor.bytes;
  }

  // Each row has its own scales, one after another.
  void scale_by_groups(int64_t size) {
    tensor_.scales.block_columns = size;
    tensor_.scales.row_step = divide_up(columns_, size);
    tensor_.scales.matrix_step = rows_ * tensor_.scales.row_step;
  }

  void claim_bitsandbytes() {
    const std::string where = fmt::format("{}: {}{}", files_.folder(), key_, kNf4State);
    const ConfigFields state(parse_json(files_.claim_bytes(key_ + kNf4State).bytes, where), where);
    if (state.count("blocksize") != kernels::kPackedBlock)
      state.refuse_field("blocksize", "Troupe supports only 64");
    if (matrix_.count > 0 ||
        state.numbers("shape", 2) != std::vector{static_cast<double>(rows_), static_cast<double>(columns_)}) {
      state.refuse_field("shape", "config.json implies " + describe_shape(stacked({rows_, columns_})));
    }
    if (!std::ranges::equal(files_.claim(key_ + ".quant_map").floats(), kernels::kNf4Values))
      refuse("{}: tensor {}.quant_map doesn't hold NF4's values", files_.folder(), key_);
    tensor_.codes.words = files_.claim_bytes(key_, rows_ * columns_ / 2).bytes;
    tensor_.codes.places = {1, 0, 3, 2, 5, 4, 7, 6};

    scale_by_groups(kernels::kPackedBlock);
    ScaleGrid& scales = tensor_.scales;
    const int64_t blocks = rows_ * columns_ / kernels::kPackedBlock;
    if (!state.has("nested_blocksize")) {
      scales.floats = files_.claim(key_ + ".absmax", {blocks});
      return;
    }
    scales.nested_block = state.count("nested_blocksize");
    scales.offset = static_cast<float>(state.number("nested_offset"));
    scales.bytes = files_.claim_bytes(key_ + ".absmax", blocks).bytes;
    scales.values = files_.claim(key_ + ".nested_quant_map", {256}).floats();
    scales.floats =
        files_.claim(key_ + ".nested_absmax", {divide_up(blocks, state.count("nested_blocksize"))});
  }

  void claim_fp8() {
    tensor_.codes.words = claim_typed(key_, "F8_E4M3", {rows_, columns_});
    // Despite its name, weight_scale_inv multiplies too.
    const std::string key = key_ + (files_.has(key_ + "_scale_inv") ? "_scale_inv" : "_scale");
    ScaleGrid& scales = tensor_.scales;
    scales.floats = files_.claim(key);
    std::vector<int64_t> grid = scales.floats.shape;
    if (grid.size() == 4 && grid[1] == 1 && grid[3] == 1) grid = {grid[0], grid[2]};  // ModelOpt's blocks
    const bool for_each = matrix_.count > 0 && !grid.empty() && grid.front() == matrix_.count;
    if (for_each) grid.erase(grid.begin());
    grid.resize(2, 1);
    const auto covered_by_one = [&](int64_t count, int64_t weights) {
      const bool whole =
          std::cmp_equal(scales.floats.elements(), grid[0] * grid[1] * (for_each ? matrix_.count : 1));
      for (const int64_t size : {weights, kFp8Block}) {
        if (whole && count == divide_up(weights, size)) return size;
      }
      refuse(
          "{}: tensor {} has shape {}, which is one scale neither for all, for each row nor for 128 by 128 "
          "weights",
          files_.folder(), key, describe_shape(scales.floats.shape));
    };
    scales.block_rows = grid[0] == rows_ ? 1 : covered_by_one(grid[0], rows_);
    scales.block_columns = covered_by_one(grid[1], columns_);
    scales.row_step = grid[1];
    scales.matrix_step = for_each ? grid[0] * grid[1] : 0;
  }

  void claim_fp4() {
    const int64_t size = format_.packing.group;
    const int64_t groups = columns_ / size;
    scale_by_groups(size);
    if (files_.has(key_ + "_blocks")) {
      tensor_.codes.words = claim_typed(key_ + "_blocks", "U8", {rows_, groups, size / 2});
    } else {
      tensor_.codes.words =
          claim_typed(files_.has(key_) ? key_ : key_ + "_packed", "U8", {rows_, columns_ / 2});
    }
    const bool nvfp4 = format_.packing.scale_type == kernels::ScaleType::e4m3;
    tensor_.scales.bytes = claim_typed(key_ + (files_.has(key_ + "_scales") ? "_scales" : "_scale"),
                                       nvfp4 ? "F8_E4M3" : "U8", {rows_, groups});
    if (!nvfp4) return;

    // ModelOpt's second scale multiplies, and that of compressed-tensors divides.
    const bool multiplies = files_.has(key_ + "_scale_2");
    const std::string key = key_ + (multiplies ? "_scale_2" : "_global_scale");
    std::vector<float>& factors = tensor_.factors = files_.claim(key).floats();
    for (float& factor : factors) factor = multiplies ? factor : 1 / factor;
    if ((factors.size() != 1 && std::ssize(factors) != std::max<int64_t>(matrix_.count, 1)) ||
        !std::ranges::all_of(factors, [](float factor) { return std::isfinite(factor); })) {
      refuse("{}: tensor {} must be one finite scale for each matrix", files_.folder(), key);
    }
  }

  int64_t integer_group() const { return format_.stored_group > 0 ? format_.stored_group : columns_; }

  void claim_compressed_integers() {
    const int64_t groups = divide_up(columns_, integer_group());
    tensor_.codes.words = claim_typed(key_ + "_packed", "I32", {rows_, columns_ / in_word_});
    scale_by_groups(integer_group());
    tensor_.scales.floats = files_.claim(key_ + "_scale", stacked({rows_, groups}));
    // It only repeats the shape, which packing could have rounded up.
    if (files_.has(key_ + "_shape")) files_.claim_bytes(key_ + "_shape");
    if (!format_.symmetric) {
      tensor_.zero_points = {
          .words = claim_typed(key_ + "_zero_point", "I32", {divide_up(rows_, in_word_), groups}),
          .bits = bits_,
          .along_rows = true,
          .row_step = static_cast<size_t>(groups)};
    }
    claim_input_groups(key_ + "_g_idx");
  }

  void claim_gptq_or_awq(bool awq) {
    const int64_t groups = divide_up(columns_, integer_group());
    const int64_t row_words = divide_up(rows_, in_word_);
    BitFields by_outputs{.bits = bits_, .along_rows = true, .column_step = static_cast<size_t>(row_words)};
    if (awq) by_outputs.places = {0, 4, 1, 5, 2, 6, 3, 7};
    tensor_.codes = awq ? by_outputs : BitFields{.bits = bits_, .column_step = static_cast<size_t>(rows_)};
    tensor_.codes.words =
        claim_typed(sibling(key_, "qweight"), "I32",
                    awq ? std::vector{columns_, row_words} : std::vector{columns_ / in_word_, rows_});
    by_outputs.words = claim_typed(sibling(key_, "qzeros"), "I32", {groups, row_words});
    // GPTQ's first version subtracts one from each field of a whole word at once, so a zero point of 0
    // borrows from its neighbour. Adding to the whole word undoes that.
    if (format_.zeros_less_one) by_outputs.added = bits_ == 4 ? 0x11111111 : 0x01010101;
    tensor_.zero_points = by_outputs;
    tensor_.scales = {.floats = files_.claim(sibling(key_, "scales"), {groups, rows_}),
                      .block_columns = static_cast<size_t>(integer_group()),
                      .column_step = static_cast<size_t>(rows_)};
    claim_input_groups(sibling(key_, "g_idx"));
  }

  void claim_input_groups(const std::string& key) {
    if (!files_.has(key) || matrix_.count > 0) return;
    std::vector<int32_t> groups(columns_);
    std::memcpy(groups.data(), claim_typed(key, "I32", {columns_}).data(), groups.size() * sizeof(int32_t));
    std::vector<int64_t> sizes(divide_up(columns_, integer_group()));
    for (const int32_t group : groups) {
      if (group < 0 || group >= std::ssize(sizes) ||
          ++sizes[group] > std::min(integer_group(), columns_ - group * integer_group())) {
        refuse("{}: tensor {} doesn't divide the inputs into groups of {}", files_.folder(), key,
               integer_group());
      }
    }
    if (!std::ranges::is_sorted(groups)) tensor_.input_groups = std::move(groups);
  }

  TensorFiles& files_;
  const StoredMatrix& matrix_;
  const WeightFormat& format_;
  const std::string& key_;
  const int64_t rows_ = matrix_.rows;
  const int64_t columns_ = matrix_.columns;
  const int bits_ = format_.packing.code_bits();
  const int64_t in_word_ = 32 / bits_;
  PackedTensor tensor_;
};

}  // namespace

bool is_stored_packed(const TensorFiles& files, const std::string& key) {
  if (files.has(key)) return !files.has_floats(key) || files.has(key + kNf4State);
  return files.has(sibling(key, "qweight")) || files.has(key + "_packed") || files.has(key + "_blocks");
}

PackedTensor claim_packed(TensorFiles& files, const StoredMatrix& matrix, Quantisation method,
                          const WeightFormat& format) {
  const auto refuse_matrix = [&](std::string_view cause) {
    refuse("{}: tensor {} is quantised, but {}", files.folder(), matrix.key, cause);
  };
  if (!format.packing.packed()) refuse_matrix("the model's settings give it no format");
  if (matrix.columns % kernels::kPackedBlock != 0)
    refuse_matrix(fmt::format("its inputs are no multiple of {}", kernels::kPackedBlock));
  if (matrix.count > 0 && matrix.transposed && !files.has(matrix.key + "_blocks"))
    refuse_matrix("this family's experts are read only in bf16 and in blocks of MXFP4");
  return LayoutReader(files, matrix, format).claim(method);
}

}  // namespace troupe
