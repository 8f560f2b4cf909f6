#include <algorithm>
#include <cmath>
#include <map>

#include "kernels/random.h"
#include "runtime/model/weights.h"

namespace troupe {
namespace {

// Each row is a copy from a seeded place in a store of random values, so 15 GB take seconds.
class RandomWeights : public Weights {
 public:
  RandomWeights(const Architecture& model, uint64_t seed)
      : seed_(seed),
        norm_weight_(1 - model.norm_offset),
        tied_to_(model.tied_head ? model.modules[model.embedding].path : "") {
    for (const Module& module : model.modules) {
      if (module.kind == ModuleKind::norm || values_.contains(module.columns)) continue;
      std::vector<kernels::Bf16>& values = values_[module.columns];
      const float bound = std::sqrt(3.0F / static_cast<float>(module.columns));  // a variance of 1 / columns
      const uint64_t key = kernels::sampling_key(seed, module.columns);
      for (int i = 0; i < kPlaces + module.columns; ++i) {
        values.push_back(kernels::to_bf16(bound * (2 * kernels::sampling_uniform(key, i) - 1)));
      }
    }
  }

  void read_rows(const Module& module, int first_row, std::span<kernels::Bf16> out) const override {
    const std::string& path = module.kind == ModuleKind::head && !tied_to_.empty() ? tied_to_ : module.path;
    uint64_t key = seed_;
    for (const char letter : path) key = kernels::mix_bits(key + letter);
    const kernels::Bf16* values = values_.at(module.columns).data();
    for (size_t row = 0; row < out.size() / module.columns; ++row) {
      // An odd stride visits each place once, so no two rows of a table are equal.
      const uint64_t place = (key + (first_row + row) * 0x9E3779B1) % kPlaces;
      std::copy_n(values + place, module.columns, &out[row * module.columns]);
    }
  }

  std::vector<float> read_norm(const Module& module) const override {
    return std::vector<float>(module.rows, norm_weight_);
  }
  std::vector<float> read_bias(const Module& module) const override {
    return std::vector<float>(module.rows);
  }

 private:
  static constexpr int kPlaces = 1 << 20;

  uint64_t seed_;
  float norm_weight_;
  std::string tied_to_;
  std::map<int, std::vector<kernels::Bf16>> values_;  // by row length
};

}  // namespace

std::unique_ptr<Weights> random_weights(const Architecture& architecture, uint64_t seed) {
  return std::make_unique<RandomWeights>(architecture, seed);
}

}  // namespace troupe
