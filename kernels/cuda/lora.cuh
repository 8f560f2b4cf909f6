#pragma once

// What the kernels of low-rank updates share. The shrink multiplies by `down`, and the expand by `up`.
//
// The weights are on the 16-wide side of the mma and 8 tokens on the other, so a lone token wastes little.
// The 16 bytes that a lane loads from a pack's tile go into the mma with no shuffle: the order of a sum's
// terms doesn't matter, and the order of the outputs only decides where a lane stores. Loads past a matrix's
// edge are clamped, not skipped, so that a warp has all of them in flight at once.

#include "kernels/cuda/changes.cuh"

namespace troupe::kernels::cuda {

inline constexpr int kLoraWarps = 8;
inline constexpr int kLoraThreads = kLoraWarps * kWarpLanes;
inline constexpr int kMmaRows = 8;
inline constexpr int kRowGroups = kLoraTileRows / kMmaRows;

// The lane's place in the fragments of ptx.cuh.
__device__ __forceinline__ int lane_g() { return lane_index() / 4; }
__device__ __forceinline__ int lane_t() { return lane_index() % 4; }

// An item is the part of a LoraTile's work that one block does. A block takes the same item, blockIdx.x, of
// each of its tiles.
inline dim3 blocks_for(const LoraArgs& args, int items) {
  return dim3(items, std::clamp(args.max_blocks / items, 1, args.list.expected));
}

// The tiles themselves say how many there are, so that a block need not wait to learn that first.
template <class Work>
__device__ __forceinline__ void for_each_tile(const TileList& list, Work work) {
  for (int index = static_cast<int>(blockIdx.y), size = index + 1; index < size; index += gridDim.y) {
    const auto tile = load_whole(list.tiles + index);
    size = tile.list_size;
    if (index < size) work(tile);
  }
}

// The adapters' updates to one part.
class SiteUpdates {
 public:
  __device__ SiteUpdates(const LoraArgs& args, int part)
      : updates_(args.table.updates), first_(args.table.first_of_site[args.parts.of[part].site]) {}

  __device__ bool any() const { return first_ != kNone; }
  __device__ LowRank of(const LoraTile& tile) const {
    return any() ? load_whole(updates_ + first_ + tile.adapter) : LowRank{};
  }

 private:
  const LowRank* updates_;
  int first_;
};

// Turns tiles of the matrix into tiles of the pool. The last is the highest.
template <int N>
__device__ __forceinline__ void locate(const StepView& step, const MatrixPlace& matrix,
                                       uint32_t (&tiles)[N]) {
  if (matrix.offset + tiles[N - 1] < 2 * step.page_tiles) {
#pragma unroll
    for (uint32_t& tile : tiles) {
      tile += matrix.offset;
      tile += tile < step.page_tiles ? matrix.first_page : matrix.second_page - step.page_tiles;
    }
  } else {
    const PagedPack from_first_page(step, matrix.pages);
#pragma unroll
    for (uint32_t& tile : tiles) tile = from_first_page.pool_tile(matrix.offset + tile);
  }
}

// The same 16 bytes of each of the pool's tiles.
template <int N>
__device__ __forceinline__ void load_tiles(const StepView& step, const uint32_t (&tiles)[N], int vector,
                                           uint4 (&out)[N]) {
  const std::byte* in_first_tile = step.pool + vector * sizeof(uint4);
#pragma unroll
  for (int i = 0; i < N; ++i) out[i] = load_constant(in_first_tile + size_t{tiles[i]} * kTileBytes);
}

__device__ __forceinline__ int split_count(const LoraArgs& args) {
  return ceil_div(args.inputs, kShrinkInputs);
}

__device__ __forceinline__ float* partial_sums(const LoraArgs& args, const LoraTile& tile, int part,
                                               int split, int row) {
  return args.scratch + tile.scratch + ((part * split_count(args) + split) * tile.rows + row) * tile.max_rank;
}

// The shrink's result for 8 rows and 16 ranks, as the mma's second operand: its splits, added in order.
__device__ __forceinline__ uint2 shrunk_fragment(const LoraArgs& args, const LoraTile& tile, int part,
                                                 int first_row, int first_rank, int rank) {
  const bool has_high = first_rank + kTileRanks < rank;
  const int row = min(first_row + lane_g(), tile.rows - 1);
  const float* low = partial_sums(args, tile, part, 0, row) + first_rank + 2 * lane_t();
  const float* high = has_high ? low + kTileRanks : low;
  float sums[4] = {};
#pragma unroll 4
  for (int split = 0; split < split_count(args); ++split) {
    const int offset = split * tile.rows * tile.max_rank;
    const auto first = load<float2>(low + offset);
    const auto second = load<float2>(high + offset);
    sums[0] += first.x;
    sums[1] += first.y;
    sums[2] += second.x;
    sums[3] += second.y;
  }
  return {pack_bf16(sums[0], sums[1]), has_high ? pack_bf16(sums[2], sums[3]) : 0};
}

// A lane's share of 8 rows by 32 outputs: outputs 4g to 4g + 3, in rows 2t and 2t + 1. Each row is a piece.
struct UpSums {
  __device__ Columns<4> piece(int row, float scale) const {
    Columns<4> values{{at[0][row], at[0][2 + row], at[1][row], at[1][2 + row]}};
    values *= scale;
    return values;
  }

  float at[2][4] = {};
};

// 16 ranks of `up`, over kTiles * 32 outputs.
template <int kTiles>
class UpFragments {
 public:
  __device__ UpFragments(const StepView& step, const LowRank& update, int first_output, int first_rank) {
    const int groups = update.rank / kTileRanks;
    const int last_tile = ceil_div(update.outputs, kTileWidth) - 1;
    uint32_t tiles[2 * kTiles];
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      tiles[i] = min(first_output / kTileWidth + i / 2, last_tile) * groups +
                 min(first_rank / kTileRanks + i % 2, groups - 1);
    }
    locate(step, update.up, tiles);
    load_tiles(step, tiles, lane_t() * (kWarpLanes / 4) + lane_g(), weights_);
  }

  __device__ void multiply(int tile, uint2 shrunk, UpSums& sums) const {
    const uint4 low = weights_[2 * tile];
    const uint4 high = weights_[2 * tile + 1];
    mma(sums.at[0], {low.x, low.y, high.x, high.y}, shrunk);
    mma(sums.at[1], {low.z, low.w, high.z, high.w}, shrunk);
  }

 private:
  uint4 weights_[2 * kTiles];
};

}  // namespace troupe::kernels::cuda
