// Routing, and the experts' grouped products. No atomics are used, so the same step gives the same bits.

#include "kernels/cuda/lora.cuh"

namespace troupe::kernels::cuda {
namespace {

constexpr int kListThreads = 256;
constexpr int kProductWarps = 4;
constexpr int kWarpOutputs = 16;
constexpr int kVectorThreads = 128;

struct Candidate {
  float score;
  int expert;
};

__device__ bool precedes(const Candidate& a, const Candidate& b) {
  return a.score > b.score || (a.score == b.score && a.expert < b.expert);
}

// A warp has a row. With NaN among the scores it still chooses different experts, and their weights are NaN.
__global__ void choose_kernel(const __grid_constant__ RouteArgs args) {
  const ExpertShape& shape = args.routing.shape;
  Choice* choices = args.routing.choices + blockIdx.x * shape.chosen;
  if (args.step.tokens[blockIdx.x].kv_page == kNone) {
    if (lane_index() < shape.chosen) choices[lane_index()] = {kNone, 0};
    return;
  }
  const Bf16* scores = args.scores + size_t{blockIdx.x} * args.stride;
  const auto first_of = [](const Candidate& a, const Candidate& b) { return precedes(a, b) ? a : b; };
  Candidate last{INFINITY, kNone};
  Candidate own{};
  float largest = 0;
  for (int place = 0; place < shape.chosen; ++place) {
    Candidate best{-INFINITY, shape.count};
    for (int expert = lane_index(); expert < shape.count; expert += kWarpLanes) {
      const Candidate candidate{fmaxf(value_of(scores[expert]), -INFINITY), expert};
      if (precedes(last, candidate)) best = first_of(candidate, best);
    }
    last = warp_reduce(best, kWarpLanes, first_of);
    if (place == 0) largest = last.score;
    if (place == lane_index()) own = last;
  }

  const float odds = lane_index() < shape.chosen ? expf(own.score - largest) : 0;
  float total = args.softmax_over_all ? 0 : odds;
  // Times zero, a NaN among the other scores still spoils the total.
  for (int expert = lane_index(); expert < shape.count; expert += kWarpLanes)
    total += expf(value_of(scores[expert]) - largest) * (args.softmax_over_all ? 1.0F : 0.0F);
  total = warp_reduce(total, kWarpLanes, Add{});
  if (lane_index() >= shape.chosen) return;
  choices[lane_index()] = {own.expert, odds / total * (args.scales != nullptr ? args.scales[own.expert] : 1)};
}

// A block has an expert, and each thread a run of the pairs.
__global__ void list_kernel(const __grid_constant__ Routing routing) {
  __shared__ int found[kListThreads];
  const int expert = static_cast<int>(blockIdx.x);
  const int pairs = routing.rows * routing.shape.chosen;
  const int first = thread_index() * ceil_div(pairs, thread_count());
  const int end = min(first + ceil_div(pairs, thread_count()), pairs);
  int count = 0;
  for (int pair = first; pair < end; ++pair) count += routing.choices[pair].expert == expert ? 1 : 0;
  found[thread_index()] = count;
  block_barrier();

  int place = 0;
  for (int thread = 0; thread < thread_index(); ++thread) place += found[thread];
  for (int pair = first; pair < end; ++pair) {
    if (routing.choices[pair].expert == expert) routing.pairs[expert * routing.rows + place++] = pair;
  }
  if (thread_index() == thread_count() - 1) routing.counts[expert] = place;
}

// One warp's 16 outputs, for up to 8 * kGroups pairs. As in lora.cuh, the 16 bytes that a lane loads go into
// the mma with no shuffle.
template <int kGroups>
__device__ __forceinline__ void multiply_pairs(const ExpertProductArgs& args, size_t weight_row, int output,
                                               const int* pairs, int count) {
  constexpr int kInFlight = kGroups == 1 ? 8 : 2;
  const Bf16* upper = args.weights + (weight_row + lane_g()) * args.inputs + lane_t() * kVector;
  const Bf16* lower = upper + size_t{kMmaRows} * args.inputs;
  const Bf16* rows[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const size_t row = pairs[min(group * kMmaRows + lane_g(), count - 1)] / args.pairs_per_input;
    rows[group] = args.in + row * args.inputs + lane_t() * kVector;
  }

  float sums[kGroups][4] = {};
  for (int first = 0; first < args.inputs; first += kInFlight * kTileWidth) {
    uint4 weights[kInFlight][2];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int input = min(first + i * kTileWidth, args.inputs - kTileWidth);
      weights[i][0] = load_constant(upper + input);
      weights[i][1] = load_constant(lower + input);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kTileWidth >= args.inputs) break;
      const uint4 a = weights[i][0];
      const uint4 b = weights[i][1];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint4 x = load_constant(rows[group] + first + i * kTileWidth);
        mma(sums[group], {a.x, b.x, a.y, b.y}, {x.x, x.y});
        mma(sums[group], {a.z, b.z, a.w, b.w}, {x.z, x.w});
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i) {
    const int index = i / 4 * kMmaRows + 2 * lane_t() + i % 2;
    const int offset = lane_g() + i % 4 / 2 * kMmaRows;
    if (index >= count) continue;
    const float sum = sums[i / 4][i % 4] + (args.bias != nullptr ? args.bias[weight_row + offset] : 0);
    args.out[static_cast<size_t>(pairs[index]) * args.outputs + output + offset].bits =
        static_cast<uint16_t>(pack_bf16(sum, 0));
  }
}

// The grid is pieces of the outputs by experts. An expert that no row chose is never read.
__global__ __launch_bounds__(kProductWarps* kWarpLanes) void expert_product_kernel(
    const __grid_constant__ ExpertProductArgs args) {
  const int output = (static_cast<int>(blockIdx.x) * kProductWarps + warp_index()) * kWarpOutputs;
  if (output >= args.outputs) return;
  const int count = args.routing.counts[blockIdx.y];
  const int* pairs = args.routing.pairs + blockIdx.y * args.routing.rows;
  const size_t weight_row = size_t{blockIdx.y} * args.outputs + output;
  for (int done = 0; done < count; done += kLoraTileRows) {
    if (count - done <= kMmaRows) {
      multiply_pairs<1>(args, weight_row, output, pairs + done, count - done);
    } else {
      multiply_pairs<kRowGroups>(args, weight_row, output, pairs + done, count - done);
    }
  }
}

// A block has one part of one pair, and reads only that expert's tiles of its row's adapter.
__global__ __launch_bounds__(kLoraThreads) void expert_update_kernel(
    const __grid_constant__ ExpertProductArgs args) {
  __shared__ float shrunk[kLoraWarps][kMaxExpertRank];
  const size_t pair = blockIdx.x;
  const int pack = args.step.tokens[pair / args.routing.shape.chosen].pack;
  const LinearPart& part = args.parts.of[blockIdx.y];
  if (!may_change(args.step, pack, part.site, kLowRank)) return;
  const PagedPack adapter(args.step, pack);
  const SiteChange& change = adapter.site(part.site);
  const int rank = static_cast<int>(change.rank);
  if (rank == 0) return;
  const int expert = args.routing.choices[pair].expert;

  // The warps share out the inputs. A lane has 8 inputs of one rank.
  const TileIndex down = change.down + expert * change.down_step;
  const Bf16* in = args.in + pair / args.pairs_per_input * args.inputs;
  for (int r = lane_g(); r < rank; r += kTileRanks) {
    float sum = 0;
    for (int input = warp_index() * kTileWidth + lane_t() * kVector; input < args.inputs;
         input += kLoraWarps * kTileWidth) {
      auto terms = load_bf16<kVector>(adapter.element<Bf16>(down, down_index(r, input, args.inputs)));
      terms *= load_bf16<kVector>(in + input);
#pragma unroll
      for (const float term : terms.at) sum += term;
    }
    sum = warp_reduce(sum, 4, Add{});
    if (lane_t() == 0) shrunk[warp_index()][r] = sum;
  }
  block_barrier();
  for (int r = thread_index(); r < rank; r += kLoraThreads) {
    for (int warp = 1; warp < kLoraWarps; ++warp) shrunk[0][r] += shrunk[warp][r];
  }
  block_barrier();

  const TileIndex up = change.up + expert * change.up_step;
  for (int output = thread_index() * 4; output < part.outputs; output += kLoraThreads * 4) {
    Columns<4> sums{};
#pragma unroll 4
    for (int r = 0; r < rank; r += 2) {
      const auto weights = load_bf16<kVector>(adapter.element<Bf16>(up, up_index(output, r, rank)));
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums.at[i] += weights.at[2 * i] * shrunk[0][r] + weights.at[2 * i + 1] * shrunk[0][r + 1];
    }
    Bf16* out = args.out + pair * args.outputs + part.first_output + output;
    sums *= change.scale;
    sums += load_bf16<4>(out);
    store_bf16(out, sums);
  }
}

__global__ void expert_activation_kernel(const __grid_constant__ ExpertActivationArgs args) {
  const int width = args.routing.shape.width;
  const size_t pair = blockIdx.x;
  for (int column = thread_index() * kVector; column < width; column += thread_count() * kVector) {
    auto gate = load_bf16<kVector>(args.in + 2 * pair * width + column);
    auto up = load_bf16<kVector>(args.in + (2 * pair + 1) * width + column);
    if (args.limit == 0) {
      apply_activation(args.function, gate);
    } else {
      const auto at_most_limit = [&](float x) { return x > args.limit ? args.limit : x; };  // it keeps NaN
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        gate.at[i] = at_most_limit(gate.at[i]);
        gate.at[i] *= sigmoid(args.sharpness * gate.at[i]);
        up.at[i] = 1 - at_most_limit(-at_most_limit(up.at[i]));
      }
    }
    gate *= up;
    store_bf16(args.out + pair * width + column, gate);
  }
}

