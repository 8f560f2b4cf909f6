#pragma once

// Every kernel, as its arguments and a function that queues it.

#include <cuda_runtime.h>

#include "kernels/cuda/views.h"

namespace troupe::kernels::cuda {

// transfer.cu

inline constexpr int kMaxTransfers = 24;
inline constexpr int kTransferAlignment = 16;

// Copies by kernel, to or from pinned memory: on a copy engine a step would queue behind adapters.
struct TransferArgs {
  struct Range {
    const std::byte* from;
    std::byte* to;
    size_t bytes;  // rounded up to kTransferAlignment
  };
  Range ranges[kMaxTransfers];
  int count;
};
void transfer(const TransferArgs& args, cudaStream_t stream);

inline constexpr int kChecksumThreads = 8192;

// Adds the words' checksums (direct_pages.h) to the sums, of which there is one for each thread.
struct ChecksumArgs {
  const uint64_t* words;
  size_t count;
  uint64_t first_index;
  uint64_t* sums;
};
void add_checksums(const ChecksumArgs& args, cudaStream_t stream);

struct ResolveArgs {
  TokenInfo* tokens;
  int count;
  const Choosing* previous;
};
void resolve_pending_tokens(const ResolveArgs& args, cudaStream_t stream);

struct GatherArgs {
  const Bf16* from;
  int from_stride;
  const SampleInfo* samples;  // whose tokens are the rows to take; null: every row
  Bf16* to;
  int width;
  int rows;
};
void gather_rows(const GatherArgs& args, cudaStream_t stream);

// rowwise.cu

struct EmbedArgs {
  StepView step;
  const Bf16* table;
  int entries;
  int width;
  int first_column;  // of `out`, whose other columns the table lacks
  int out_width;
  int site;
  float scale;
  bool positions;  // add the position's entry to `out`, in place of writing the token's
  Bf16* out;
};
void embed_rows(const EmbedArgs& args, int rows, cudaStream_t stream);

inline constexpr int kMaxNormWidth = 16384;

struct NormArgs {
  StepView step;
  RowSource in;
  Bf16* residual;  // may be null
  NormView norm;
  Bf16* out;
  float residual_scale;
};
void norm_rows(const NormArgs& args, int rows, cudaStream_t stream);

struct ActivateArgs {
  StepView step;
  RowSource in;
  Activation function;
  Bf16* out;
  int width;
  bool skip_lora_tiles;  // expand_and_activate writes those rows
};
void activate_rows(const ActivateArgs& args, int rows, cudaStream_t stream);

struct FinishArgs {
  StepView step;
  RowSource in;
  Bf16* out;
};
void finish_rows(const FinishArgs& args, int rows, cudaStream_t stream);

// As Backend::gate_layer_input. `projected` and `embedded` begin at the layer's columns.
struct LayerInputArgs {
  StepView step;
  RowSource gates;
  Activation function;
  NormView norm;
  const Bf16* projected;
  const Bf16* embedded;
  int stride;
  Bf16* out;
};
void gate_layer_input_rows(const LayerInputArgs& args, int rows, cudaStream_t stream);

// lora.cu

struct LoraArgs {
  StepView step;
  LowRankTable table;
  TileList list;
  Parts parts;
  const Bf16* in;
  int inputs;
  float* scratch;
  int max_blocks;
};
void shrink(const LoraArgs& args, cudaStream_t stream);
// Writes the tiles' rows of `delta`, in the parts whose site has kLowRank.
void expand(const LoraArgs& args, Bf16* delta, int width, cudaStream_t stream);
void expand_into_logits(const LoraArgs& args, float* logits, int stride, cudaStream_t stream);
// Overwrites the logits of the head's rows that adapters replace or add.
void multiply_replaced_rows(const LoraArgs& args, float* logits, int stride, cudaStream_t stream);

// gated.cu

// For a gated activation whose halves each lie within one part, and ranks up to kMostGatedRank.
void expand_and_activate(const LoraArgs& args, const ActivateArgs& activation, cudaStream_t stream);

// heads.cu

// Writes for each row the mean squares of its queries and of its keys, times `share`.
struct MeasureArgs {
  StepView step;
  RowSource qkv;
  HeadLayout layout;
  float share;
  float* mean_squares;
};
void measure_heads(const MeasureArgs& args, int rows, cudaStream_t stream);

// Norms and rotates the heads, writes the queries to `queries` and appends keys and values to the pool.
struct AppendArgs {
  StepView step;
  RowSource qkv;
  HeadLayout layout;
  NormView query_norm;
  NormView key_norm;
  NormView value_norm;
  KvSource kv_source;
  int first_column;           // of the queries
  const float* mean_squares;  // of measure_heads, if the norms span all heads; otherwise null
  HeadColumns columns;
  int rope_size;  // 0: no rotation
  const float* frequencies;
  const float* long_frequencies;
  float rope_scale;
  float query_scale;
  float query_growth;
  int growth_period;
  Bf16* queries;
  KvView kv;
  const float* kv_scales;  // may be null; the queries take the keys'
  const PageId* kv_pages;  // of each row; null: as in its TokenInfo
};
void append_heads(const AppendArgs& args, int rows, cudaStream_t stream);

struct MergeArgs {
  SliceArrays slices;
  HeadLayout layout;
  const Bf16* partials;
  const float* log_sums;
  Bf16* out;
  float* row_log_sums;  // may be null
};
void merge_partials(const MergeArgs& args, int slices, cudaStream_t stream);

// Applies sinks, gates and the values' scales to attention's padded result.
struct DampArgs {
  HeadLayout layout;
  const float* sinks;  // may be null
  const float* log_sums;
  const Bf16* gates;  // may be null
  int gate_stride;
  const float* kv_scales;  // may be null
  Bf16* heads;
};
void damp_heads(const DampArgs& args, int rows, cudaStream_t stream);

// paged_attention.cu

// Causal attention on padded heads. If `split`, slices have one token, and each chunk of keys writes its
// result to row first_partial + chunk of `out`. `log_sums` gets the base-2 logarithm of each softmax's sum.
//
// The queries come scaled, so that a query times a key is the base-2 logarithm of the key's weight.
// FlashInfer masks with -50,000 in place of -infinity, and an unscaled product could fall below that.
struct PagedAttentionArgs {
  HeadLayout layout;
  Bf16* queries;
  KvView kv;
  const PageId* pages;
  SliceArrays slices;
  int slice_count;
  AttentionWork work;
  int blocks;
  bool prefill;    // which size of tile the work counts in
  float soft_cap;  // in the scores' units
  int window;
  Bf16* out;
  float* log_sums;  // may be null, unless `split`
  bool split;
};
// Once for each device, outside any capture.
void prepare_paged_attention(int padded_size, KvType type);
void paged_attention(const PagedAttentionArgs& args, cudaStream_t stream);

// experts.cu. A pair is a row and one of its choices, and has the index row * chosen + choice.

struct Routing {
  ExpertShape shape;
  int rows;
  Choice* choices;  // by pair
  int* pairs;       // [expert][rows]: the pairs that chose it, in order
  int* counts;      // of those
};

struct RouteArgs {
  StepView step;
  Routing routing;
  const Bf16* scores;
  int stride;
  bool softmax_over_all;
  const float* scales;  // may be null
};
void route_rows(const RouteArgs& args, cudaStream_t stream);

struct ExpertProductArgs {
  StepView step;
  Routing routing;
  const Bf16* weights;
  const float* bias;  // may be null
  Parts parts;
  int inputs;
  int outputs;  // of one expert
  const Bf16* in;
  int pairs_per_input;  // `chosen` if `in` has the step's rows, and 1 if it has a row for each pair
  Bf16* out;
};
void multiply_experts(const ExpertProductArgs& args, cudaStream_t stream);
// Adds the adapters' low-rank updates to that product.
void update_experts(const ExpertProductArgs& args, cudaStream_t stream);

struct ExpertActivationArgs {
  Routing routing;
  Activation function;
  float limit;
  float sharpness;
  const Bf16* in;
  Bf16* out;
};
void activate_experts(const ExpertActivationArgs& args, cudaStream_t stream);

struct CombineArgs {
  Routing routing;
  const Bf16* results;
  const Bf16* shared_gates;  // may be null
  int gate_stride;
  int width;
  Bf16* out;
};
void combine_experts(const CombineArgs& args, cudaStream_t stream);

// packed.cu

struct PackedProductArgs {
  PackedView weight;
  int outputs;  // of one expert
  const Bf16* in;
  int rows;
  Bf16* out;
  int stride;
  float* partial_sums;  // room for kPartialSums
  int splits = 1;       // set by multiply_packed
  // These are for experts, as in ExpertProductArgs.
  Routing routing{};
  int pairs_per_input = 1;
  const float* bias = nullptr;
};
void multiply_packed(PackedProductArgs args, cudaStream_t stream);
void multiply_packed_experts(const PackedProductArgs& args, cudaStream_t stream);
// Unpacks so many of a matrix's outputs to row-major bf16.
void widen(const PackedView& weight, int first_output, int outputs, Bf16* out, cudaStream_t stream);

// As PackedMatrix::input_order describes. With choices, `out` has a row for each pair.
struct ReorderArgs {
  const int32_t* order;
  const Choice* choices;
  const Bf16* in;
  int width;
  int pairs_per_input;
  int inputs;
  Bf16* out;
};
void reorder_inputs(const ReorderArgs& args, int rows, cudaStream_t stream);

// recurrence.cu

// As Backend::recur.
struct RecurrenceArgs {
  StepView step;
  const SequenceSlice* slices;
  RecurrentShape shape;
  int layer;
  const float* convolution;
  const float* decay;
  const float* step_bias;
  NormView norm;
  const Bf16* projected;
  const Bf16* a;
  const Bf16* b;
  int rate_stride;
  Bf16* convolved;
  Bf16* out;
};
void run_recurrence(const RecurrenceArgs& args, int rows, int slices, cudaStream_t stream);

// sample.cu

struct SampleArgs {
  StepView step;
  const SampleInfo* samples;
  TokenAdjustment* adjustments;  // overwritten
  float* logits;                 // overwritten
  int stride;
  int base_vocab;
  const float* bias;  // may be null
  int site;
  float scale;
  float soft_cap;
  Choosing* results;
  TokenLogprob* top;  // [place, row], so that only the places in use need to travel
  bool finished;      // the bias, the gain and the shift have been applied
  const MaskWord* masks;
};
// Applies only the bias, the gain and the shift, so that a group can sum the logits before sample_rows.
void finish_logits(const SampleArgs& args, int rows, cudaStream_t stream);
void sample_rows(const SampleArgs& args, int rows, cudaStream_t stream);
// After sample_rows, gives the processed rows their log-probabilities.
void score_processed_rows(const SampleArgs& args, int rows, cudaStream_t stream);

// pooling.cu

struct PoolingArgs {
  StepView step;
  const PooledInfo* rows;
  const Bf16* hidden;
  int width;
  int site;  // of the head
  float* values;
};
void pool_rows(const PoolingArgs& args, int rows, cudaStream_t stream);

}  // namespace troupe::kernels::cuda
