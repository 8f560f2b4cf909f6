// Products with NF4 and FP8 weights. Codes become bf16 in registers, and a block's scale multiplies its sum.

#include "kernels/cuda/lanes.cuh"

namespace troupe::kernels::cuda {
namespace {

constexpr int kPackedWarps = 8;
constexpr int kPackedThreads = kPackedWarps * kWarpLanes;

// One of the two bytes of four NF4 values in bf16: with two such words, select_bytes looks up eight.
constexpr uint32_t nf4_table_word(int first_code, int byte) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i)
    word |= (to_bf16(kNf4Values[first_code + i]).bits >> (8 * byte) & 0xFFU) << (8 * i);
  return word;
}

template <int kFirstCode, int kByte>
constexpr uint32_t kNf4Word = nf4_table_word(kFirstCode, kByte);

// Looks up four codes, given as their low three bits and as the choice that their top bits make.
template <int kByte>
__device__ __forceinline__ uint32_t nf4_bytes(uint32_t low_bits, uint32_t choice) {
  return select_bytes(select_bytes(kNf4Word<0, kByte>, kNf4Word<4, kByte>, low_bits),
                      select_bytes(kNf4Word<8, kByte>, kNf4Word<12, kByte>, low_bits), choice);
}

// A lane's part of a tile: 16 inputs of rows g and g + 8, and those rows' scales.
template <Packing kPacking>
class LaneCodes {
 public:
  __device__ void read(const std::byte* tile) {
#pragma unroll
    for (int i = 0; i < kWords / 2; ++i) {
      const uint4 four = load_constant(tile + packed_codes_at(kPacking, lane_index(), i));
      words_[4 * i] = four.x;
      words_[4 * i + 1] = four.y;
      words_[4 * i + 2] = four.z;
      words_[4 * i + 3] = four.w;
    }
    scales = load<float2>(tile + packed_scales_at(kPacking, lane_index() / 4));
  }

  // Inputs 4 * quarter to 4 * quarter + 3 of one of the rows, as two pairs of bf16.
  __device__ uint2 values(int half, int quarter) const {
    if constexpr (kPacking == Packing::nf4) {
      const uint32_t word = words_[half * kWords + quarter / 2];
      const int shift = quarter % 2 * 16;
      const uint32_t low_bits = (word & 0x77777777) >> shift;
      const uint32_t choice = ((word >> 1 & 0x44444444) | 0x32103210) >> shift;
      const uint32_t low = nf4_bytes<0>(low_bits, choice);
      const uint32_t high = nf4_bytes<1>(low_bits, choice);
      return {select_bytes(low, high, 0x4051),
              select_bytes(low, high, 0x6273)};  // the later input came first
    } else {
      const uint32_t word = words_[half * kWords + quarter];
      return {fp8_pair(select_bytes(word, 0, 0x1404)), fp8_pair(select_bytes(word, 0, 0x3424))};
    }
  }

  __device__ int nf4_code(int half, int input) const {
    return static_cast<int>(words_[half * kWords + input / 8] >> 4 * (input % 8 ^ 1) & 15);
  }

  float2 scales;

 private:
  static constexpr int kWords = kPacking == Packing::nf4 ? 2 : 4;  // in a row

  // As fp8_to_float, for a code in the high byte of each half. It is exact.
  __device__ static uint32_t fp8_pair(uint32_t codes) {
    constexpr uint32_t kTwoToThe120 = 0x7B807B80;
    return multiply_bf16_pairs((codes & 0x80008000) | (codes & 0x7F007F00) >> 4, kTwoToThe120);
  }

  uint32_t words_[2 * kWords];
};

