// Gated DeltaNet. Here a head's matrix lies as [value_size][key_size], and the history as [tap][channel].

#include "kernels/cuda/changes.cuh"

namespace troupe::kernels::cuda {
namespace {

constexpr int kHistory = kConvolutionTaps - 1;
constexpr int kHeadLanes = kMaxRecurrentHeadSize / kVector;
constexpr int kHeadsInBlock = kWarpLanes / kHeadLanes;
constexpr int kColumnLanes = 4;  // that share one column of a matrix
constexpr int kDeltaThreads = kTileWidth * kColumnLanes;
constexpr int kHistoryThreads = 128;

// A state is addressed as a pack is, and a vector of it never straddles a tile.
__device__ float* state_at(const StepView& step, int first_page, size_t offset) {
  return const_cast<float*>(PagedPack(step, first_page).element<float>(0, offset));
}

__device__ Columns<kVector> read_state(const StepView& step, const SequenceSlice& slice, size_t offset) {
  if (slice.first_position == 0) return {};
  return load<Columns<kVector>>(state_at(step, slice.first_source_page, offset));
}

__device__ size_t history_at(const RecurrenceArgs& args, int tap, int channel) {
  return args.shape.history_at(args.layer) + tap * args.shape.channels() + channel;
}

__device__ const Bf16* projected_row(const RecurrenceArgs& args, size_t row) {
  return args.projected + row * (args.shape.channels() + args.shape.value_width());
}

// `token` counts from the slice's first, and is negative for those before it.
__device__ Columns<kVector> input_at(const RecurrenceArgs& args, const SequenceSlice& slice, int token,
                                     int channel) {
  if (token < 0) return read_state(args.step, slice, history_at(args, kHistory + token, channel));
  return load_bf16<kVector>(projected_row(args, slice.first_token + token) + channel);
}

// The grid is rows by heads, and a thread has 8 elements of a head.
__device__ int own_head() { return static_cast<int>(blockIdx.y) * kHeadsInBlock + lane_index() / kHeadLanes; }
__device__ int own_element() { return lane_index() % kHeadLanes * kVector; }

__global__ void convolve_kernel(const __grid_constant__ RecurrenceArgs args) {
  const RecurrentShape& shape = args.shape;
  const int row = static_cast<int>(blockIdx.x);
  const TokenInfo token = args.step.tokens[row];
  if (token.kv_page == kNone) return;
  const SequenceSlice& slice = args.slices[token.slice];
  const int value_head = own_head() - 2 * shape.key_heads;
  const int size = value_head < 0 ? shape.key_size : shape.value_size;
  const int channel =
      (value_head < 0 ? own_head() * size : 2 * shape.key_width() + value_head * size) + own_element();
  const bool exists = value_head < shape.value_heads && own_element() < size;

  Columns<kVector> values{};
  if (exists) {
#pragma unroll
    for (int tap = 0; tap < kConvolutionTaps; ++tap) {
      auto terms = input_at(args, slice, row - slice.first_token - kHistory + tap, channel);
      terms *= load<Columns<kVector>>(args.convolution + tap * shape.channels() + channel);
      values += terms;
    }
    apply_activation(Activation::silu, values);
  }
  const float squares = warp_reduce(sum_of_squares(values, 0), kHeadLanes, Add{});
  if (value_head < 0) values *= rsqrtf(squares + 1e-6F);
  if (exists) store_bf16(args.convolved + static_cast<size_t>(row) * shape.channels() + channel, values);
}

// It follows the convolution, which reads what it overwrites. The grid is slices by pieces of the channels.
__global__ void history_kernel(const __grid_constant__ RecurrenceArgs args) {
  const SequenceSlice& slice = args.slices[blockIdx.x];
  const int channel = static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x) * kVector;
  if (slice.token_count == 0 || channel >= args.shape.channels()) return;
  for (int tap = 0; tap < kHistory; ++tap) {
    store(state_at(args.step, slice.first_state_page, history_at(args, tap, channel)),
          input_at(args, slice, slice.certain_count() - kHistory + tap, channel));
  }
}

// A block keeps 32 columns of one head's matrix in registers while a slice's tokens pass.
__global__ __launch_bounds__(kDeltaThreads) void delta_kernel(const __grid_constant__ RecurrenceArgs args) {
  constexpr int kPieces = kMaxRecurrentHeadSize / (kColumnLanes * kVector);
  const RecurrentShape& shape = args.shape;
  const SequenceSlice slice = args.slices[blockIdx.x];
  if (slice.token_count == 0) return;
  const int column = static_cast<int>(blockIdx.y) * kTileWidth + thread_index() / kColumnLanes;
  const int head = column / shape.value_size;
  const int first_query = head / (shape.value_heads / shape.key_heads) * shape.key_size;
  const size_t first_state = shape.matrix_at(args.layer, 0) + static_cast<size_t>(column) * shape.key_size;
  const auto for_each_piece = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int element = (i * kColumnLanes + thread_index() % kColumnLanes) * kVector;
      if (element < shape.key_size) visit(i, element);
    }
  };
  const auto dot = [](const Columns<kVector>& a, const Columns<kVector>& b) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kVector; ++i) sum += a.at[i] * b.at[i];
    return sum;
  };

  Columns<kVector> state[kPieces] = {};
  for_each_piece([&](int i, int element) { state[i] = read_state(args.step, slice, first_state + element); });
  for (int token = 0; token < slice.token_count; ++token) {
    const size_t row = slice.first_token + token;
    const Bf16* heads = args.convolved + row * shape.channels();
    Bf16Pairs<kVector> queries[kPieces] = {};
    Bf16Pairs<kVector> keys[kPieces] = {};
    for_each_piece([&](int i, int element) {
      queries[i] = load<Bf16Pairs<kVector>>(heads + first_query + element);
      keys[i] = load<Bf16Pairs<kVector>>(heads + shape.key_width() + first_query + element);
    });
    const float value = value_of(heads[2 * shape.key_width() + column]);
    const float strength = sigmoid(value_of(args.b[row * args.rate_stride + head]));
    const float a = value_of(args.a[row * args.rate_stride + head]) + args.step_bias[head];
    const float decay = expf(args.decay[head] * (a > 20 ? a : log1pf(expf(a))));

    float recalled = 0;
    for_each_piece([&](int i, int) { recalled += dot(state[i], unpack_bf16(keys[i])); });
    const float change = strength * (value - decay * warp_reduce(recalled, kColumnLanes, Add{}));
    float result = 0;
    for_each_piece([&](int i, int) {
      auto update = unpack_bf16(keys[i]);
      update *= change;
      state[i] *= decay;
      state[i] += update;
      result += dot(state[i], unpack_bf16(queries[i]));
    });
    result = warp_reduce(result, kColumnLanes, Add{}) * rsqrtf(static_cast<float>(shape.key_size));
    if (thread_index() % kColumnLanes == 0)
      args.out[row * shape.value_width() + column].bits = static_cast<uint16_t>(pack_bf16(result, 0));
    if (token + 1 != slice.certain_count()) continue;
    for_each_piece([&](int i, int element) {
      store(state_at(args.step, slice.first_state_page, first_state + element), state[i]);
    });
  }
}

