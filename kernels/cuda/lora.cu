// Low-rank updates for any mix of adapters and ranks, and the head's replaced rows.
//
// The weights are on the 16-wide side of the mma and 8 tokens on the other, so a lone token wastes little.
// A lane's 16 bytes of a tile are operands as they stand: the order of a sum's terms doesn't matter, and
// the order of the outputs only decides where a lane stores. Loads past a matrix's edge are clamped, not
// skipped, so that a warp has all of them in flight at once.

#include "kernels/cuda/changes.cuh"

namespace troupe::kernels::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kLoraThreads = kWarps * kWarpLanes;
constexpr int kMmaRows = 8;
// Each warp reads two tiles for each of these at a time: 4 KiB.
constexpr int kWarpTiles = 4;
static_assert(kShrinkInputs == kWarps * kWarpTiles * kTileWidth && kShrinkRanks == 2 * kTileRanks);

// The lane's place in the fragments of ptx.cuh.
__device__ int lane_g() { return lane_index() / 4; }
__device__ int lane_t() { return lane_index() % 4; }

__device__ int split_count(const LoraArgs& args) { return ceil_div(args.inputs, kShrinkInputs); }

__device__ float* partial_sums(const LoraArgs& args, const LoraTile& tile, int part, int split, int row) {
  return args.scratch + tile.scratch + ((part * split_count(args) + split) * tile.rows + row) * tile.max_rank;
}

// Shares out `per_tile` items for each tile among the blocks, however many there are of either.
template <class Work>
__device__ __forceinline__ void for_each_item(const TileList& list, int per_tile, Work work) {
  const TileRange range = *list.range;
  for (int item = static_cast<int>(blockIdx.x); item < range.count * per_tile; item += gridDim.x) {
    work(LoraTile{list.tiles[range.first + item / per_tile]}, item % per_tile);
  }
}

dim3 blocks_for(const LoraArgs& args, int per_tile) {
  return {static_cast<unsigned>(std::min(args.list.expected * per_tile, args.max_blocks))};
}

// 16 rows and 128 columns of a matrix laid out as `down`.
class DownFragments {
 public:
  __device__ DownFragments(const PagedPack& adapter, TileIndex matrix, int matrix_rows, int inputs,
                           int first_row, int first_input)
      : across_(inputs / kTileWidth), first_(first_input / kTileWidth) {
    const int last_group = ceil_div(matrix_rows, kTileRanks) - 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const TileIndex group = matrix + min(first_row / kTileRanks + half, last_group) * across_;
#pragma unroll
      for (int i = 0; i < kWarpTiles; ++i) {
        weights_[half][i] = load_constant(adapter.tile(group + tile_at(i)) + lane_index() * sizeof(uint4));
      }
    }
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
      const uint4 low = weights_[0][i];
      const uint4 high = weights_[1][i];
      mma(sums, {low.x, high.x, low.y, high.y}, {x[i].x, x[i].y});
      mma(sums, {low.z, high.z, low.w, high.w}, {x[i].z, x[i].w});
    }
  }

 private:
  __device__ int tile_at(int i) const { return min(first_ + i, across_ - 1); }

  int across_;
  int first_;
  uint4 weights_[2][kWarpTiles];
};

// An item is 16 ranks of one part over 1,024 inputs. Each warp keeps its share of the weights in registers
// while it passes over the tile's rows.
__global__ __launch_bounds__(kLoraThreads, 3) void shrink_kernel(const __grid_constant__ LoraArgs args) {
  __shared__ float of_warp[kWarps][kLoraTileRows][kShrinkRanks + 4];  // the 4 spread a store over the banks
  const int splits = split_count(args);
  for_each_item(args.list, args.parts.count * splits, [&](const LoraTile& tile, int item) {
    const int part = item / splits;
    const int split = item % splits;
    const int site = args.parts.of[part].site;
    if (!may_change(args.step, tile.pack, site, kLowRank)) return;
    const PagedPack adapter(args.step, tile.pack);
    const SiteChange change = adapter.site(site);
    const int rank = static_cast<int>(change.rank);
    if (tile.first_rank >= rank) return;

    constexpr int kWarpInputs = kShrinkInputs / kWarps;
    const int warps = min(kWarps, ceil_div(args.inputs - split * kShrinkInputs, kWarpInputs));
    if (warp_index() < warps) {
      const DownFragments down(adapter, change.down, rank, args.inputs, tile.first_rank,
                               split * kShrinkInputs + warp_index() * kWarpInputs);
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
      if (tile.first_rank + r < rank) partial_sums(args, tile, part, split, row)[tile.first_rank + r] = sum;
    }
    block_barrier();
  });
}

