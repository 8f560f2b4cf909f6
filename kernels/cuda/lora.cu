// Low-rank updates for any mix of adapters and ranks, and the head's replaced rows.

#include "kernels/cuda/lora.cuh"

namespace troupe::kernels::cuda {
namespace {

// A warp works on this many tiles across at a time. It reads two groups of ranks for each, so 4 KiB in all.
constexpr int kWarpTiles = 4;
static_assert(kShrinkInputs == kLoraWarps * kWarpTiles * kTileWidth && kShrinkRanks == 2 * kTileRanks);

// 16 rows and 128 columns of a matrix laid out as `down`.
class DownFragments {
 public:
  // `to_pool` turns an array of the matrix's tiles into the pool's.
  template <class ToPool>
  __device__ DownFragments(const LoraArgs& args, int matrix_rows, int first_row, int first_input,
                           ToPool to_pool)
      : across_(args.inputs / kTileWidth), first_(first_input / kTileWidth) {
    const int last_group = ceil_div(matrix_rows, kTileRanks) - 1;
    uint32_t tiles[2 * kWarpTiles];
#pragma unroll
    for (int i = 0; i < 2 * kWarpTiles; ++i) {
      tiles[i] = min(first_row / kTileRanks + i % 2, last_group) * across_ + tile_at(i / 2);
    }
    to_pool(tiles);
    load_tiles(args.step, tiles, lane_index(), weights_);
  }

  // Adds their product with 8 of the tile's rows. Rows past its end repeat the last.
  __device__ void multiply(const LoraArgs& args, const LoraTile& tile, int first_row,
                           float (&sums)[4]) const {
    const size_t row = tile.first_row + min(first_row + lane_g(), tile.rows - 1);
    uint4 x[kWarpTiles];
#pragma unroll
    for (int i = 0; i < kWarpTiles; ++i) {
      x[i] = load_constant(args.in + row * args.inputs + tile_at(i) * kTileWidth + lane_t() * kVector);
    }
#pragma unroll
    for (int i = 0; i < kWarpTiles; ++i) {
      if (first_ + i >= across_) x[i] = {};
      const uint4 low = weights_[2 * i];
      const uint4 high = weights_[2 * i + 1];
      mma(sums, {low.x, high.x, low.y, high.y}, {x[i].x, x[i].y});
      mma(sums, {low.z, high.z, low.w, high.w}, {x[i].z, x[i].w});
    }
  }

 private:
  __device__ int tile_at(int i) const { return min(first_ + i, across_ - 1); }

  int across_;
  int first_;
  uint4 weights_[2 * kWarpTiles];
};

// An item is 16 ranks of one part over 1,024 inputs. Each warp keeps its share of the weights in registers
// while it passes over the tile's rows.
__global__ __launch_bounds__(kLoraThreads, 3) void shrink_kernel(const __grid_constant__ LoraArgs args) {
  __shared__ float of_warp[kLoraWarps][kLoraTileRows]
                          [kShrinkRanks + 4];  // the 4 spread a store over the banks
  const int splits = split_count(args);
  const int item = static_cast<int>(blockIdx.x);
  static_assert(kMaxParts == 3);
  const int part = item < splits ? 0 : item < 2 * splits ? 1 : 2;
  const int split = item - part * splits;
  const SiteUpdates updates(args, part);
  for_each_tile(args.list, [&](const LoraTile& tile) {
    const LowRank update = updates.of(tile);
    if (tile.first_rank >= update.rank) return;

    constexpr int kWarpInputs = kShrinkInputs / kLoraWarps;
    const int warps = min(kLoraWarps, ceil_div(args.inputs - split * kShrinkInputs, kWarpInputs));
    if (warp_index() < warps) {
      const DownFragments down(args, update.rank, tile.first_rank,
                               split * kShrinkInputs + warp_index() * kWarpInputs,
                               [&](auto& tiles) { locate(args.step, update.down, tiles); });
#pragma unroll 1
      for (int row = 0; row < tile.rows; row += kMmaRows) {
        float sums[4] = {};
        down.multiply(args, tile, row, sums);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          of_warp[warp_index()][row + 2 * lane_t() + i % 2][lane_g() + i / 2 * kTileRanks] = sums[i];
        }
      }
    }
    block_barrier();
    for (int index = thread_index(); index < tile.rows * kShrinkRanks; index += kLoraThreads) {
      const int row = index / kShrinkRanks;
      const int r = index % kShrinkRanks;
      float sum = 0;
      for (int warp = 0; warp < warps; ++warp) sum += of_warp[warp][row][r];
      if (tile.first_rank + r < update.rank)
        partial_sums(args, tile, part, split, row)[tile.first_rank + r] = sum;
    }
    block_barrier();
  });
}

// The update of 8 rows over 128 outputs. A lane has two pieces of each tile.
class Update {
 public:
  __device__ Update(const LoraArgs& args, const LoraTile& tile, const LowRank& update, int part,
                    int first_row, int first_output)
      : scale_(update.scale) {
#pragma unroll 1
    for (int first_rank = 0; first_rank < update.rank; first_rank += kShrinkRanks) {
      const UpFragments<kWarpTiles> up(args.step, update, first_output, first_rank);
      const uint2 shrunk = shrunk_fragment(args, tile, part, first_row, first_rank, update.rank);
#pragma unroll
      for (int i = 0; i < kWarpTiles; ++i) up.multiply(i, shrunk, sums_[i]);
    }
  }

