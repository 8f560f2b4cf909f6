// A gated MLP's expand and its activation in one kernel. In a prefill, writing and reading the delta between
// them would cost more than all the rest of an adapter.
//
// A block sums the shrink's results once, into shared memory. A warp then takes 32 outputs at a time for all
// of the tile's rows, so it reads each weight, bias and gain once.

#include "kernels/cuda/lora.cuh"

namespace troupe::kernels::cuda {
namespace {

struct GatedArgs {
  LoraArgs lora;
  ActivateArgs activation;
};

constexpr int kGatedOutputs = 2 * kLoraWarps * kTileWidth;
constexpr int kPieces = 2 * kRowGroups;

using Shrunk = uint2[kMostGatedRank / kShrinkRanks][kRowGroups][kWarpLanes];

// Visits the lane's pieces that lie within the tile's rows.
template <class Visit>
__device__ __forceinline__ void for_each_piece(const LoraTile& tile, Visit visit) {
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    const int row = piece / 2 * kMmaRows + 2 * lane_t() + piece % 2;
    if (row < tile.rows) visit(piece, static_cast<size_t>(tile.first_row + row));
  }
}

__device__ __forceinline__ void add_to_all(Columns<4> (&pieces)[kPieces], const Columns<4>& term) {
#pragma unroll
  for (Columns<4>& values : pieces) values += term;
}

// 32 columns of the gate or of `up`. The base product is loaded first and used last, to hide the latency.
class Half {
 public:
  __device__ Half(const GatedArgs& args, const LoraTile& tile, int first_column)
      : args_(args), tile_(tile), first_column_(first_column) {
    const RowSource& in = args.activation.in;
    for_each_piece(tile, [&](int piece, size_t row) {
      base_[piece] = load<Bf16Pairs<4>>(in.rows + row * in.width + first_column + 4 * lane_g());
    });
  }

  __device__ void finish(const LinearPart& part, const LowRank& update, const Shrunk& shrunk,
                         Columns<4> (&pieces)[kPieces]) const {
    const StepView& step = args_.lora.step;
    const int first_output = first_column_ - part.first_output;
    UpSums sums[kRowGroups];
#pragma unroll 1
    for (int first_rank = 0; first_rank < update.rank; first_rank += kShrinkRanks) {
      const UpFragments<1> up(step, update, first_output, first_rank);
#pragma unroll
      for (int group = 0; group < kRowGroups; ++group) {
        if (group * kMmaRows >= tile_.rows) continue;
        up.multiply(0, shrunk[first_rank / kShrinkRanks][group][lane_index()], sums[group]);
      }
    }
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      pieces[piece] = unpack_bf16(base_[piece]);
      pieces[piece] += sums[piece / 2].piece(piece % 2, update.scale);
    }

    const RowSource& in = args_.activation.in;
    if (in.bias != nullptr) add_to_all(pieces, load<Columns<4>>(in.bias + first_column_ + 4 * lane_g()));
    if (in.parts.count == 0 || !may_change(step, tile_.pack, part.site, kGainOrShift)) return;
    const PagedPack adapter(step, tile_.pack);
    const SiteChange& change = adapter.site(part.site);
    if (change.gain != 0) {
      const Columns<4> gain = adapter.floats<4>(change.gain, first_output + 4 * lane_g());
#pragma unroll
      for (Columns<4>& values : pieces) values *= gain;
    }
    if (change.shift != 0) add_to_all(pieces, adapter.floats<4>(change.shift, first_output + 4 * lane_g()));
  }

 private:
  const GatedArgs& args_;
  const LoraTile& tile_;
  int first_column_;
  Bf16Pairs<4> base_[kPieces] = {};
};

// Each warp sums one group of rows, for the gate or for `up`.
__device__ __forceinline__ void sum_splits(const LoraArgs& lora, const LoraTile& tile, int part, int rank,
                                           Shrunk& shrunk) {
  static_assert(kLoraWarps == 2 * kRowGroups);
  const int group = warp_index() % kRowGroups;
  if (group * kMmaRows >= tile.rows) return;
#pragma unroll 1
  for (int first_rank = 0; first_rank < rank; first_rank += kShrinkRanks) {
    shrunk[first_rank / kShrinkRanks][group][lane_index()] =
        shrunk_fragment(lora, tile, part, group * kMmaRows, first_rank, rank);
  }
}

__global__ __launch_bounds__(kLoraThreads, 2) void gated_kernel(const __grid_constant__ GatedArgs args) {
  __shared__ Shrunk shrunk[2];
  const LoraArgs& lora = args.lora;
  const int width = args.activation.width;
  const int up_part = lora.parts.count - 1;
  const int first_of_block = static_cast<int>(blockIdx.x) * kGatedOutputs;
  const SiteUpdates gate_updates(lora, 0);
  const SiteUpdates up_updates(lora, up_part);
  for_each_tile(lora.list, [&](const LoraTile& tile) {
    const LowRank gate_update = gate_updates.of(tile);
    const LowRank up_update = up_updates.of(tile);
    const bool sums_up = warp_index() >= kRowGroups;
    sum_splits(lora, tile, sums_up ? up_part : 0, sums_up ? up_update.rank : gate_update.rank,
               shrunk[sums_up ? 1 : 0]);
    block_barrier();

#pragma unroll 1
    for (int first = first_of_block + warp_index() * kTileWidth;
         first < min(width, first_of_block + kGatedOutputs); first += kLoraWarps * kTileWidth) {
      const Half gate(args, tile, first);
      const Half up(args, tile, width + first);
      Columns<4> gates[kPieces];
      Columns<4> ups[kPieces];
      gate.finish(lora.parts.of[0], gate_update, shrunk[0], gates);
      for_each_piece(tile,
                     [&](int piece, size_t) { apply_activation(args.activation.function, gates[piece]); });
      up.finish(lora.parts.of[up_part], up_update, shrunk[1], ups);
      for_each_piece(tile, [&](int piece, size_t row) {
        gates[piece] *= ups[piece];
        store_bf16(args.activation.out + row * width + first + 4 * lane_g(), gates[piece]);
      });
    }
    block_barrier();
  });
}

}  // namespace

void expand_and_activate(const LoraArgs& args, const ActivateArgs& activation, cudaStream_t stream) {
  launch(gated_kernel, blocks_for(args, ceil_div(activation.width, kGatedOutputs)), kLoraThreads, stream,
         {args, activation});
}

}  // namespace troupe::kernels::cuda