// The shrink's result for 8 rows and 16 ranks, as the mma's second operand: its splits, added in order.
__device__ __forceinline__ uint2 shrunk_fragment(const LoraArgs& args, const LoraTile& tile, int part,
                                                 int first_row, int first_rank, bool has_high) {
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

// The update of 8 rows over kTiles * 32 outputs. A lane has 4 outputs of each tile, in two rows.
template <int kTiles>
class Update {
 public:
  __device__ Update(const LoraArgs& args, const LoraTile& tile, const SiteChange& change, int part,
                    int first_row, int first_output)
      : scale_(change.scale) {
    const PagedPack adapter(args.step, tile.pack);
    const int groups = static_cast<int>(change.rank) / kTileRanks;
    const int last_tile = ceil_div(static_cast<int>(change.outputs), kTileWidth) - 1;
    const size_t in_tile = lane_t() * (kTileBytes / 4) + lane_g() * sizeof(uint4);
#pragma unroll 1
    for (int group = 0; group < groups; group += 2) {
      const bool has_high = group + 1 < groups;
      uint4 low[kTiles];
      uint4 high[kTiles];
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        const TileIndex index = change.up + min(first_output / kTileWidth + i, last_tile) * groups + group;
        low[i] = load_constant(adapter.tile(index) + in_tile);
        high[i] = load_constant(adapter.tile(has_high ? index + 1 : index) + in_tile);
      }
      const uint2 shrunk = shrunk_fragment(args, tile, part, first_row, group * kTileRanks, has_high);
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        mma(sums_[i][0], {low[i].x, low[i].y, high[i].x, high[i].y}, shrunk);
        mma(sums_[i][1], {low[i].z, low[i].w, high[i].z, high[i].w}, shrunk);
      }
    }
  }

  // Visits the lane's pieces that lie within the tile's rows and below `end`.
  template <class Visit>
  __device__ static void for_each_piece(const LoraTile& tile, int first_row, int first_output, int end,
                                        Visit visit) {
#pragma unroll
    for (int piece = 0; piece < 2 * kTiles; ++piece) {
      const int row = first_row + 2 * lane_t() + piece % 2;
      const int output = first_output + piece / 2 * kTileWidth + 4 * lane_g();
      if (row < tile.rows && output < end) visit(piece, tile.first_row + row, output);
    }
  }

  __device__ Columns<4> piece(int index) const {
    const auto& sums = sums_[index / 2];
    const int row = index % 2;
    Columns<4> values{{sums[0][row], sums[0][2 + row], sums[1][row], sums[1][2 + row]}};
    values *= scale_;
    return values;
  }

 private:
  float scale_;
  float sums_[kTiles][2][4] = {};
};

constexpr int kExpandOutputs = kWarps * kWarpTiles * kTileWidth;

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