__global__ void combine_kernel(const __grid_constant__ CombineArgs args) {
  const size_t row = blockIdx.x;
  const size_t chosen = args.routing.shape.chosen;
  for (int column = thread_index() * kVector; column < args.width; column += thread_count() * kVector) {
    Bf16* out = args.out + row * args.width + column;
    Columns<kVector> sum{};
    if (args.shared_gates != nullptr) {
      sum = load_bf16<kVector>(out);
      sum *= sigmoid(value_of(args.shared_gates[row * args.gate_stride]));
    }
    for (size_t pair = row * chosen; pair < (row + 1) * chosen; ++pair) {
      const Choice choice = args.routing.choices[pair];
      if (choice.expert == kNone) break;
      auto values = load_bf16<kVector>(args.results + pair * args.width + column);
      values *= choice.weight;
      sum += values;
    }
    store_bf16(out, sum);
  }
}

int pairs_of(const Routing& routing) { return routing.rows * routing.shape.chosen; }

}  // namespace

void route_rows(const RouteArgs& args, cudaStream_t stream) {
  const Routing& routing = args.routing;
  launch(choose_kernel, dim3(routing.rows), kWarpLanes, stream, args);
  launch(list_kernel, dim3(routing.shape.count), block_threads(routing.rows, kListThreads), stream, routing);
}

void multiply_experts(const ExpertProductArgs& args, cudaStream_t stream) {
  launch(expert_product_kernel,
         dim3(ceil_div(args.outputs, kProductWarps * kWarpOutputs), args.routing.shape.count),
         kProductWarps * kWarpLanes, stream, args);
}

void update_experts(const ExpertProductArgs& args, cudaStream_t stream) {
  launch(expert_update_kernel, dim3(pairs_of(args.routing), args.parts.count), kLoraThreads, stream, args);
}

void activate_experts(const ExpertActivationArgs& args, cudaStream_t stream) {
  launch(expert_activation_kernel, dim3(pairs_of(args.routing)),
         block_threads(args.routing.shape.width / kVector, kVectorThreads), stream, args);
}

void combine_experts(const CombineArgs& args, cudaStream_t stream) {
  launch(combine_kernel, dim3(args.routing.rows), block_threads(args.width / kVector, kVectorThreads), stream,
         args);
}

}  // namespace troupe::kernels::cuda
