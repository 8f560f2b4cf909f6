// Kernels that only move or check data.

#include "kernels/cuda/lanes.cuh"
#include "kernels/direct_pages.h"

namespace troupe::kernels::cuda {
namespace {

constexpr int kCopyThreads = 256;

__global__ void transfer_kernel(const __grid_constant__ TransferArgs args) {
  const TransferArgs::Range& range = args.ranges[blockIdx.y];
  const size_t stride = size_t{gridDim.x} * blockDim.x * sizeof(uint4);
  for (size_t at = (blockIdx.x * blockDim.x + threadIdx.x) * sizeof(uint4); at < range.bytes; at += stride) {
    store(range.to + at, load<uint4>(range.from + at));
  }
}

__global__ void checksum_kernel(const __grid_constant__ ChecksumArgs args) {
  const size_t thread = blockIdx.x * blockDim.x + threadIdx.x;
  uint64_t sum = 0;
  for (size_t at = thread; at < args.count; at += size_t{gridDim.x} * blockDim.x) {
    sum += word_checksum(args.words[at], args.first_index + at);
  }
  args.sums[thread] += sum;
}

__global__ void resolve_kernel(const __grid_constant__ ResolveArgs args) {
  for (int row = thread_index(); row < args.count; row += thread_count()) {
    TokenId& token = args.tokens[row].token;
    if (token < 0) token = args.previous[pending_row(token)].chosen.token;
  }
}

__global__ void gather_kernel(const __grid_constant__ GatherArgs args) {
  const int vectors = args.width / kVector;
  const int index = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  const int row = index / vectors;
  if (row >= args.rows) return;
  const int column = index % vectors * kVector;
  const size_t source = args.samples != nullptr ? args.samples[row].row.token : row;
  store(args.to + static_cast<size_t>(row) * args.width + column,
        load<uint4>(args.from + source * args.from_stride + column));
}

}  // namespace

void transfer(const TransferArgs& args, cudaStream_t stream) {
  int vectors = 1;
  for (int i = 0; i < args.count; ++i) {
    vectors = std::max(vectors, static_cast<int>(args.ranges[i].bytes / sizeof(uint4)));
  }
  const dim3 blocks(std::min(ceil_div(vectors, kCopyThreads), 32), args.count);
  launch(transfer_kernel, blocks, block_threads(vectors, kCopyThreads), stream, args);
}

void add_checksums(const ChecksumArgs& args, cudaStream_t stream) {
  const int threads = static_cast<int>(std::min<size_t>(args.count, kChecksumThreads));
  launch(checksum_kernel, dim3(ceil_div(threads, kCopyThreads)), kCopyThreads, stream, args);
}

void resolve_pending_tokens(const ResolveArgs& args, cudaStream_t stream) {
  launch(resolve_kernel, dim3(1), block_threads(args.count, 1024), stream, args);
}

void gather_rows(const GatherArgs& args, cudaStream_t stream) {
  const int vectors = args.rows * (args.width / kVector);
  launch(gather_kernel, dim3(ceil_div(vectors, kCopyThreads)), kCopyThreads, stream, args);
}

}  // namespace troupe::kernels::cuda
