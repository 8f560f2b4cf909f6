// Products straight from packed weights. No atomics are used, so the same step gives the same bits.

#include "kernels/cuda/codes.cuh"

namespace troupe::kernels::cuda {
namespace {

constexpr int kPackedWarps = 8;
constexpr int kPackedThreads = kPackedWarps * kWarpLanes;
constexpr int kWarpStripes = kWideOutputs / kPackedRows / kPackedWarps;
constexpr int kFewGroups = 2;
constexpr int kManyGroups = kWideRows / kMmaRows;

// For up to kMmaRows rows, whose speed is that of memory. A block has one stripe, so that even a small matrix
// has many, and its warps share out the inputs.
template <Codes kCodes>
__global__ __launch_bounds__(kPackedThreads,
                             2) void narrow_product_kernel(const __grid_constant__ PackedProductArgs args) {
  constexpr int kInFlight = 32 / Packing{kCodes}.code_bits();
  __shared__ float of_warp[kPackedWarps][kMmaRows][kPackedRows + 4];
  const PackedView& weight = args.weight;
  const int blocks = weight.inputs / kPackedBlock;
  const int stripe = static_cast<int>(blockIdx.x);
  const Bf16* in = args.in + min(lane_g(), args.rows - 1) * weight.inputs + lane_t() * kLaneInputs;

  float sums[4] = {};
  for (int first = warp_index(); first < blocks; first += kPackedWarps * kInFlight) {
    LaneCodes<kCodes> codes[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      codes[i].read(weight, stripe, min(first + i * kPackedWarps, blocks - 1));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int block = first + i * kPackedWarps;
      if (block >= blocks) break;
      uint4 fragments[4];
      codes[i].decode(weight, fragments);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 x = load_constant(in + block * kPackedBlock + half * kVector);
        mma(sums, fragments[2 * half], {x.x, x.y});
        mma(sums, fragments[2 * half + 1], {x.z, x.w});
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 4; ++i)
    of_warp[warp_index()][2 * lane_t() + i % 2][lane_g() + i / 2 * kMmaRows] = sums[i];
  block_barrier();
  const int row = thread_index() / kPackedRows;
  if (row >= args.rows) return;
  float sum = 0;
  for (const auto& share : of_warp) sum += share[row][thread_index() % kPackedRows];
  const int output = stripe * kPackedRows + thread_index() % kPackedRows;
  args.out[static_cast<size_t>(row) * args.stride + output].bits =
      static_cast<uint16_t>(pack_bf16(sum * weight.factors[output], 0));
}

// What one block of the wide kernel multiplies.
struct WideTile {
  const int* pairs;  // of an expert; null for the rows from first_row on
  int first_row;
  int rows;
  int first_weight_row;  // of the expert
  int first_output;
  int first_block;
  int end_block;
  int split;

  __device__ int row(int index) const {
    return pairs != nullptr ? pairs[first_row + index] : first_row + index;
  }
};

// Each warp has its own stripes, and all share the activations. Those pass through shared memory one block of
// inputs ahead, and the codes through registers two blocks ahead.
template <Codes kCodes, int kGroups>
__device__ __forceinline__ void multiply_tile(const PackedProductArgs& args, const WideTile& tile) {
  constexpr int kRowVectors = kPackedBlock / kVector;
  constexpr int kCopies = ceil_div(kGroups * kMmaRows * kRowVectors, kPackedThreads);
  // The extra vector spreads the rows over the banks.
  __shared__ uint4 staged[2][kCopies * kPackedThreads / kRowVectors][kRowVectors + 1];
  const PackedView& weight = args.weight;
  const int output = tile.first_output + warp_index() * kWarpStripes * kPackedRows;
  const bool has_outputs = output < args.outputs;
  const int stripe = (tile.first_weight_row + (has_outputs ? output : 0)) / kPackedRows;

  const auto staged_row = [](int copy) { return (copy * kPackedThreads + thread_index()) / kRowVectors; };
  const Bf16* sources[kCopies];
#pragma unroll
  for (int i = 0; i < kCopies; ++i) {
    const size_t row = tile.row(min(staged_row(i), tile.rows - 1)) / args.pairs_per_input;
    sources[i] = args.in + row * weight.inputs + thread_index() % kRowVectors * kVector;
  }
  uint4 fetched[kCopies];
  const auto fetch_rows = [&](int block) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      fetched[i] = load_constant(sources[i] + min(block, tile.end_block - 1) * kPackedBlock);
  };
  LaneCodes<kCodes> codes[2][kWarpStripes];
  const auto fetch_codes = [&](int turn, int block) {
#pragma unroll
    for (int i = 0; i < kWarpStripes; ++i)
      codes[turn][i].read(weight, stripe + i, min(block, tile.end_block - 1));
  };

  fetch_codes(0, tile.first_block);
  fetch_codes(1, tile.first_block + 1);
  fetch_rows(tile.first_block);
  float sums[kWarpStripes][kGroups][4] = {};
  block_barrier();  // the tile before may still be reading
  for (int first = tile.first_block; first < tile.end_block; first += 2) {
#pragma unroll
    for (int turn = 0; turn < 2; ++turn) {
      if (first + turn == tile.end_block) break;
#pragma unroll
      for (int i = 0; i < kCopies; ++i)
        staged[turn][staged_row(i)][thread_index() % kRowVectors] = fetched[i];
      block_barrier();
      fetch_rows(first + turn + 1);
      if (!has_outputs) continue;

      uint4 fragments[kWarpStripes][4];
#pragma unroll
      for (int i = 0; i < kWarpStripes; ++i) codes[turn][i].decode(weight, fragments[i]);
      fetch_codes(turn, first + turn + 2);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (group * kMmaRows >= tile.rows) break;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint4 x = staged[turn][group * kMmaRows + lane_g()][2 * lane_t() + half];
#pragma unroll
          for (int i = 0; i < kWarpStripes; ++i) {
            mma(sums[i][group], fragments[i][2 * half], {x.x, x.y});
            mma(sums[i][group], fragments[i][2 * half + 1], {x.z, x.w});
          }
        }
      }
    }
  }
  if (!has_outputs) return;

#pragma unroll
  for (int piece = 0; piece < 2 * kWarpStripes; ++piece) {
    const int column = output + piece * kMmaRows + lane_g();
    const float factor = weight.factors[tile.first_weight_row + column];
    const float bias = args.bias != nullptr ? args.bias[tile.first_weight_row + column] : 0;
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int index = i / 2 * kMmaRows + 2 * lane_t() + i % 2;
      if (index >= tile.rows) continue;
      const size_t row = tile.row(index);
      const float sum = sums[piece / 2][i / 2][piece % 2 * 2 + i % 2] * factor + bias;
      if (args.splits > 1) {
        args.partial_sums[(tile.split * args.rows + row) * args.outputs + column] = sum;
      } else {
        args.out[row * args.stride + column].bits = static_cast<uint16_t>(pack_bf16(sum, 0));
      }
    }
  }
}

