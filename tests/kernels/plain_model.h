#pragma once

// Small random models and adapters as row-major floats, which owe nothing to any back end's layout.

#include <cstdint>
#include <vector>

#include "kernels/backend.h"
#include "kernels/pack_writer.h"

namespace troupe::kernels::conformance {

struct Table {
  int rows = 0;
  int columns = 0;
  std::vector<float> values;  // each is exactly a bf16, or a packed weight

  const float* operator[](size_t row) const { return values.data() + row * columns; }
};

// Sizes are odd multiples of what a back end may assume.
struct ModelSpec {
  int layers = 2;
  int hidden = 96;
  int intermediate = 160;
  int heads = 3;
  int kv_heads = 1;
  int head_size = 32;
  int vocab = 203;
  NormKind norm = NormKind::rms;
  Activation activation = Activation::silu;
  bool gated = true;
  bool biases = false;
  bool head_norms = false;
  bool post_norms = false;
  bool learned_positions = false;  // in place of the rotation
  int unrotated = 0;               // elements at the end of a head
  float rope_scale = 1;
  float embedding_scale = 1;
  int window = 0;  // of the first layer
  float attention_cap = 0;
  float logit_cap = 0;
  Packing packing;         // of the linear layers
  bool reordered = false;  // their inputs, which are also padded
  KvType kv_type = KvType::bf16;
  bool kv_scales = false;
  bool bare = false;  // only the embedding and the head
};

inline constexpr int kPositions = 320;
inline constexpr float kEpsilon = 1e-5F;

enum Site : int { kEmbeddingSite, kPositionsSite, kFinalNormSite, kHeadSite, kFirstLayerSite };
enum class InLayer { norm, q, k, v, q_norm, k_norm, o, post_norm, mlp_norm, gate, up, down, count };

constexpr int site_of(int layer, InLayer module) {
  return kFirstLayerSite + layer * static_cast<int>(InLayer::count) + static_cast<int>(module);
}

enum class Role { embedding, norm, linear, head };

struct PlainModule {
  Role role = Role::linear;
  Table weight;  // a norm's is one row
  std::vector<float> bias;
  std::optional<PackedRows> packed;
  std::vector<int32_t> input_order;
};

struct PlainModel {
  explicit PlainModel(const ModelSpec& spec);

  std::vector<float> frequencies(bool long_rope) const;
  float attention_scale() const;
  float kv_scale(int kv_head, bool values) const;

  ModelSpec spec;
  std::vector<PlainModule> modules;  // by site
};

// As SiteChange. What is absent is empty.
struct PlainChange {
  Table down;
  Table up;
  float scale = 0;
  std::vector<float> gain;
  std::vector<float> shift;
  std::vector<int32_t> row_ids;
  Table rows;
};

struct AdapterSpec {
  int rank = 0;         // on the linear layers
  int every = 1;        // only one in so many of them
  int table_rank = 0;   // on the embeddings and the head
  bool gains = false;   // wherever there is a low-rank update
  bool shifts = false;  // on the linear layers and the head
  bool norms = false;
  int replace_every = 0;  // one in so many rows of the embedding and the head
  int added_tokens = 0;   // may be negative
};

struct PlainAdapter {
  PlainAdapter(const PlainModel& model, const AdapterSpec& spec, uint64_t seed);

  PackWriter pack() const;

  int vocab;
  std::vector<PlainChange> changes;  // by site
};

// Each kind of code and of scale, and each size of group.
std::vector<Packing> every_packing();

std::vector<TokenId> random_tokens(int count, int vocab, uint64_t seed);
Table random_table(int rows, int columns, float deviation, uint64_t seed);

}  // namespace troupe::kernels::conformance
