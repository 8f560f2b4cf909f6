#pragma once

// A model family, as data for the one decoder. docs/models.md says how to add one.

#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/layers.h"

namespace troupe {

// Module paths as transformers names them; the defaults are Llama's. An empty one doesn't exist.
struct ModelNames {
  std::string_view body = "model";  // what the head sits on; some files leave it out of their keys
  std::string_view embedding = "embed_tokens";
  std::string_view positions;  // a learnt table in place of RoPE
  std::string_view layers = "layers";
  std::string_view final_norm = "norm";
  std::string_view head = "lm_head";
};

struct LayerNames {
  std::string_view attention_norm = "input_layernorm";
  // Three projections, or one that is fused.
  std::vector<std::string_view> qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
  std::string_view query_norm;
  std::string_view key_norm;
  std::string_view attention_out = "self_attn.o_proj";
  std::string_view post_attention_norm;
  std::string_view mlp_norm = "post_attention_layernorm";
  // Gate and up, or one that is fused or has no gate.
  std::vector<std::string_view> mlp_in = {"mlp.gate_proj", "mlp.up_proj"};
  std::string_view mlp_out = "mlp.down_proj";
  std::string_view post_mlp_norm;
};

// A layer's experts. Their fused tensors are `gate_up_proj` and `down_proj`.
struct ExpertRule {
  std::string_view router;  // empty: the family has none
  std::string_view experts = "mlp.experts";
  std::string_view shared;  // an MLP that every token passes through, with a gate named after it
  // The name that transformers 4 gave the router.
  std::string_view old_router;
  std::string_view old_gate_and_up;
  std::string_view old_down;
  bool dense_layers = false;  // mlp_only_layers, decoder_sparse_step and norm_topk_prob apply
  bool clamped = false;       // gpt-oss's: biased, transposed and interleaved, with swiglu_limit
  bool beside_mlp = false;    // Gemma 4's, if enable_moe_block is set
};

// Gated DeltaNet, on the layers that layer_types or full_attention_interval say.
enum class RecurrenceRule {
  none,
  apart,    // in_proj_qkv, _z, _b and _a
  grouped,  // in_proj_qkvz and _ba, in which each key head's rows lie together
};

// Whether projections have a bias: as a field of the config says, or else `fallback`.
struct BiasRule {
  std::string_view field;
  bool fallback = false;
};

// Which layers see only `sliding_window` tokens.
enum class WindowRule {
  none,
  all_layers,
  upper_layers,  // by layer_types, or with use_sliding_window from max_window_layers on
  pattern,       // by layer_types, or all but every sliding_window_pattern-th
};

struct Family {
  std::string_view model_type;
  ModelNames model;
  LayerNames layer;

  ExpertRule experts;
  RecurrenceRule recurrence = RecurrenceRule::none;

  // The model_type of the multimodal model whose `text_config` this family can be.
  std::string_view wrapper;
  // As in Architecture.
  std::vector<std::string> unused_modules;

  // The family's own names for fields of the config, each with Llama's.
  std::vector<std::pair<std::string_view, std::string_view>> renamed;
  // JSON, in Llama's names: what transformers assumes of absent fields, where it assumes otherwise of Llama.
  std::string_view defaults = "{}";
  // JSON: fields that Troupe can honour only at these values.
  std::string_view required = "{}";
  // Values that mean something else in this family, as activation or RoPE type.
  std::vector<std::pair<std::string_view, std::string_view>> synonyms;

  BiasRule qkv_bias;
  BiasRule attention_out_bias;
  BiasRule mlp_bias;
  WindowRule windows = WindowRule::none;
  kernels::NormKind norm = kernels::NormKind::rms;
  bool gated_mlp = true;
  bool intermediate_counts_both = false;  // intermediate_size is the gate's and up's sum
  bool transposed = false;                // projections are Conv1D
  bool grouped_qkv = false;               // each KV head's queries, key and value lie together
  bool partial_rope = false;              // partial_rotary_factor applies
  bool local_rope = false;                // window layers have a RoPE of their own
  bool offset_norms = false;              // they multiply by 1 + weight
  bool scaled_embeddings = false;         // by the root of their width
  bool query_scalar = false;              // query_pre_attn_scalar and final_logit_softcapping apply
  bool attention_soft_cap = false;        // attn_logit_softcapping applies
  bool joint_head_norms = false;          // the query norm spans all heads, and so does the key norm
  bool rope_gaps = false;                 // no_rope_layers applies
  bool query_growth = false;              // llama_4_scaling_beta applies
  bool multipliers = false;               // Granite's, of embeddings, scores, branches and logits
  bool sinks = false;
  bool gated_attention = false;  // q_proj holds each head's gate after its query
  // Gemma 4's: global heads, shared KV, normed values, unscaled scores, an input and a scalar for each layer.
  bool varied_layers = false;

  std::string_view meaning_of(std::string_view value) const;
};

std::span<const Family> families();

}  // namespace troupe
