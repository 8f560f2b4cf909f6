#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "kernels/random.h"
#include "runtime/model/quantise.h"
#include "runtime/model/weights.h"

namespace troupe {
namespace {

// Each row is a copy from a seeded place in a store of random values, so 15 GB take seconds.
class RandomWeights : public Weights {
 public:
  RandomWeights(const Architecture& model, uint64_t seed)
      : seed_(seed), tied_to_(model.tied_head ? model.modules[model.embedding].path : "") {
    for (const Module& module : model.modules) {
      if (module.kind == ModuleKind::norm || values_.contains(module.columns)) continue;
      std::vector<kernels::Bf16>& values = values_[module.columns];
      values.resize(kPlaces + module.columns);
      // A variance of 1 / columns.
      fill_uniform(values, std::sqrt(3.0F / static_cast<float>(module.columns)),
                   kernels::sampling_key(seed, module.columns));
    }
    if (model.packing != kernels::Packing::none) make_codes(model);
  }

  std::vector<float> read_norm(const Module& module) const override {
    return std::vector<float>(module.rows, 1 - module.norm_offset);
  }
  std::vector<float> read_bias(const Module& module) const override {
    return std::vector<float>(module.rows * std::max(module.experts, 1));
  }
  std::vector<float> read_parameter(const Parameter& parameter) const override {
    return std::vector<float>(
        std::reduce(parameter.shape.begin(), parameter.shape.end(), int64_t{1}, std::multiplies()),
        parameter.typical);
  }

 private:
  static constexpr int kPlaces = 1 << 20;

  kernels::Packing stored_packing(const Module& module) const override { return module.packing; }

  void read_stored(const Module& module, const Block& block, std::span<kernels::Bf16> out) const override {
    const kernels::Bf16* values = values_.at(module.columns).data() + block.first_column;
    const uint64_t key = key_of(module);
    for (size_t row = 0; row < out.size() / block.columns; ++row) {
      std::copy_n(values + place(key, block.expert * module.rows + block.first_row + row), block.columns,
                  &out[row * block.columns]);
    }
  }

  void read_stored_packed(const Module& module, const Block& block, std::span<uint8_t> codes,
                          std::span<float> scales) const override {
    const size_t row_bytes = kernels::code_bytes(module.packing, block.columns);
    const uint8_t* first = codes_.data() + kernels::code_bytes(module.packing, block.first_column);
    const uint64_t key = key_of(module);
    for (size_t row = 0; row < codes.size() / row_bytes; ++row) {
      std::copy_n(first + place(key, block.first_row + row), row_bytes, &codes[row * row_bytes]);
    }
    std::ranges::fill(scales, code_scale_ / std::sqrt(static_cast<float>(module.columns)));
  }

  // Every packed module copies from one store of codes, whose values have a variance of 1 under code_scale_.
  void make_codes(const Architecture& model) {
    const int widest = std::ranges::max(model.modules, {}, &Module::columns).columns;
    std::vector<kernels::Bf16> values(kernels::kPackedBlock);
    const size_t block_bytes = kernels::code_bytes(model.packing, values.size());
    codes_.resize((kPlaces + widest) / block_bytes * block_bytes + block_bytes);
    for (size_t at = 0; at < codes_.size(); at += block_bytes) {
      fill_uniform(values, std::sqrt(3.0F), kernels::sampling_key(seed_, static_cast<int>(at)));
      quantise(model.packing, values, {&codes_[at], block_bytes}, {&code_scale_, 1});
    }
  }

  static void fill_uniform(std::span<kernels::Bf16> values, float bound, uint64_t key) {
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = kernels::to_bf16(bound * (2 * kernels::sampling_uniform(key, static_cast<int>(i)) - 1));
    }
  }

  uint64_t key_of(const Module& module) const {
    uint64_t key = seed_;
    for (const char letter : module.kind == ModuleKind::head && !tied_to_.empty() ? tied_to_ : module.path)
      key = kernels::mix_bits(key + letter);
    return key;
  }

  // An odd stride visits each place once, so no two rows of a table are equal.
  static size_t place(uint64_t key, size_t row) { return (key + row * 0x9E3779B1) % kPlaces; }

  uint64_t seed_;
  std::string tied_to_;
  std::map<int, std::vector<kernels::Bf16>> values_;  // by row length
  std::vector<uint8_t> codes_;
  float code_scale_ = 0;
};

}  // namespace

std::unique_ptr<Weights> random_weights(const Architecture& architecture, uint64_t seed) {
  return std::make_unique<RandomWeights>(architecture, seed);
}

}  // namespace troupe
