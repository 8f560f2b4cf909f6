// What comes before and after attention. A thread has 8 elements of a padded head, so a head is 8, 16 or
// 32 lanes of one warp, or two warps.

#include "kernels/cuda/changes.cuh"

namespace troupe::kernels::cuda {
namespace {

constexpr int kHeadThreads = 256;

struct HeadPlace {
  int head;
  int element;
};

__device__ HeadPlace head_place(const HeadLayout& layout) {
  const int column = static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x) * kVector;
  return {column / layout.padded_size, column % layout.padded_size};
}

template <class Args>
void launch_over_heads(void (*kernel)(Args), int rows, int heads, cudaStream_t stream, const Args& args) {
  const int vectors = heads * args.layout.padded_size / kVector;
  const int threads = block_threads(vectors, kHeadThreads);
  launch(kernel, dim3(rows, ceil_div(vectors, threads)), threads, stream, args);
}

// The whole block calls this. Element e lies at [e % 8][e / 8], so that lanes fall in different banks.
__device__ void rotate(const AppendArgs& args, const TokenInfo& token, int element, bool rotated,
                       Columns<kVector>& values) {
  __shared__ float elements[kVector][kHeadThreads];
  __shared__ float2 turns[kVector][kMaxHeadSize / 2 / kVector];
  const int half = args.rope_size / 2;
  const float* frequencies = token.long_rope ? args.long_frequencies : args.frequencies;
  for (int i = thread_index(); i < half; i += thread_count()) {
    float sine;
    float cosine;
    sincosf(static_cast<float>(token.position) * frequencies[i], &sine, &cosine);
    turns[i % kVector][i / kVector] = {cosine * args.rope_scale, sine * args.rope_scale};
  }
#pragma unroll
  for (int i = 0; i < kVector; ++i) elements[i][thread_index()] = values.at[i];
  block_barrier();
  if (!rotated) return;

  const int first_of_head = thread_index() - element / kVector;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const int own = element + i;
    if (own >= args.rope_size) continue;
    const int other = own < half ? own + half : own - half;
    const int pair = min(own, other);
    const float2 turn = turns[pair % kVector][pair / kVector];
    const float partner = elements[other % kVector][first_of_head + other / kVector];
    values.at[i] = values.at[i] * turn.x + (own < half ? -partner : partner) * turn.y;
  }
}

// The whole block calls this.
__device__ float sum_over_head(float value, int padded_size) {
  __shared__ float of_warp[kHeadThreads / kWarpLanes];
  value = warp_reduce(value, min(padded_size / kVector, kWarpLanes), Add{});
  if (padded_size <= kWarpLanes * kVector) return value;
  if (lane_index() == 0) of_warp[warp_index()] = value;
  block_barrier();
  return value + of_warp[warp_index() ^ 1];
}

constexpr int appended_heads(const AppendArgs& args) {
  return args.layout.heads + (args.kv_source == KvSource::earlier_layer ? 0 : 2 * args.layout.kv_heads);
}

__global__ __launch_bounds__(kHeadThreads) void measure_kernel(const __grid_constant__ MeasureArgs args) {
  const int row = static_cast<int>(blockIdx.x);
  const bool keys = blockIdx.y == 1;
  const int first = keys ? args.layout.heads * args.layout.size : 0;
  const int width = (keys ? args.layout.kv_heads : args.layout.heads) * args.layout.size;
  float squares = 0;
  for (int column = first + thread_index() * kVector; column < first + width;
       column += kHeadThreads * kVector)
    squares +=
        sum_of_squares(finish(args.step, args.qkv, row, column, fetch<kVector>(args.qkv, row, column)), 0);
  squares = block_reduce(squares, 0.0F, Add{});
  if (thread_index() == 0) args.mean_squares[2 * row + blockIdx.y] = squares / width * args.share;
}

