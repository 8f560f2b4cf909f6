#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "kernels/backend.h"
#include "runtime/model/sharding.h"
#include "runtime/model/weights.h"

namespace troupe {

// A model's weights on a device, and the order of its operations. Adapters don't appear here: each operation
// names its site, and the back end applies whatever each token's adapter changes there.
class Decoder {
 public:
  Decoder(const Architecture& architecture, const Sharding& sharding, const Weights& weights,
          kernels::Backend& backend);

  // The operations of one step, for Backend::submit.
  void forward();

  // What a decoder will ask of its back end.
  static size_t weight_bytes(const Architecture& architecture, const Sharding& sharding);
  static std::vector<int> activation_widths(const Architecture& architecture, const Sharding& sharding);

 private:
  class Loader;

  struct Layer {
    kernels::Norm attention_norm;
    kernels::Linear qkv;
    kernels::Attention attention;
    kernels::Linear attention_out;
    std::optional<kernels::Norm> post_attention_norm;
    kernels::Norm mlp_norm;
    kernels::Linear mlp_in;
    kernels::Linear mlp_out;
    std::optional<kernels::Norm> post_mlp_norm;
  };

  kernels::Backend& backend_;
  bool sharded_;
  kernels::Activation activation_;
  kernels::Embedding embedding_;
  std::optional<kernels::Embedding> positions_;
  std::vector<Layer> layers_;
  kernels::Norm final_norm_;
  kernels::Head head_;
  std::unique_ptr<kernels::Activations> residual_, normed_, qkv_, attended_, widened_, activated_, branch_;
};

}  // namespace troupe
