#pragma once

// Turns a plan into the arrays that kernels read. It touches no device.

#include <array>
#include <vector>

#include "kernels/cuda/capacity.h"

namespace troupe::kernels::cuda {

// All that a step's launches depend on. It names no adapter, no rank and no length.
struct StepShape {
  int rows = 0;
  int sample_rows = 0;
  int logit_stride = 0;
  int slices = 0;
  int decode_blocks = 0;
  int prefill_blocks = 0;
  int global_decode_blocks = 0;
  int global_prefill_blocks = 0;
  bool split_keys = false;
  bool adapters = false;
  bool head_rows = false;
  bool masked = false;  // sampling waits for apply_masks, outside the graph
  // Tiles are taken in as many waves as the scratch demands: more than one only for very high ranks.
  int waves = 0;
  int head_waves = 0;

  bool recordable() const { return prefill_blocks == 0 && waves <= 1 && head_waves <= 1; }
  auto operator<=>(const StepShape&) const = default;
};

enum TileUse { kShrink, kExpand, kHeadShrink, kHeadExpand, kHeadRows, kTileUses };

// The lists of tiles for one use, one for each wave. The first begins at 0, where a graph expects it.
struct TileLists {
  struct Wave {
    int first;
    int expected;  // as in TileList
  };

  std::vector<LoraTile> tiles;
  std::vector<Wave> waves;
};

struct StepTables {
  StepTables(const StepPlan& plan, const Capacity& capacity, int multiprocessors);

  StepShape shape;
  bool has_pending_tokens = false;
  std::vector<TokenInfo> tokens;
  std::vector<SampleInfo> samples;
  std::vector<PooledInfo> pooled;
  std::vector<uint8_t> site_flags;

  std::array<TileLists, kTileUses> lists;
  // As in LowRankTable.
  std::vector<LowRank> updates;
  std::vector<int> first_update;
  size_t most_update_bytes;
  int highest_rank = 0;

  // As in SliceArrays and AttentionWork. The decodes' blocks come first, and those for global heads last.
  std::vector<int> first_token;
  // `slices` begins with the plan's own, for recurrent layers. Then it and `first_page` have a run for each
  // cache group, in which positions count from the sequence's first listed page.
  std::vector<SequenceSlice> slices;
  std::vector<int> first_page;
  std::vector<PageId> later_kv_pages;  // each row's, for each group after the first
  std::vector<int> first_partial;
  int chunk_tokens = 0;
  std::vector<int> work_slice;
  std::vector<int> work_tile;
  std::vector<int> work_chunk;
  std::vector<uint8_t> work_valid;
};

}  // namespace troupe::kernels::cuda
