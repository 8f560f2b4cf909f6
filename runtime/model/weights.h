#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "runtime/model/architecture.h"
#include "runtime/model/matrix_stack.h"
#include "runtime/model/packed_tensor.h"

namespace troupe {

// A base model's weights, by module, in the module's own row order. Safe to read from several threads.
// A tied head reads as the embedding.
class Weights {
 public:
  virtual ~Weights() = default;

  // Gives the values that the device computes with. A quantised module's are dequantised.
  void read_block(const Module& module, const Block& block, std::span<kernels::Bf16> out) const;
  void read_rows(const Module& module, int first_row, std::span<kernels::Bf16> out) const {
    read_block(module, {first_row, 0, module.columns}, out);
  }
  // The module must be quantised, and the columns must be whole blocks of kPackedBlock.
  void read_packed(const Module& module, const Block& block, const PackedTarget& target) const;
  virtual bool holds_packed(const Module& module) const = 0;
  // The quantisation group of each input. Empty if the groups are in order.
  virtual std::span<const int32_t> input_groups(const Module& /*module*/, int /*expert*/) const { return {}; }
  // As kernels::Attention has them, for all of the layer's KV heads. Empty if there are none.
  virtual std::vector<float> read_kv_scales(int /*layer*/) const { return {}; }
  // A norm's weight as stored, without Module::norm_offset.
  virtual std::vector<float> read_norm(const Module& module) const = 0;
  // The module must have a bias. Experts' biases come one after another.
  virtual std::vector<float> read_bias(const Module& module) const = 0;
  virtual std::vector<float> read_parameter(const Parameter& parameter) const = 0;

 private:
  // holds_packed says which of these serves a module.
  virtual void read_stored(const Module& module, const Block& block, std::span<kernels::Bf16> out) const = 0;
  virtual void read_stored_packed(const Module& module, const Block& block,
                                  const PackedTarget& target) const = 0;
};

// Opens a folder's safetensors files. Refuses a missing, misshapen or unused tensor by name.
std::unique_ptr<Weights> open_checkpoint(const std::filesystem::path& folder,
                                         const Architecture& architecture);

// Seeded random weights for benchmarks, scaled so that activations stay near 1.
std::unique_ptr<Weights> random_weights(const Architecture& architecture, uint64_t seed);

}  // namespace troupe
