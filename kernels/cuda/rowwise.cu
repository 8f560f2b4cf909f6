// Embeddings, norms and activations. Those that follow a linear layer finish its sum as they read it.

#include "kernels/cuda/changes.cuh"

namespace troupe::kernels::cuda {
namespace {

constexpr int kRowThreads = 256;
constexpr int kNormThreads = 512;

// Each thread of these kernels has one vector: the grid is rows by pieces of a row.
__device__ int vector_column() { return static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x) * kVector; }

template <class Args>
void launch_over_vectors(void (*kernel)(Args), int rows, int width, cudaStream_t stream, const Args& args) {
  const int threads = block_threads(width / kVector, kRowThreads);
  launch(kernel, dim3(rows, ceil_div(width / kVector, threads)), threads, stream, args);
}

__device__ int find_replaced_row(const PagedPack& adapter, const SiteChange& change, int id) {
  int low = 0;
  int high = static_cast<int>(change.row_count);
  while (low < high) {
    const int middle = (low + high) / 2;
    const int found = *adapter.element<int32_t>(change.row_ids, middle);
    if (found == id) return middle;
    low = found < id ? middle + 1 : low;
    high = found < id ? high : middle;
  }
  return kNone;
}

// up * down[:, id]. A tile of `up` holds each output's pair of ranks side by side.
__device__ Columns<kVector> embedding_update(const PagedPack& adapter, const SiteChange& change, int id,
                                             int column) {
  const auto down = [&](uint32_t r) {
    return value_of(*adapter.element<Bf16>(change.down, down_index(r, id, change.inputs)));
  };
  Columns<kVector> sum{};
  for (uint32_t r = 0; r < change.rank; r += 2) {
    const float even = down(r);
    const float odd = down(r + 1);
    const Bf16* up = adapter.element<Bf16>(change.up, up_index(column, r, change.rank));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Columns<kVector> pairs = load_bf16<kVector>(up + half * kVector);
#pragma unroll
      for (int i = 0; i < 4; ++i) sum.at[4 * half + i] += pairs.at[2 * i] * even + pairs.at[2 * i + 1] * odd;
    }
  }
  sum *= change.scale;
  return sum;
}

__global__ void embed_kernel(const __grid_constant__ EmbedArgs args) {
  if (vector_column() >= args.out_width) return;
  Bf16* out = args.out + size_t{blockIdx.x} * args.out_width + vector_column();
  const int column = vector_column() - args.first_column;
  if (column < 0 || column >= args.width) {
    if (!args.positions) store(out, uint4{});
    return;
  }
  const TokenInfo token = args.step.tokens[blockIdx.x];
  const int id = args.positions ? token.position : token.token;

  Columns<kVector> values{};
  if (id < args.entries)
    values = load_bf16<kVector>(args.table + static_cast<size_t>(id) * args.width + column);
  if (may_change(args.step, token.pack, args.site, kLowRank | kReplacedRows)) {
    const PagedPack adapter(args.step, token.pack);
    const SiteChange change = adapter.site(args.site);
    const int replaced = find_replaced_row(adapter, change, id);
    if (replaced != kNone) {
      values =
          load_bf16<kVector>(adapter.element<Bf16>(change.rows, down_index(replaced, column, args.width)));
    }
    if (id < static_cast<int>(change.inputs)) values += embedding_update(adapter, change, id, column);
  }
  apply_gain_and_shift(args.step, token.pack, args.site, column, values);
  values *= args.scale;
  if (args.positions) values += load_bf16<kVector>(out);
  store_bf16(out, values);
}

