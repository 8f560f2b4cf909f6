#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "kernels/backend.h"
#include "runtime/model/sharding.h"
#include "runtime/model/weights.h"

namespace troupe {

class OperandLoader;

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
  // Layers share a buffer where its use and its width are the same.
  enum class Use {
    residual,
    normed,
    branch,
    beside,
    wide,
    narrow,
    convolved,
    scores,
    layers_projected,
    layers_embedded
  };
  using BufferKey = std::pair<Use, int>;

  // A projection in, some operation from `wide` to `narrow`, and a projection out.
  struct Sublayer {
    kernels::Linear in;
    kernels::Linear out;
    kernels::Activations* wide;
    kernels::Activations* narrow;
  };

  struct Scorer {
    kernels::Linear linear;
    kernels::Activations* scores;
  };

  struct RecurrentMixer {
    kernels::Recurrence recurrence;
    Scorer rates;
    kernels::Activations* convolved;
  };

  struct BesideNorms {
    kernels::Norm mlp, router, in, out;
  };

  struct RoutedExperts {
    Scorer router;
    kernels::Experts experts;
    std::optional<BesideNorms> beside_mlp;
  };

  struct OwnInput {
    Sublayer sublayer;
    kernels::LayerInput input;
    kernels::Norm post_norm;
  };

  struct Layer {
    Sublayer mixer;
    std::optional<kernels::Attention> attention;
    std::optional<RecurrentMixer> recurrent;
    std::optional<kernels::Norm> post_mixer_norm;
    kernels::Norm mlp_norm;
    std::optional<Sublayer> mlp;
    std::optional<RoutedExperts> routed;
    std::optional<kernels::Norm> post_mlp_norm;
    std::optional<OwnInput> own_input;
    kernels::Norm next_norm;  // of the next layer's mixer, or the final one
  };

  struct LayerEmbedding {
    kernels::Embedding table;
    kernels::Linear projection;
    kernels::Norm norm;
    kernels::Activations* embedded;
    kernels::Activations* projected;
  };

  static std::set<BufferKey> buffers_for(const Architecture& model, const Sharding& sharding);
  kernels::Activations* buffer(Use use, int width) const { return buffers_.at({use, width}).get(); }
  Layer load_layer(const Architecture& model, const Sharding& sharding, int index, OperandLoader& load) const;

  void sum_over_shards(kernels::Activations& rows);
  // Each of these leaves its whole result in branch_.
  void mix(const Layer& layer);
  void feed_forward(const Layer& layer);
  void add_experts_beside(const RoutedExperts& routed);
  void gate_own_input(const OwnInput& own);

  kernels::Backend& backend_;
  bool sharded_;
  kernels::Activation activation_;
  kernels::Embedding embedding_;
  std::optional<kernels::Embedding> positions_;
  std::optional<LayerEmbedding> layer_embedding_;
  kernels::Norm first_norm_;
  std::vector<Layer> layers_;
  kernels::Head head_;
  std::map<BufferKey, std::unique_ptr<kernels::Activations>> buffers_;
  kernels::Activations* residual_;
  kernels::Activations* normed_;
  kernels::Activations* branch_;
  kernels::Activations* beside_ = nullptr;
};

}  // namespace troupe
