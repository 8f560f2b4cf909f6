#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "kernels/random.h"
#include "runtime/model/weights.h"

namespace troupe {
namespace {

// Each row is a copy from a seeded place in a store of random values, so 15 GB take seconds.
class RandomWeights : public Weights {
 public:
  RandomWeights(const Architecture& model, uint64_t seed)
      : seed_(seed), tied_to_(model.tied_head ? model.modules[model.embedding].path : "") {
    for (const Module& module : model.modules) {
      if (module.packed && !codes_.contains(module.format.packing.codes))
        make_codes(model, module.format.packing);
      if (module.kind == ModuleKind::norm || values_.contains(module.columns)) continue;
      std::vector<kernels::Bf16>& values = values_[module.columns];
      values.resize(kPlaces + module.columns);
      // A variance of 1 / columns.
      fill_uniform(values, std::sqrt(3.0F / static_cast<float>(module.columns)),
                   kernels::sampling_key(seed, module.columns));
    }
  }

  std::vector<float> read_norm(const Module& module) const override {
    return std::vector<float>(module.rows, 1 - module.norm_offset);
  }
  std::vector<float> read_bias(const Module& module) const override {
    return std::vector<float>(module.rows * module.matrix_count());
  }
  std::vector<float> read_parameter(const Parameter& parameter) const override {
    return std::vector<float>(
        std::reduce(parameter.shape.begin(), parameter.shape.end(), int64_t{1}, std::multiplies()),
        parameter.typical);
  }
  bool holds_packed(const Module& module) const override { return module.packed; }

 private:
  static constexpr int kPlaces = 1 << 20;

  struct CodeStore {
    std::vector<uint8_t> codes;
    uint8_t zero_point = 0;
    float deviation = 0;
  };

  void read_stored(const Module& module, const Block& block, std::span<kernels::Bf16> out) const override {
    const kernels::Bf16* values = values_.at(module.columns).data() + block.first_column;
    const uint64_t key = key_of(module);
    for (size_t row = 0; row < out.size() / block.columns; ++row) {
      std::copy_n(values + place(key, block.expert * module.rows + block.first_row + row), block.columns,
                  &out[row * block.columns]);
    }
  }

  void read_stored_packed(const Module& module, const Block& block,
                          const PackedTarget& target) const override {
    const CodeStore& store = codes_.at(module.format.packing.codes);
    kernels::PackedRows& rows = target.rows;
    const uint64_t key = key_of(module);
    for (size_t i = 0; i < target.count; ++i) {
      const size_t row = target.first + i;
      std::copy_n(
          &store.codes[place(key, block.expert * module.rows + block.first_row + i) + block.first_column],
          block.columns, &rows.codes[row * rows.inputs]);
      std::fill_n(&rows.scales[row * rows.groups()], rows.groups(), 1.0F);
      std::fill_n(&rows.zero_points[row * rows.groups()], rows.groups(), store.zero_point);
      rows.factors[row] = 1 / (store.deviation * std::sqrt(static_cast<float>(module.columns)));
    }
  }

  // All modules with such codes copy from one store, whose values have a mean near zero.
  void make_codes(const Architecture& model, kernels::Packing packing) {
    CodeStore& store = codes_[packing.codes];
    store.codes.resize(kPlaces + std::ranges::max(model.modules, {}, &Module::columns).columns);
    const int count = 1 << packing.code_bits();
    store.zero_point = packing.has_zero_points() ? count / 2 : 0;
    const uint64_t key = kernels::sampling_key(seed_, count);
    double squares = 0;
    for (int i = 0; i < std::ssize(store.codes); ++i) {
      const float draw = kernels::sampling_uniform(key, i);
      const int least = packing.has_zero_points() ? 1 : 0;
      store.codes[i] =
          packing.codes == kernels::Codes::fp8
              ? kernels::to_fp8((2 * draw - 1) * kernels::kLargestFp8)
              : std::min(least + static_cast<int>(draw * static_cast<float>(count - least)), count - 1);
      squares +=
          std::pow(code_value(packing.codes, store.codes[i]) - static_cast<float>(store.zero_point), 2);
    }
    store.deviation = static_cast<float>(std::sqrt(squares / static_cast<double>(store.codes.size())));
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
  std::map<kernels::Codes, CodeStore> codes_;
};

}  // namespace

std::unique_ptr<Weights> random_weights(const Architecture& architecture, uint64_t seed) {
  return std::make_unique<RandomWeights>(architecture, seed);
}

}  // namespace troupe