// A block holds its row in registers, kVectors to a thread.
template <int kVectors>
__global__ __launch_bounds__(kNormThreads) void norm_kernel(const __grid_constant__ NormArgs args) {
  const int row = static_cast<int>(blockIdx.x);
  const int width = args.in.width;
  const size_t first = static_cast<size_t>(row) * width;
  const auto for_each_vector = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int column = (i * thread_count() + thread_index()) * kVector;
      if (column < width) visit(i, column);
    }
  };

  Columns<kVector> values[kVectors] = {};
  NormParameters parameters[kVectors] = {};  // read now, so that their latency hides behind the row's
  float sum = 0;
  for_each_vector([&](int i, int column) {
    const auto fetched = fetch<kVector>(args.in, row, column);
    Bf16Pairs<kVector> residual{};
    if (args.residual != nullptr) residual = load<Bf16Pairs<kVector>>(args.residual + first + column);
    if (args.norm.weight != nullptr)
      parameters[i] = read_norm(args.step, args.norm, args.step.tokens[row].pack, column);
    values[i] = finish(args.step, args.in, row, column, fetched);
    if (args.residual != nullptr) {
      values[i] += unpack_bf16(residual);
      values[i] *= args.residual_scale;
      store_bf16(args.residual + first + column, values[i]);
    }
#pragma unroll
    for (const float x : values[i].at) sum += x;
  });

  if (args.norm.weight == nullptr) {
    for_each_vector([&](int i, int column) { store_bf16(args.out + first + column, values[i]); });
    return;
  }

  const float mean = args.norm.centred ? block_reduce(sum, 0.0F, Add{}) / width : 0;
  float squares = 0;
  for_each_vector([&](int i, int) { squares += sum_of_squares(values[i], mean); });
  const float scale = rsqrtf(block_reduce(squares, 0.0F, Add{}) / width + args.norm.epsilon);

  for_each_vector([&](int i, int column) {
#pragma unroll
    for (float& x : values[i].at) x = (x - mean) * scale;
    values[i] *= parameters[i].weight;
    values[i] += parameters[i].bias;
    store_bf16(args.out + first + column, values[i]);
  });
}

__global__ void activate_kernel(const __grid_constant__ ActivateArgs args) {
  const int row = static_cast<int>(blockIdx.x);
  const int column = vector_column();
  if (column >= args.width || (args.skip_lora_tiles && args.step.tokens[row].in_lora_tile)) return;
  const bool gated = args.in.width != args.width;
  const auto gate = fetch<kVector>(args.in, row, column);
  const auto up = fetch<kVector>(args.in, row, gated ? args.width + column : column);
  Columns<kVector> values = finish(args.step, args.in, row, column, gate);
  apply_activation(args.function, values);
  if (gated) values *= finish(args.step, args.in, row, args.width + column, up);
  store_bf16(args.out + static_cast<size_t>(row) * args.width + column, values);
}

__global__ void finish_kernel(const __grid_constant__ FinishArgs args) {
  const int row = static_cast<int>(blockIdx.x);
  const int column = vector_column();
  if (column >= args.in.width) return;
  store_bf16(args.out + static_cast<size_t>(row) * args.in.width + column,
             finish(args.step, args.in, row, column, fetch<kVector>(args.in, row, column)));
}

// A warp has a row.
__global__ void layer_input_kernel(const __grid_constant__ LayerInputArgs args) {
  const int row = static_cast<int>(blockIdx.x);
  const int width = args.gates.width;
  const size_t first = static_cast<size_t>(row) * args.stride;
  float squares = 0;
  for (int column = lane_index() * kVector; column < width; column += kWarpLanes * kVector)
    squares += sum_of_squares(load_bf16<kVector>(args.projected + first + column), 0);
  const float scale = rsqrtf(warp_reduce(squares, kWarpLanes, Add{}) / width + args.norm.epsilon);

  for (int column = lane_index() * kVector; column < width; column += kWarpLanes * kVector) {
    auto values = load_bf16<kVector>(args.projected + first + column);
    values *= scale;
    values *= read_norm(args.step, args.norm, args.step.tokens[row].pack, column).weight;
    values += load_bf16<kVector>(args.embedded + first + column);
    values *= 0.70710678F;
    auto gates = finish(args.step, args.gates, row, column, fetch<kVector>(args.gates, row, column));
    apply_activation(args.function, gates);
    values *= gates;
    store_bf16(args.out + static_cast<size_t>(row) * width + column, values);
  }
}

}  // namespace

void gate_layer_input_rows(const LayerInputArgs& args, int rows, cudaStream_t stream) {
  launch(layer_input_kernel, dim3(rows), kWarpLanes, stream, args);
}

void embed_rows(const EmbedArgs& args, int rows, cudaStream_t stream) {
  launch_over_vectors(embed_kernel, rows, args.out_width, stream, args);
}

void norm_rows(const NormArgs& args, int rows, cudaStream_t stream) {
  constexpr int kMostVectors = kMaxNormWidth / kVector / kNormThreads;
  const int vectors = args.in.width / kVector;
  launch(vectors <= kNormThreads ? norm_kernel<1> : norm_kernel<kMostVectors>, dim3(rows),
         block_threads(vectors, kNormThreads), stream, args);
}

void activate_rows(const ActivateArgs& args, int rows, cudaStream_t stream) {
  launch_over_vectors(activate_kernel, rows, args.width, stream, args);
}

void finish_rows(const FinishArgs& args, int rows, cudaStream_t stream) {
  launch_over_vectors(finish_kernel, rows, args.in.width, stream, args);
}

}  // namespace troupe::kernels::cuda
