#include "kernels/cuda/ceilings.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <span>

#include "kernels/cuda/matmul.h"
#include "kernels/random.h"

namespace troupe::kernels::cuda {
namespace {

// The best of five means of ten, the first of which also warms up.
double best_seconds(cudaStream_t stream, const std::function<void()>& launch_once) {
  constexpr int kRepeats = 10;
  const Event began = make_event(cudaEventDefault);
  const Event ended = make_event(cudaEventDefault);
  double best = 1e9;
  for (int round = 0; round < 5; ++round) {
    record(began, stream);
    for (int i = 0; i < kRepeats; ++i) launch_once();
    record(ended, stream);
    synchronize(stream);
    best = std::min(best, seconds_between(began, ended) / kRepeats);
  }
  return best;
}

void measure(int size, GpuCeilings& ceilings) {
  const Stream stream = make_stream();
  const auto copy_seconds = [&](void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
    return best_seconds(stream.get(),
                        [&] { check(cudaMemcpyAsync(to, from, bytes, kind, stream.get()), "copying"); });
  };
  const size_t elements = static_cast<size_t>(size) * size;
  const size_t bytes = elements * sizeof(Bf16);

  // Zeros would draw less power and so run faster than any model does.
  const PinnedBytes host = allocate_pinned(bytes);
  const std::span values(reinterpret_cast<Bf16*>(host.get()), elements);
  for (size_t i = 0; i < elements; ++i) values[i] = to_bf16(sampling_uniform(i, 0) - 0.5F);
  const auto from = allocate_zeros<Bf16>(16 * elements, stream.get());
  const auto to = allocate_zeros<Bf16>(16 * elements, stream.get());

  ceilings.upload_bytes_per_second =
      bytes / copy_seconds(from.get(), host.get(), bytes, cudaMemcpyHostToDevice);
  ceilings.memory_bytes_per_second =
      2 * 16 * bytes / copy_seconds(to.get(), from.get(), 16 * bytes, cudaMemcpyDeviceToDevice);
  Matmul matmul;
  ceilings.flops =
      2.0 * elements * size / best_seconds(stream.get(), [&] {
        matmul.run({size, size, size, size, CUDA_R_16BF}, from.get(), from.get(), to.get(), stream.get());
      });
}

}  // namespace
}  // namespace troupe::kernels::cuda

void troupe_cuda_measure_ceilings(int device, int size, troupe::kernels::GpuCeilings* ceilings) {
  using troupe::kernels::cuda::check;
  check(cudaSetDevice(device), "selecting the GPU");
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "asking about the GPU");
  std::memcpy(ceilings->name, properties.name, sizeof ceilings->name);
  troupe::kernels::cuda::measure(size, *ceilings);
}