  // Visits the lane's pieces that lie within the tile's rows and below `end`.
  template <class Visit>
  __device__ static void for_each_piece(const LoraTile& tile, int first_row, int first_output, int end,
                                        Visit visit) {
#pragma unroll
    for (int piece = 0; piece < 2 * kWarpTiles; ++piece) {
      const int row = first_row + 2 * lane_t() + piece % 2;
      const int output = first_output + piece / 2 * kTileWidth + 4 * lane_g();
      if (row < tile.rows && output < end) visit(piece, tile.first_row + row, output);
    }
  }

  __device__ Columns<4> piece(int index) const { return sums_[index / 2].piece(index % 2, scale_); }

 private:
  float scale_;
  UpSums sums_[kWarpTiles];
};

constexpr int kExpandOutputs = kLoraWarps * kWarpTiles * kTileWidth;

template <class Element>
struct ExpandArgs {
  LoraArgs lora;
  Element* out;
  int stride;
};

constexpr int expand_items(const Parts& parts) {
  int items = 0;
  for (int part = 0; part < parts.count; ++part) items += ceil_div(parts.of[part].outputs, kExpandOutputs);
  return items;
}

// An item is 1,024 outputs of one part. With bf16 it writes a delta, and with fp32 it adds to the logits.
template <class Element>
__global__ __launch_bounds__(kLoraThreads,
                             2) void expand_kernel(const __grid_constant__ ExpandArgs<Element> args) {
  constexpr bool kLogits = std::is_same_v<Element, float>;
  const LoraArgs& lora = args.lora;
  int item = static_cast<int>(blockIdx.x);
  int index = 0;
  while (item * kExpandOutputs >= lora.parts.of[index].outputs) {
    item -= ceil_div(lora.parts.of[index++].outputs, kExpandOutputs);
  }
  const LinearPart& part = lora.parts.of[index];
  const int first_output = item * kExpandOutputs + warp_index() * kWarpTiles * kTileWidth;
  const SiteUpdates updates(lora, index);
  for_each_tile(lora.list, [&](const LoraTile& tile) {
    const LowRank change = updates.of(tile);
    const int end = kLogits ? change.outputs : part.outputs;
    if (!updates.any() || first_output >= end) return;

#pragma unroll 1
    for (int first_row = 0; first_row < tile.rows; first_row += kMmaRows) {
      const Update update(lora, tile, change, index, first_row, first_output);
      update.for_each_piece(tile, first_row, first_output, end, [&](int piece, int row, int output) {
        Element* out = args.out + static_cast<size_t>(row) * args.stride + part.first_output + output;
        Columns<4> values = update.piece(piece);
        if constexpr (kLogits) {
          values += load<Columns<4>>(out);
          store(out, values);
        } else {
          store_bf16(out, values);
        }
      });
    }
  });
}

// A warp takes 16 replaced rows at a time. An adapter may have one such row or a whole head.
__global__ __launch_bounds__(kLoraThreads) void replaced_rows_kernel(
    const __grid_constant__ ExpandArgs<float> args) {
  const LoraArgs& lora = args.lora;
  const int count = lora.list.tiles[0].list_size;
  for (int index = 0; index < count; ++index) {
    const LoraTile tile = lora.list.tiles[index];
    // Each tile begins at another block, or block 0 would get all the small adapters.
    const int block = static_cast<int>((blockIdx.x + index) % gridDim.x);
    const PagedPack adapter(lora.step, tile.pack);
    const SiteChange change = adapter.site(lora.parts.of[0].site);
    const int replaced = static_cast<int>(change.row_count);
    for (int first = (block * kLoraWarps + warp_index()) * kShrinkRanks; first < replaced;
         first += static_cast<int>(gridDim.x) * kLoraWarps * kShrinkRanks) {
      float sums[kRowGroups][4] = {};
      for (int input = 0; input < lora.inputs; input += kWarpTiles * kTileWidth) {
        const DownFragments rows(lora, replaced, first, input, [&](auto& tiles) {
#pragma unroll
          for (uint32_t& of_rows : tiles) of_rows = adapter.pool_tile(change.rows + of_rows);
        });
#pragma unroll
        for (int group = 0; group < kRowGroups; ++group) {
          if (group * kMmaRows < tile.rows) rows.multiply(lora, tile, group * kMmaRows, sums[group]);
        }
      }
#pragma unroll
      for (int i = 0; i < kRowGroups * 4; ++i) {
        const int row = i / 4 * kMmaRows + 2 * lane_t() + i % 2;
        const int entry = first + lane_g() + i % 4 / 2 * kTileRanks;
        if (row >= tile.rows || entry >= replaced) continue;
        const int id = *adapter.element<int32_t>(change.row_ids, entry);
        args.out[static_cast<size_t>(tile.first_row + row) * args.stride + id] = sums[i / 4][i % 4];
      }
    }
  }
}

}  // namespace

void shrink(const LoraArgs& args, cudaStream_t stream) {
  const int per_tile = args.parts.count * ceil_div(args.inputs, kShrinkInputs);
  launch(shrink_kernel, blocks_for(args, per_tile), kLoraThreads, stream, args);
}

void expand(const LoraArgs& args, Bf16* delta, int width, cudaStream_t stream) {
  launch(expand_kernel<Bf16>, blocks_for(args, expand_items(args.parts)), kLoraThreads, stream,
         {args, delta, width});
}

void expand_into_logits(const LoraArgs& args, float* logits, int stride, cudaStream_t stream) {
  launch(expand_kernel<float>, blocks_for(args, expand_items(args.parts)), kLoraThreads, stream,
         {args, logits, stride});
}

void multiply_replaced_rows(const LoraArgs& args, float* logits, int stride, cudaStream_t stream) {
  launch(replaced_rows_kernel, dim3(args.max_blocks / 2), kLoraThreads, stream, {args, logits, stride});
}

}  // namespace troupe::kernels::cuda