__global__ __launch_bounds__(kHeadThreads) void append_kernel(const __grid_constant__ AppendArgs args) {
  const HeadLayout& layout = args.layout;
  const int row = static_cast<int>(blockIdx.x);
  const TokenInfo token = args.step.tokens[row];
  const PageId page = args.kv_pages != nullptr ? args.kv_pages[row] : token.kv_page;
  if (token.kv_page == kNone) return;
  const HeadPlace place = head_place(layout);
  const int kv_head = place.head - layout.heads;
  const bool is_query = kv_head < 0;
  const bool is_query_or_key = kv_head < layout.kv_heads;
  const bool exists = place.head < appended_heads(args);
  const bool is_padding = place.element >= layout.size;

  Columns<kVector> values{};
  if (exists && !is_padding) {
    const bool from_key = !is_query_or_key && args.kv_source == KvSource::key_projection;
    const int column =
        args.first_column + (place.head - (from_key ? layout.kv_heads : 0)) * layout.size + place.element;
    values = finish(args.step, args.qkv, row, column, fetch<kVector>(args.qkv, row, column));
  }
  if (args.query_norm.weight != nullptr || args.key_norm.weight != nullptr) {
    const float squares = sum_over_head(sum_of_squares(values, 0), layout.padded_size);
    const NormView& norm = is_query ? args.query_norm : is_query_or_key ? args.key_norm : args.value_norm;
    if (exists && !is_padding && norm.weight != nullptr) {
      float mean_square = squares / layout.size;
      int column = place.element;
      if (args.mean_squares != nullptr) {
        mean_square = args.mean_squares[2 * row + (is_query ? 0 : 1)];
        column += is_query ? args.columns.first_query + place.head * layout.size
                           : args.columns.first_key + kv_head * layout.size;
      }
      const NormParameters parameters = read_norm(args.step, norm, token.pack, column);
      values *= rsqrtf(mean_square + norm.epsilon);
      values *= parameters.weight;
      values += parameters.bias;
    }
  }
  if (args.rope_size != 0) rotate(args, token, place.element, is_query_or_key, values);
  if (!exists) return;
  if (is_query) values *= args.query_scale;
  if (is_query && args.query_growth != 0)
    values *= 1 + args.query_growth * logf(static_cast<float>(1 + token.position / args.growth_period));

  if (args.kv_scales != nullptr)
    values *= is_query ? args.kv_scales[place.head / (layout.heads / layout.kv_heads)]
                       : 1 / args.kv_scales[kv_head];

  // Padding is written too: the page may hold NaN there.
  if (is_query) {
    const size_t head = static_cast<size_t>(row) * layout.heads + place.head;
    return store_bf16(args.queries + head * layout.padded_size + place.element, values);
  }
  const int slot = kv_head % layout.kv_heads * kPageTokens + token.position % kPageTokens;
  const size_t element =
      static_cast<size_t>(page) * args.kv.page_stride + slot * layout.padded_size + place.element;
  std::byte* to = (is_query_or_key ? args.kv.keys : args.kv.values) + element * element_bytes(args.kv.type);
  if (args.kv.type == KvType::bf16) return store_bf16(to, values);
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < kVector; ++i) words[i / 4] |= uint32_t{to_fp8(values.at[i])} << i % 4 * 8;
  store(to, uint2{words[0], words[1]});
}

// Weighs each chunk's result by its share of the softmax's sum.
__global__ void merge_kernel(const __grid_constant__ MergeArgs args) {
  const HeadLayout& layout = args.layout;
  const int first = args.slices.first_partial[blockIdx.x];
  const int end = args.slices.first_partial[blockIdx.x + 1];
  const HeadPlace place = head_place(layout);
  if (first == end || place.head >= layout.heads) return;
  const auto head_in = [&](int row) { return static_cast<size_t>(row) * layout.heads + place.head; };

  float largest = -INFINITY;
#pragma unroll 4
  for (int partial = first; partial < end; ++partial)
    largest = fmaxf(largest, args.log_sums[head_in(partial)]);
  Columns<kVector> sum{};
  float total = 0;
#pragma unroll 4
  for (int partial = first; partial < end; ++partial) {
    const float weight = exp2f(args.log_sums[head_in(partial)] - largest);
    auto values = load_bf16<kVector>(args.partials + head_in(partial) * layout.padded_size + place.element);
    values *= weight;
    sum += values;
    total += weight;
  }
  sum *= 1 / total;
  store_bf16(args.out + head_in(args.slices.first_token[blockIdx.x]) * layout.padded_size + place.element,
             sum);
  if (args.row_log_sums != nullptr && place.element == 0)
    args.row_log_sums[head_in(args.slices.first_token[blockIdx.x])] = largest + log2f(total);
}

__global__ void damp_kernel(const __grid_constant__ DampArgs args) {
  const HeadLayout& layout = args.layout;
  const HeadPlace place = head_place(layout);
  if (place.head >= layout.heads || place.element >= layout.size) return;
  const size_t head = size_t{blockIdx.x} * layout.heads + place.head;
  Bf16* elements = args.heads + head * layout.padded_size + place.element;
  auto values = load_bf16<kVector>(elements);
  if (args.sinks != nullptr) values *= sigmoid(args.log_sums[head] * 0.69314718F - args.sinks[place.head]);
  if (args.kv_scales != nullptr)
    values *= args.kv_scales[layout.kv_heads + place.head / (layout.heads / layout.kv_heads)];
  if (args.gates != nullptr) {
    const auto gates = load_bf16<kVector>(args.gates + size_t{blockIdx.x} * args.gate_stride +
                                          place.head * layout.size + place.element);
#pragma unroll
    for (int i = 0; i < kVector; ++i) values.at[i] *= sigmoid(gates.at[i]);
  }
  store_bf16(elements, values);
}

}  // namespace

void measure_heads(const MeasureArgs& args, int rows, cudaStream_t stream) {
  launch(measure_kernel, dim3(rows, 2), kHeadThreads, stream, args);
}

void append_heads(const AppendArgs& args, int rows, cudaStream_t stream) {
  launch_over_heads(append_kernel, rows, appended_heads(args), stream, args);
}

void damp_heads(const DampArgs& args, int rows, cudaStream_t stream) {
  launch_over_heads(damp_kernel, rows, args.layout.heads, stream, args);
}

void merge_partials(const MergeArgs& args, int slices, cudaStream_t stream) {
  launch_over_heads(merge_kernel, slices, args.layout.heads, stream, args);
}

}  // namespace troupe::kernels::cuda
