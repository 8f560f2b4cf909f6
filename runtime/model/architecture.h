#pragma once

// What the one decoder needs to know of a model, worked out from config.json alone.

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/backend.h"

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
  bool transposed = false;                            // files hold [columns, rows], as for GPT-2's Conv1D
  kernels::Packing packing = kernels::Packing::none;  // on the device
  // If not empty, the kernels' output i is the module's output row_order[i].
  std::vector<int> row_order;
};

struct RopeTable {
  std::vector<float> frequencies;
  std::vector<float> long_frequencies;  // LongRoPE's; otherwise the same
  float scale = 1;
  float query_growth = 0;  // as in kernels::Rope
  int growth_period = 1;
};

// Sites of one layer. The projections in a list are fused into one matrix.
struct LayerSites {
  std::optional<int> attention_norm;
  std::vector<int> qkv;
  std::optional<int> query_norm;
  std::optional<int> key_norm;
  int attention_out = 0;
  std::optional<int> post_attention_norm;
  std::optional<int> mlp_norm;
  std::vector<int> mlp_in;  // gate and up, or one ungated projection
  int mlp_out = 0;
  std::optional<int> post_mlp_norm;
  int window = 0;
  std::optional<RopeTable> rope;
  int cache_group = 0;
  int place_in_page = 0;
};

struct Architecture {
  std::string family;  // config.json's model_type
  kernels::ModelShape shape;
  int max_context = 0;
  // A sequence longer than this uses the long frequencies at every position. 0: never.
  int long_rope_after = 0;
  std::vector<int> cache_windows = {0};  // of each cache group; 0: its layers see everything

  kernels::Packing packing = kernels::Packing::none;  // of the modules that have one
  bool stored_packed = false;                         // the files are quantised already

  std::vector<Module> modules;
  int embedding = 0;
  std::optional<int> positions;
  std::vector<LayerSites> layers;
  int final_norm = 0;
  int head = 0;
  bool tied_head = false;

  kernels::NormKind norm_kind = kernels::NormKind::rms;
  float norm_epsilon = 0;
  float norm_offset = 0;  // added to a norm's stored weight: 1 for Gemma
  kernels::Activation activation = kernels::Activation::silu;
  float embedding_scale = 1;
  float attention_scale = 1;
  float attention_soft_cap = 0;
  float logit_soft_cap = 0;
  float logit_scale = 1;
  bool joint_head_norms = false;
  std::vector<std::string_view> image_modules;  // how the paths begin that only images pass through

  std::optional<int> find_site(std::string_view path) const;
};

// Reads the folder's config.json. Refuses, by name, a family or a setting that Troupe can't honour.
// `at_load` quantises the layers' projections as they are read.
Architecture read_architecture(const std::filesystem::path& folder,
                               kernels::Packing at_load = kernels::Packing::none);

// Packs the layers' projections, but for those whose path has one of `left_out` as a run of its segments.
void pack_projections(Architecture& model, kernels::Packing packing,
                      const std::vector<std::string>& left_out = {});

// "none", "nf4" or "fp8". Parsing also takes other servers' names for them, and refuses the rest.
std::string_view name_of(kernels::Packing packing);
kernels::Packing parse_packing(std::string_view name);

}  // namespace troupe