__global__ void gated_norm_kernel(const __grid_constant__ RecurrenceArgs args) {
  const RecurrentShape& shape = args.shape;
  const size_t row = blockIdx.x;
  const bool exists = own_head() < shape.value_heads && own_element() < shape.value_size;
  const int column = own_head() * shape.value_size + own_element();
  Columns<kVector> values{};
  if (exists) values = load_bf16<kVector>(args.out + row * shape.value_width() + column);
  const float squares = warp_reduce(sum_of_squares(values, 0), kHeadLanes, Add{});
  if (!exists) return;
  auto gates = load_bf16<kVector>(projected_row(args, row) + shape.channels() + column);
  apply_activation(Activation::silu, gates);
  values *= rsqrtf(squares / shape.value_size + args.norm.epsilon);
  values *= read_norm(args.step, args.norm, args.step.tokens[row].pack, own_element()).weight;
  values *= gates;
  store_bf16(args.out + row * shape.value_width() + column, values);
}

}  // namespace

void run_recurrence(const RecurrenceArgs& args, int rows, int slices, cudaStream_t stream) {
  const RecurrentShape& shape = args.shape;
  launch(convolve_kernel, dim3(rows, ceil_div(2 * shape.key_heads + shape.value_heads, kHeadsInBlock)),
         kWarpLanes, stream, args);
  launch(history_kernel, dim3(slices, ceil_div(shape.channels(), kHistoryThreads * kVector)), kHistoryThreads,
         stream, args);
  launch(delta_kernel, dim3(slices, shape.value_width() / kTileWidth), kDeltaThreads, stream, args);
  launch(gated_norm_kernel, dim3(rows, ceil_div(shape.value_heads, kHeadsInBlock)), kWarpLanes, stream, args);
}

}  // namespace troupe::kernels::cuda
