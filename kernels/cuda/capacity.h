#pragma once

// The sizes of all that the back end allocates. kernels/cuda_footprint.cpp works them out, with no toolkit.

#include "kernels/backend.h"
#include "kernels/cuda/views.h"

namespace troupe::kernels::cuda {

// Batches are padded to a few sizes, which bounds the number of graphs and of cuBLASLt's recipes.
constexpr int padded_rows(int rows) {
  if (rows <= 2) return rows;
  return round_up(rows, rows <= 4 ? 4 : rows <= 128 ? 8 : rows <= 256 ? 16 : 32);
}

inline constexpr size_t kMatmulWorkspaceBytes = size_t{32} << 20;  // as cuBLAS's manual recommends
inline constexpr int kStepTables = 23;
inline constexpr size_t kStepTableBytes = size_t{1} << 19;  // each table's first size
// Splitting a step's decodes by keys makes at most this many more chunks than there are slices.
inline constexpr int kMaxExtraChunks = 64;
// Packed weights are widened in slabs of a multiple of this many outputs, which keeps `out` aligned.
inline constexpr int kSlabOutputs = 128;

struct Capacity {
  explicit Capacity(const BackendOptions& options);

  size_t page_bytes() const { return page_elements * element_bytes(kv_type); }
  // The elements of so many rows of padded query heads.
  size_t head_elements(int count) const {
    return size_t{1} * count * layout.heads * std::max(layout.padded_size, global_layout.padded_size);
  }
  bool pads_heads() const {
    return layout.size != layout.padded_size || global_layout.size != global_layout.padded_size;
  }
  // The sizes of a step's three arrays of results, each with room for its transfer to be rounded up.
  size_t result_bytes() const { return (sample_rows + 2) * sizeof(Choosing); }
  size_t top_bytes() const { return (sample_rows + 1) * sizeof(TokenLogprob) * kMaxTopLogprobs; }
  size_t value_bytes() const { return (sample_rows + 1) * sizeof(float) * std::max(hidden, kMaxLabels); }
  // The most pairs in a step. A pair is a row and one of the experts that it chose.
  size_t pairs() const { return size_t{1} * rows * experts.chosen; }

  HeadLayout layout;
  HeadLayout global_layout{};
  ExpertShape experts;
  RecurrentShape recurrent;
  int hidden;
  int sites;
  int rows;
  int slices;
  int sample_rows;
  int partials;
  KvType kv_type;
  uint32_t page_elements;
  int base_logits;  // in a row
  int most_logits;
  int sums_per_rank;  // the most that one row needs in the scratch: parts times splits
  int scratch_floats;
  // The table of updates gets its largest size at once. Shards may fill it differently, so growing it would
  // make only some of them record their graphs again.
  size_t update_bytes;
  size_t widened_elements = 0;  // 0: no matrix is packed
  size_t reordered_elements = 0;
};

}  // namespace troupe::kernels::cuda
