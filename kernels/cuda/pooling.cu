// What is read from a prompt's last hidden state: the state itself, or a classifier's scores.

#include "kernels/cuda/changes.cuh"

namespace troupe::kernels::cuda {
namespace {

constexpr int kPoolingThreads = 256;

// A warp takes a label at a time.
__global__ __launch_bounds__(kPoolingThreads) void pooling_kernel(const __grid_constant__ PoolingArgs args) {
  const PooledInfo& info = args.rows[blockIdx.x];
  const Bf16* state = args.hidden + static_cast<size_t>(info.row.token) * args.width;
  float* values = args.values + info.first_value;
  if (info.row.labels == 0) {
    for (int i = thread_index(); i < args.width; i += thread_count()) values[i] = value_of(state[i]);
    return;
  }
  const PagedPack adapter(args.step, info.pack);
  const TileIndex matrix = adapter.site(args.site).score;
  for (int label = warp_index(); label < info.row.labels; label += thread_count() / kWarpLanes) {
    float sum = 0;
    for (int i = lane_index(); i < args.width; i += kWarpLanes)
      sum +=
          value_of(state[i]) * *adapter.element<float>(matrix, static_cast<size_t>(label) * args.width + i);
    sum = warp_reduce(sum, kWarpLanes, Add{});
    if (lane_index() == 0) values[label] = sum;
  }
}

}  // namespace

void pool_rows(const PoolingArgs& args, int rows, cudaStream_t stream) {
  launch(pooling_kernel, dim3(rows), block_threads(args.width, kPoolingThreads), stream, args);
}

}  // namespace troupe::kernels::cuda
