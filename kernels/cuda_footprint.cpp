#include <algorithm>
#include <numeric>

#include "kernels/cuda/capacity.h"
#include "kernels/footprint.h"

namespace troupe::kernels {

cuda::Capacity::Capacity(const BackendOptions& options) {
  const ModelShape& model = options.shape;
  layout = {model.heads, model.kv_heads, model.head_size, padded_head_size(model.head_size)};
  hidden = model.hidden;
  sites = model.sites;
  rows = padded_rows(options.limits.tokens);
  slices = padded_rows(std::max(options.limits.slices, options.limits.samples));  // a draft's rows are slices
  sample_rows = padded_rows(std::max(1, options.limits.samples));
  partials = slices + kMaxExtraChunks;
  kv_type = options.kv_type;
  page_elements = 2 * model.layers_in_page() * model.kv_heads * kPageTokens * layout.padded_size;
  if (const GlobalHeads& global = model.global; global.kv_heads > 0) {
    global_layout = {model.heads, global.kv_heads, global.size, padded_head_size(global.size)};
    page_elements = std::max<uint32_t>(
        page_elements, 2 * global.page_layers * global.kv_heads * kPageTokens * global_layout.padded_size);
  }
  experts = model.experts;
  recurrent = model.recurrent;
  base_logits = round_up(model.vocab, kTileWidth);
  most_logits = base_logits + kMaxAddedTokens;

  constexpr int64_t kRankOfOneWave = 64;  // in a full step
  const int most_inputs = model.most_inputs();
  sums_per_rank = kMaxParts * ceil_div(most_inputs, kShrinkInputs);
  scratch_floats =
      static_cast<int>(std::clamp<int64_t>(kRankOfOneWave * rows * sums_per_rank, 1 << 16, 1 << 25));
  constexpr int kRankOfOneToken = 16384;  // however small the steps
  scratch_floats = std::max(scratch_floats, kRankOfOneToken * sums_per_rank);
  update_bytes = sizeof(LowRank) * padded_rows(options.limits.slices) * std::max(1, sites);

  if (options.packed_inputs == 0) return;
  const size_t largest_matrix = size_t{2} * model.most_inputs() * model.hidden;  // about
  widened_elements =
      std::max(std::min(largest_matrix, size_t{1} << 27), size_t{kSlabOutputs} * options.packed_inputs);
  if (options.reorders_inputs) reordered_elements = std::max<size_t>(rows, pairs()) * options.packed_inputs;
}

Footprint cuda_footprint(const BackendOptions& options, std::span<const int> widths) {
  const cuda::Capacity capacity(options);
  const cuda::HeadLayout& layout = capacity.layout;
  const size_t samples = capacity.sample_rows;
  const size_t delta_width = widths.empty() ? 0 : std::ranges::max(widths);
  const size_t halves = capacity.rows * std::accumulate(widths.begin(), widths.end(), delta_width) +
                        capacity.head_elements(capacity.rows) * (capacity.pads_heads() ? 2 : 1) +
                        capacity.head_elements(capacity.partials) + samples * capacity.hidden +
                        capacity.widened_elements + capacity.reordered_elements +
                        capacity.pairs() * (3 * capacity.experts.width + capacity.hidden);
  const size_t floats = samples * capacity.most_logits + (capacity.partials + capacity.rows) * layout.heads +
                        2 * capacity.rows + capacity.scratch_floats +
                        (capacity.widened_elements > 0 ? cuda::kPartialSums : 0);
  const size_t others = capacity.result_bytes() + capacity.top_bytes() + capacity.value_bytes() +
                        cuda::kMatmulWorkspaceBytes + (cuda::kStepTables - 1) * cuda::kStepTableBytes +
                        capacity.update_bytes + capacity.pairs() * sizeof(cuda::Choice) +
                        capacity.experts.count * (capacity.rows + 1) * sizeof(int);

  // Estimates, never measured: the context and the libraries' kernels, the graphs, NCCL's buffers.
  const size_t driver_mebibytes = 768 + 4 * options.shape.layers + (options.shard.count > 1 ? 768 : 0);
  return {.page_bytes = capacity.page_bytes(),
          .workspace_bytes = halves * sizeof(Bf16) + floats * sizeof(float) + others,
          .graph_bytes = driver_mebibytes << 20};
}

}  // namespace troupe::kernels