// The grid is tiles by splits of the inputs, or pieces of the outputs by experts. Tiles of the same outputs
// are neighbours, so that they share the cache.
template <Codes kCodes, int kGroups>
__global__ __launch_bounds__(kPackedThreads, kGroups == kFewGroups ? 2 : 1) void wide_product_kernel(
    const __grid_constant__ PackedProductArgs args) {
  constexpr int kRows = kGroups * kMmaRows;
  const int x = static_cast<int>(blockIdx.x);
  const int y = static_cast<int>(blockIdx.y);
  const int blocks = args.weight.inputs / kPackedBlock;
  WideTile tile{};
  int end_row = 0;
  if (args.routing.counts != nullptr) {
    tile = {
        args.routing.pairs + y * args.routing.rows, 0, 0, y * args.outputs, x * kWideOutputs, 0, blocks, 0};
    end_row = args.routing.counts[y];
  } else {
    const int row_tiles = ceil_div(args.rows, kRows);
    tile = {nullptr,
            x % row_tiles * kRows,
            0,
            0,
            x / row_tiles * kWideOutputs,
            blocks * y / args.splits,
            blocks * (y + 1) / args.splits,
            y};
    end_row = min(tile.first_row + kRows, args.rows);
  }
  for (; tile.first_row < end_row; tile.first_row += kRows) {
    tile.rows = min(kRows, end_row - tile.first_row);
    multiply_tile<kCodes, kGroups>(args, tile);
  }
}

__global__ void add_splits_kernel(const __grid_constant__ PackedProductArgs args) {
  const size_t row = blockIdx.x;
  const int column = (static_cast<int>(blockIdx.y) * thread_count() + thread_index()) * 4;
  if (column >= args.outputs) return;
  Columns<4> sum{};
#pragma unroll 4
  for (int split = 0; split < args.splits; ++split)
    sum += load<Columns<4>>(args.partial_sums + (split * args.rows + row) * args.outputs + column);
  store_bf16(args.out + row * args.stride + column, sum);
}

struct WidenArgs {
  PackedView weight;
  int first_stripe;
  int stripes;
  Bf16* out;
};

