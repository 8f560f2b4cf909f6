#pragma once

// The operands of a back end's operations. Resources are opaque: each back end chooses their type and layout.

#include <memory>
#include <optional>
#include <vector>

namespace troupe::kernels {

struct Resource {
  Resource() = default;
  virtual ~Resource() = default;
  Resource(const Resource&) = delete;
  Resource& operator=(const Resource&) = delete;
};

struct Matrix : Resource {};       // bf16 [outputs, inputs]
struct Vector : Resource {};       // fp32
struct Activations : Resource {};  // a row for each token of a step

// A site is a module that an adapter can change: an index into PackDirectory::sites.
inline constexpr int kNoSite = -1;

struct Embedding {
  std::shared_ptr<const Matrix> table;  // shared with a tied head
  int site = 0;
  float scale = 1;  // applied last
  // A shard's table, and its adapters' `up`, gain and rows, give only some of a row's columns, from this one
  // on. The others become zero.
  int first_column = 0;
};

enum class NormKind { rms, layer };

struct Norm {
  NormKind kind = NormKind::rms;
  std::shared_ptr<const Vector> weight;  // null: rows pass unchanged
  std::shared_ptr<const Vector> bias;    // may be null
  float epsilon = 0;
  int site = 0;
  float residual_scale = 1;  // for add_norm
};

// Some outputs of a fused matrix, such as k among q, k and v. Rows of zeros make them a multiple of 32.
struct LinearPart {
  int site = 0;
  int first_output = 0;
  int outputs = 0;
};

struct Linear {
  std::shared_ptr<const Matrix> weight;
  std::shared_ptr<const Vector> bias;  // may be null
  std::vector<LinearPart> parts;       // one to three, covering the outputs in order
};

// Rotates elements i and i + size / 2 of a head by position * frequency i, and multiplies both by `scale`.
struct Rope {
  int size = 0;  // the head's elements from here on pass unchanged
  std::shared_ptr<const Vector> frequencies;
  std::shared_ptr<const Vector> long_frequencies;  // for slices with long_rope; never null
  float scale = 1;
  // Queries are also multiplied by 1 + query_growth * ln(1 + floor(position / growth_period)).
  float query_growth = 0;
  int growth_period = 1;
};

// Where a shard's queries and keys begin among those of the whole model.
struct HeadColumns {
  int first_query = 0;
  int first_key = 0;
};

enum class KvSource {
  projections,
  key_projection,  // a row has no value heads: they are the key heads, before their norm
  earlier_layer,   // a row has neither, and that layer has written them to this one's place
};

struct Attention {
  int layer = 0;                   // among those whose KV shares a page
  std::optional<Norm> query_norm;  // RMS over each head, before the rotation
  std::optional<Norm> key_norm;
  std::optional<Rope> rope;
  float scale = 1;     // of the scores
  float soft_cap = 0;  // if not 0, a scaled score s becomes cap * tanh(s / cap)
  int window = 0;      // if not 0, a token sees this many, itself included
  int cache_group = 0;
  std::optional<HeadColumns> joint_norms;  // if set, each of the two norms spans all heads, of all shards
  std::optional<Norm> value_norm;
  KvSource kv_source = KvSource::projections;
  bool global_heads = false;  // ModelShape::global describes its heads
  bool gated = false;         // each element of the result is multiplied by the sigmoid of its gate
  // If not null, each head has a score that counts in its softmax and has no value.
  std::shared_ptr<const Vector> sinks;
  // If not null, a cache in FP8 holds each KV head's keys and values divided by these: first all the keys'.
  std::shared_ptr<const Vector> kv_scales;
};

// Gated DeltaNet. After the convolution and SiLU, queries and keys get length 1. For each token and value
// head,
//   S *= exp(decay * softplus(a + step_bias));  S += k * sigmoid(b) * (v - k'S);  y = q'S / sqrt(key_size)
// and the result is norm(y) * silu(gate).
struct Recurrence {
  int layer = 0;                              // among the recurrent ones
  std::shared_ptr<const Vector> convolution;  // [kConvolutionTaps, channels], the oldest input's tap first
  std::shared_ptr<const Vector> decay;        // negative
  std::shared_ptr<const Vector> step_bias;
  Norm norm;
  // The columns of the rates at which the heads' a and b begin.
  int first_a = 0;
  int first_b = 0;
};

enum class Activation { silu, gelu, gelu_tanh };

// Each expert is a gated MLP. A matrix and its bias hold one expert's outputs after another's, and the parts
// describe one expert's.
struct Experts {
  Linear gate_and_up;
  Linear down;
  Activation activation = Activation::silu;
  // If not 0, this takes the activation's place: with the gate at most `limit`, and `up` within it either
  // way, (up + 1) * gate * sigmoid(sharpness * gate).
  float limit = 0;
  float sharpness = 1;
  bool softmax_over_all = false;         // otherwise over the chosen ones
  std::shared_ptr<const Vector> scales;  // of each expert's weight; may be null
  // If set, `out` holds a shared expert's result, which the sigmoid of this column of the scores weighs.
  std::optional<int> shared_gate;
};

// Gemma 4 has a second embedding, of which each layer takes its own columns: see Backend::gate_layer_input.
struct LayerInput {
  Activation activation = Activation::silu;
  Norm norm;
  int first_column = 0;
};

struct Head {
  Linear linear;  // of one part
  float soft_cap = 0;
  int first_input = 0;  // a shard's matrix, and its adapters' `down` and rows, read the columns from here on
  float scale = 1;      // of the logits, with their adapter's changes and before the soft cap
};

}  // namespace troupe::kernels