// A block has 16 outputs of up to 8 * kGroups rows. Its warps share out the inputs.
template <Packing kPacking, int kGroups>
__global__ __launch_bounds__(kPackedThreads,
                             2) void packed_product_kernel(const __grid_constant__ PackedProductArgs args) {
  constexpr int kInFlight = (kPacking == Packing::nf4 ? 8 : 4) / (kGroups == 1 ? 1 : 2);
  constexpr int kRows = 8 * kGroups;
  __shared__ float of_warp[kPackedWarps][kRows][kPackedRows + 4];
  const int blocks = args.weight.inputs / kPackedBlock;
  const int row_blocks = ceil_div(args.rows, kRows);  // neighbours in the grid, so that they share the cache
  const int first_row = static_cast<int>(blockIdx.x) % row_blocks * kRows;
  const size_t stripe = blockIdx.x / row_blocks;
  const std::byte* tiles = args.weight.tiles + stripe * blocks * packed_tile_bytes(kPacking);
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;

  float sums[kGroups][4] = {};
  for (int first = warp_index() * kInFlight; first < blocks; first += kPackedWarps * kInFlight) {
    LaneCodes<kPacking> codes[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      codes[i].read(tiles + min(first + i, blocks - 1) * packed_tile_bytes(kPacking));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      uint4 weights[4];
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        const uint2 upper = codes[i].values(0, quarter);
        const uint2 lower = codes[i].values(1, quarter);
        weights[quarter] = {upper.x, lower.x, upper.y, lower.y};
      }
      const float2 scales = first + i < blocks ? codes[i].scales : float2{};
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const size_t row = min(first_row + 8 * group + g, args.rows - 1);
        const Bf16* in =
            args.in + row * args.weight.inputs + min(first + i, blocks - 1) * kPackedBlock + 16 * t;
        float block_sums[4] = {};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint4 x = load_constant(in + half * kVector);
          mma(block_sums, weights[2 * half], {x.x, x.y});
          mma(block_sums, weights[2 * half + 1], {x.z, x.w});
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[group][j] += block_sums[j] * (j < 2 ? scales.x : scales.y);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i) {
    of_warp[warp_index()][i / 4 * 8 + 2 * t + i % 2][g + i % 4 / 2 * 8] = sums[i / 4][i % 4];
  }
  block_barrier();
  const int row = thread_index() / (kPackedRows / 2);
  const int output = thread_index() % (kPackedRows / 2) * 2;
  if (row >= kRows || first_row + row >= args.rows) return;
  Columns<2> pair{};
  for (const auto& share : of_warp) pair += Columns<2>{{share[row][output], share[row][output + 1]}};
  store_bf16(args.out + static_cast<size_t>(first_row + row) * args.stride + stripe * kPackedRows + output,
             pair);
}

struct WidenArgs {
  PackedView weight;
  Bf16* out;
  float nf4_values[16];
};

// A warp has a tile. NF4's values stay fp32 until they are scaled, as in bitsandbytes.
template <Packing kPacking>
__global__ void widen_kernel(const __grid_constant__ WidenArgs args) {
  __shared__ float nf4_values[16];
  if (thread_index() < 16) nf4_values[thread_index()] = args.nf4_values[thread_index()];
  block_barrier();
  const int blocks = args.weight.inputs / kPackedBlock;
  const int tile = static_cast<int>(blockIdx.x) * kPackedWarps + warp_index();
  if (tile >= args.weight.outputs / kPackedRows * blocks) return;
  LaneCodes<kPacking> codes;
  codes.read(args.weight.tiles + tile * packed_tile_bytes(kPacking));

#pragma unroll
  for (int piece = 0; piece < 4; ++piece) {
    const int half = piece / 2;
    const int first = piece % 2 * kVector;
    Columns<kVector> values;
    if constexpr (kPacking == Packing::nf4) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) values.at[i] = nf4_values[codes.nf4_code(half, first + i)];
    } else {
      const uint2 low = codes.values(half, first / 4);
      const uint2 high = codes.values(half, first / 4 + 1);
      values = unpack_bf16<kVector>({{low.x, low.y, high.x, high.y}});
    }
    values *= half == 0 ? codes.scales.x : codes.scales.y;
    const size_t row = tile / blocks * kPackedRows + half * 8 + lane_index() / 4;
    store_bf16(
        args.out + row * args.weight.inputs + tile % blocks * kPackedBlock + lane_index() % 4 * 16 + first,
        values);
  }
}

template <int kGroups>
void launch_packed_product(const PackedProductArgs& args, cudaStream_t stream) {
  launch(args.weight.packing == Packing::nf4 ? packed_product_kernel<Packing::nf4, kGroups>
                                             : packed_product_kernel<Packing::fp8, kGroups>,
         dim3(args.weight.outputs / kPackedRows * ceil_div(args.rows, 8 * kGroups)), kPackedThreads, stream,
         args);
}

}  // namespace

void multiply_packed(const PackedProductArgs& args, cudaStream_t stream) {
  (args.rows <= 8 ? launch_packed_product<1> : launch_packed_product<4>)(args, stream);
}

void widen(const PackedView& weight, Bf16* out, cudaStream_t stream) {
  WidenArgs args{weight, out, {}};
  std::copy(kNf4Values.begin(), kNf4Values.end(), args.nf4_values);
  const int tiles = weight.outputs / kPackedRows * (weight.inputs / kPackedBlock);
  launch(weight.packing == Packing::nf4 ? widen_kernel<Packing::nf4> : widen_kernel<Packing::fp8>,
         dim3(ceil_div(tiles, kPackedWarps)), kPackedThreads, stream, args);
}

}  // namespace troupe::kernels::cuda
