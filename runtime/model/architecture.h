#pragma once

// What the one decoder needs to know of a model, worked out from its settings. It needs no weights.

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/backend.h"
#include "runtime/model/weight_format.h"

namespace troupe {

enum class ModuleKind { embedding, positions, norm, linear, head };

// A module of the transformers model. Its index in Architecture::modules is its site.
struct Module {
  std::string path;  // as PEFT names it, such as "model.layers.0.self_attn.q_proj"
  ModuleKind kind = ModuleKind::linear;
  int rows = 0;     // a linear layer's outputs, a table's entries, a norm's width
  int columns = 0;  // a linear layer's inputs, a table's width; 1 for a norm
  int layer = -1;
  bool has_bias = false;
  bool transposed = false;  // files hold [columns, rows], as for GPT-2's Conv1D
  WeightFormat format;      // if it is quantised, in the files or at load
  bool packed = false;      // it may stay quantised on the device
  // If not empty, the kernels' output i is the module's output row_order[i].
  std::vector<int> row_order;
  int experts = 0;  // if not 0, it stands for so many matrices of this size
  // A router or the like. It is never kept quantised, and some trainers leave it out of "all-linear".
  bool narrow = false;
  float norm_offset = 0;  // added to a norm's stored weight: 1 for Gemma
  std::string old_path;   // in transformers 4, where that differs

  int matrix_count() const { return experts > 0 ? experts : 1; }
};

// A tensor of the base that no adapter changes.
struct Parameter {
  std::string key;
  std::vector<int64_t> shape;
  float typical = 1;  // for random weights
};

struct RopeTable {
  std::vector<float> frequencies;
  std::vector<float> long_frequencies;  // LongRoPE's; otherwise the same
  float scale = 1;
  float query_growth = 0;  // as in kernels::Rope
  int growth_period = 1;
};

// These hold sites, and indices into Architecture::parameters where they say so. The projections in a list
// are fused into one matrix.

struct AttentionSites {
  std::vector<int> qkv;
  std::optional<int> query_norm;
  std::optional<int> key_norm;
  int out = 0;
  std::optional<int> sinks;  // a parameter
  int window = 0;
  std::optional<RopeTable> rope;
  bool global_heads = false;
  kernels::KvSource kv_source = kernels::KvSource::projections;
  int kv_layer = 0;  // whose KV it reads
  int cache_group = 0;
  int place_in_page = 0;
};

struct RecurrenceSites {
  std::vector<int> in;     // queries, keys, values and gates
  std::vector<int> rates;  // b and a
  int norm = 0;
  int out = 0;
  // These index Architecture::parameters, and are no sites.
  int convolution = 0;
  int log_decay = 0;
  int step_bias = 0;
};

struct MlpSites {
  std::vector<int> in;  // gate and up, or one ungated projection
  int out = 0;
};

// Gemma 4's experts run beside its MLP. They read the residual through norms of their own, and both results
// are normed before they are added.
struct BesideMlp {
  int mlp_norm = 0;
  int in_norm = 0;
  int out_norm = 0;
  // These index Architecture::parameters, and are no sites.
  int router_scale = 0;
  int expert_scales = 0;
};

struct ExpertSites {
  std::vector<int> router;  // then the shared expert's gate, if the layer's MLP is one
  int gate = 0;
  int up = 0;
  int down = 0;
  std::optional<BesideMlp> beside_mlp;
  std::string path;  // of the module that holds them
  // The keys of the fused tensors in transformers 4, where those differ.
  std::string old_gate_and_up;
  std::string old_down;
  bool interleaved = false;  // fused tensors alternate between the gate's outputs and up's
};

// Gemma 4's second embedding has a part for each layer.
struct LayerInputSites {
  int gate = 0;
  int out = 0;
  int norm = 0;
};

struct LayerEmbeddingSites {
  int table = 0;
  int projection = 0;
  int norm = 0;
};

// The mixer is attention or a recurrence. The feed-forward is an MLP, experts or both.
struct LayerSites {
  std::optional<int> mixer_norm;
  std::optional<AttentionSites> attention;
  std::optional<RecurrenceSites> recurrence;
  std::optional<int> post_mixer_norm;
  std::optional<int> mlp_norm;
  std::optional<MlpSites> mlp;
  std::optional<ExpertSites> experts;
  std::optional<int> post_mlp_norm;
  std::optional<LayerInputSites> input;
  std::optional<int> scalar;  // a parameter that multiplies the residual

  // Each list of projections that makes a matrix.
  std::vector<std::vector<int>> matrices() const;
};

struct Architecture {
  std::string family;  // config.json's model_type
  kernels::ModelShape shape;
  int max_context = 0;
  // A sequence longer than this uses the long frequencies at every position. 0: never.
  int long_rope_after = 0;
  std::vector<int> cache_windows = {0};  // of each cache group; 0: its layers see everything

  Quantisation quantisation = Quantisation::none;
  bool stored_packed = false;  // the files are quantised already

  std::vector<Module> modules;
  std::vector<Parameter> parameters;
  int embedding = 0;
  std::optional<int> positions;
  std::optional<LayerEmbeddingSites> layer_embedding;
  std::vector<LayerSites> layers;
  int final_norm = 0;
  int head = 0;
  bool tied_head = false;

  kernels::NormKind norm_kind = kernels::NormKind::rms;
  float norm_epsilon = 0;
  kernels::Activation activation = kernels::Activation::silu;
  float embedding_scale = 1;
  float attention_scale = 1;
  float attention_soft_cap = 0;
  float logit_soft_cap = 0;
  float logit_scale = 1;
  bool joint_head_norms = false;
  bool gated_attention = false;
  bool normed_values = false;
  // As in kernels::Experts.
  bool softmax_over_all = false;
  float expert_limit = 0;
  float expert_sharpness = 1;
  // Prefixes of the paths, within the body, of modules that no text passes through: images, sounds, drafting.
  std::vector<std::string> unused_modules;

  bool is_unused(std::string_view path) const;
};

// Reads the folder's config.json. Refuses, by name, a family or a setting that Troupe can't honour.
// `wanted` quantises a plain model as it is read, and otherwise must be what the files hold.
Architecture read_architecture(const std::filesystem::path& folder, Quantisation wanted = Quantisation::none);

void quantise_at_load(Architecture& model, Quantisation wanted);
// Gives all of the layers' projections and experts one packing. Only NF4 and FP8 can be made from a
// checkpoint; the others need random weights.
void pack_projections(Architecture& model, kernels::Packing packing);

}  // namespace troupe