// An item is 1,024 outputs of one part. bf16 is a delta, to write; fp32 is logits, to add to.
template <class Element>
__global__ __launch_bounds__(kLoraThreads,
                             2) void expand_kernel(const __grid_constant__ ExpandArgs<Element> args) {
  constexpr bool kLogits = std::is_same_v<Element, float>;
  const LoraArgs& lora = args.lora;
  for_each_item(lora.list, expand_items(lora.parts), [&](const LoraTile& tile, int item) {
    int index = 0;
    while (item * kExpandOutputs >= lora.parts.of[index].outputs) {
      item -= ceil_div(lora.parts.of[index++].outputs, kExpandOutputs);
    }
    const LinearPart& part = lora.parts.of[index];
    if (!may_change(lora.step, tile.pack, part.site, kLowRank)) return;
    const SiteChange change = PagedPack(lora.step, tile.pack).site(part.site);
    const int first_output = item * kExpandOutputs + warp_index() * kWarpTiles * kTileWidth;
    const int end = kLogits ? static_cast<int>(change.outputs) : part.outputs;
    if (first_output >= end) return;

#pragma unroll 1
    for (int first_row = 0; first_row < tile.rows; first_row += kMmaRows) {
      const Update<kWarpTiles> update(lora, tile, change, index, first_row, first_output);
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

struct GatedArgs {
  LoraArgs lora;
  ActivateArgs activation;
};

constexpr int kGatedTiles = kWarpTiles / 2;
constexpr int kGatedOutputs = kWarps * kGatedTiles * kTileWidth;

// In a prefill, writing and reading the MLP's delta would cost more than all the rest of an adapter.
__global__ __launch_bounds__(kLoraThreads, 2) void gated_kernel(const __grid_constant__ GatedArgs args) {
  const LoraArgs& lora = args.lora;
  const ActivateArgs& activation = args.activation;
  const int width = activation.width;
  const RowSource base{activation.in.rows, activation.in.width};
  for_each_item(lora.list, ceil_div(width, kGatedOutputs), [&](const LoraTile& tile, int item) {
    const int first_output = item * kGatedOutputs + warp_index() * kGatedTiles * kTileWidth;
    if (first_output >= width) return;
    const int up_part = lora.parts.count - 1;
    const int first_up_output = width + first_output - lora.parts.of[up_part].first_output;
    const PagedPack adapter(lora.step, tile.pack);
    const SiteChange gate_change = adapter.site(lora.parts.of[0].site);
    const SiteChange up_change = adapter.site(lora.parts.of[up_part].site);

#pragma unroll 1
    for (int first_row = 0; first_row < tile.rows; first_row += kMmaRows) {
      Fetched<4> gates[2 * kGatedTiles] = {};
      Fetched<4> ups[2 * kGatedTiles] = {};
      Update<kGatedTiles>::for_each_piece(tile, first_row, first_output, width,
                                          [&](int piece, int row, int output) {
                                            gates[piece] = fetch<4>(base, row, output);
                                            ups[piece] = fetch<4>(base, row, width + output);
                                          });
      const Update<kGatedTiles> gate(lora, tile, gate_change, 0, first_row, first_output);
      const Update<kGatedTiles> up(lora, tile, up_change, up_part, first_row, first_up_output);
      gate.for_each_piece(tile, first_row, first_output, width, [&](int piece, int row, int output) {
        Columns<4> values = finish(lora.step, activation.in, row, output, gates[piece], gate.piece(piece));
        apply_activation(activation.function, values);
        values *= finish(lora.step, activation.in, row, width + output, ups[piece], up.piece(piece));
        store_bf16(activation.out + static_cast<size_t>(row) * width + output, values);
      });
    }
  });
}

// A warp takes 16 replaced rows at a time. An adapter may have one such row or a whole head.
__global__ __launch_bounds__(kLoraThreads) void replaced_rows_kernel(
    const __grid_constant__ ExpandArgs<float> args) {
  constexpr int kRowGroups = kLoraTileRows / kMmaRows;
  const LoraArgs& lora = args.lora;
  const TileRange range = *lora.list.range;
  for (int index = 0; index < range.count; ++index) {
    const LoraTile tile = lora.list.tiles[range.first + index];
    // Each tile begins at another block, or block 0 would get all the small adapters.
    const int block = static_cast<int>((blockIdx.x + index) % gridDim.x);
    const PagedPack adapter(lora.step, tile.pack);
    const SiteChange change = adapter.site(lora.parts.of[0].site);
    const int replaced = static_cast<int>(change.row_count);
    for (int first = (block * kWarps + warp_index()) * kShrinkRanks; first < replaced;
         first += static_cast<int>(gridDim.x) * kWarps * kShrinkRanks) {
      float sums[kRowGroups][4] = {};
      for (int input = 0; input < lora.inputs; input += kWarpTiles * kTileWidth) {
        const DownFragments rows(adapter, change.rows, replaced, lora.inputs, first, input);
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

void expand_and_activate(const LoraArgs& args, const ActivateArgs& activation, cudaStream_t stream) {
  launch(gated_kernel, blocks_for(args, ceil_div(activation.width, kGatedOutputs)), kLoraThreads, stream,
         {args, activation});
}

void multiply_replaced_rows(const LoraArgs& args, float* logits, int stride, cudaStream_t stream) {
  launch(replaced_rows_kernel, dim3(args.max_blocks / 2), kLoraThreads, stream, {args, logits, stride});
}

}  // namespace troupe::kernels::cuda
