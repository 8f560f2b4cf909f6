#pragma once

// The sizes that a back end must know before it loads a model. For a shard they describe only its own part.

#include <algorithm>
#include <cstddef>

namespace troupe::kernels {

inline constexpr int kMaxHeadSize = 512;
inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxChosenExperts = 32;
inline constexpr int kMaxRecurrentHeadSize = 128;
inline constexpr int kConvolutionTaps = 4;

// How the pool holds keys and values.
enum class KvType { bf16, fp8 };
constexpr size_t element_bytes(KvType type) { return type == KvType::fp8 ? 1 : 2; }

// The heads of global layers, where they differ from those of the model's other layers.
struct GlobalHeads {
  int kv_heads = 0;  // 0: there are no such layers
  int size = 0;
  int page_layers = 0;
};

struct ExpertShape {
  int count = 0;
  int chosen = 0;  // by each token
  int width = 0;
};

// Gated DeltaNet. A sequence's state is fp32, and runs on from page to page as a pack does: first a matrix of
// key_size by value_size for each value head of each layer, then each layer's last inputs to its convolution.
struct RecurrentShape {
  int layers = 0;
  int key_heads = 0;
  int value_heads = 0;
  int key_size = 0;
  int value_size = 0;

  constexpr int key_width() const { return key_heads * key_size; }
  constexpr int value_width() const { return value_heads * value_size; }
  // Queries, keys and values pass through the convolution.
  constexpr int channels() const { return 2 * key_width() + value_width(); }

  // Where a head's matrix and a layer's latest inputs lie in a request's state, counted in floats.
  constexpr size_t matrix_at(int layer, int head) const {
    return (size_t{1} * layer * value_heads + head) * key_size * value_size;
  }
  constexpr size_t history_at(int layer) const {
    return matrix_at(layers, 0) + size_t{1} * layer * (kConvolutionTaps - 1) * channels();
  }
  constexpr size_t state_bytes() const { return history_at(layers) * sizeof(float); }
};

// Widths and the sizes of heads are multiples of 32.
struct ModelShape {
  int layers = 0;
  int hidden = 0;
  int intermediate = 0;  // of the widest MLP
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int vocab = 0;
  int sites = 0;
  int page_layers = 0;  // whose KV one page holds; 0: all
  GlobalHeads global;
  ExpertShape experts;
  RecurrentShape recurrent;
  int layer_input = 0;  // the width of each layer's own embedding, if it has one

  int layers_in_page() const { return page_layers > 0 ? page_layers : layers; }

  // As the layers with global heads see it.
  ModelShape with_global_heads() const {
    ModelShape shape = *this;
    shape.kv_heads = global.kv_heads;
    shape.head_size = global.size;
    shape.page_layers = global.page_layers;
    return shape;
  }

  // The widest input that any linear layer has.
  int most_inputs() const {
    return std::max({hidden, intermediate, heads * std::max(head_size, global.size), experts.width,
                     recurrent.value_width(), layer_input});
  }
};

}  // namespace troupe::kernels
