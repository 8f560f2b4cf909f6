#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "runtime/model/architecture.h"

namespace troupe {

// A base model's weights, by module, in the module's own row order. Safe to read from several threads.
class Weights {
 public:
  virtual ~Weights() = default;

  // Fills `out` with whole rows of [module.rows, module.columns], however the files hold them.
  // A tied head reads as the embedding.
  virtual void read_rows(const Module& module, int first_row, std::span<kernels::Bf16> out) const = 0;
  // A norm's weight as stored, without Architecture::norm_offset.
  virtual std::vector<float> read_norm(const Module& module) const = 0;
  // Of a module with has_bias.
  virtual std::vector<float> read_bias(const Module& module) const = 0;
};

// Opens a folder's safetensors files. Refuses a missing, misshapen or unused tensor by name.
std::unique_ptr<Weights> open_checkpoint(const std::filesystem::path& folder,
                                         const Architecture& architecture);

// Seeded random weights for benchmarks, scaled so that activations stay near 1.
std::unique_ptr<Weights> random_weights(const Architecture& architecture, uint64_t seed);

}  // namespace troupe