// A warp has a tile.
template <Codes kCodes>
__global__ void widen_kernel(const __grid_constant__ WidenArgs args) {
  const PackedView& weight = args.weight;
  const int blocks = weight.inputs / kPackedBlock;
  const int tile = static_cast<int>(blockIdx.x) * kPackedWarps + warp_index();
  if (tile >= args.stripes * blocks) return;
  LaneCodes<kCodes> codes;
  codes.read(weight, args.first_stripe + tile / blocks, tile % blocks);
  uint4 fragments[4];
  codes.decode(weight, fragments);

#pragma unroll
  for (int piece = 0; piece < 4; ++piece) {
    const uint4 a = fragments[piece % 2 * 2];
    const uint4 b = fragments[piece % 2 * 2 + 1];
    auto values = piece < 2 ? unpack_bf16<kVector>({{a.x, a.z, b.x, b.z}})
                            : unpack_bf16<kVector>({{a.y, a.w, b.y, b.w}});
    const size_t row = tile / blocks * kPackedRows + piece / 2 * kMmaRows + lane_g();
    values *= weight.factors[args.first_stripe * kPackedRows + row];
    store_bf16(args.out + row * weight.inputs + tile % blocks * kPackedBlock + lane_t() * kLaneInputs +
                   piece % 2 * kVector,
               values);
  }
}

__global__ void reorder_kernel(const __grid_constant__ ReorderArgs args) {
  const size_t row = blockIdx.x;
  const int expert = args.choices != nullptr ? args.choices[row].expert : 0;
  if (expert == kNone) return;
  const Bf16* in = args.in + row / args.pairs_per_input * args.width;
  for (int input = thread_index(); input < args.inputs; input += thread_count()) {
    const int column = args.order[expert * args.inputs + input];
    args.out[row * args.inputs + input] = column < 0 ? Bf16{} : in[column];
  }
}

// Calls `use` with the kind of code as a constant.
template <class Use>
void with_codes(Codes codes, Use use) {
  if (codes == Codes::nf4) use(std::integral_constant<Codes, Codes::nf4>());
  if (codes == Codes::fp4) use(std::integral_constant<Codes, Codes::fp4>());
  if (codes == Codes::int4) use(std::integral_constant<Codes, Codes::int4>());
  if (codes == Codes::int8) use(std::integral_constant<Codes, Codes::int8>());
  if (codes == Codes::fp8) use(std::integral_constant<Codes, Codes::fp8>());
}

void launch_wide(const PackedProductArgs& args, bool few_rows, dim3 blocks, cudaStream_t stream) {
  with_codes(args.weight.packing.codes, [&](auto codes) {
    launch(few_rows ? wide_product_kernel<codes.value, kFewGroups>
                    : wide_product_kernel<codes.value, kManyGroups>,
           blocks, kPackedThreads, stream, args);
  });
}

}  // namespace

void multiply_packed(PackedProductArgs args, cudaStream_t stream) {
  if (args.rows <= kMmaRows) {
    return with_codes(args.weight.packing.codes, [&](auto codes) {
      launch(narrow_product_kernel<codes.value>, dim3(args.outputs / kPackedRows), kPackedThreads, stream,
             args);
    });
  }
  // A split of fewer blocks would write more partial sums than it reads weights.
  constexpr int kLeastBlocks = 8;
  const int tiles = ceil_div(args.outputs, kWideOutputs) * ceil_div(args.rows, kWideRows);
  args.splits =
      std::max(1, std::min(kMostSplitTiles / tiles, args.weight.inputs / kPackedBlock / kLeastBlocks));
  launch_wide(args, args.rows <= kFewGroups * kMmaRows, dim3(tiles, args.splits), stream);
  if (args.splits == 1) return;
  const int threads = block_threads(args.outputs / 4, kPackedThreads);
  launch(add_splits_kernel, dim3(args.rows, ceil_div(args.outputs / 4, threads)), threads, stream, args);
}

void multiply_packed_experts(const PackedProductArgs& args, cudaStream_t stream) {
  const ExpertShape& shape = args.routing.shape;
  // Popular experts get about twice the average.
  launch_wide(args, std::min(args.rows, 2 * args.rows * shape.chosen / shape.count) <= kFewGroups * kMmaRows,
              dim3(ceil_div(args.outputs, kWideOutputs), shape.count), stream);
}

void widen(const PackedView& weight, int first_output, int outputs, Bf16* out, cudaStream_t stream) {
  const WidenArgs args{weight, first_output / kPackedRows, outputs / kPackedRows, out};
  with_codes(weight.packing.codes, [&](auto codes) {
    launch(widen_kernel<codes.value>,
           dim3(ceil_div(args.stripes * (weight.inputs / kPackedBlock), kPackedWarps)), kPackedThreads,
           stream, args);
  });
}

void reorder_inputs(const ReorderArgs& args, int rows, cudaStream_t stream) {
  launch(reorder_kernel, dim3(rows), block_threads(args.inputs, kPackedThreads), stream, args);
}

}  // namespace troupe::kernels::cuda
