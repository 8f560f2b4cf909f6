#pragma once

// Launching, vectors of a few columns, and reductions in a fixed order.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "kernels/cuda/handles.h"
#include "kernels/cuda/launches.h"
#include "kernels/cuda/ptx.cuh"

namespace troupe::kernels::cuda {

template <class Args>
void launch(void (*kernel)(Args), dim3 blocks, int threads, cudaStream_t stream, Args args) {
  void* pointers[] = {&args};
  check(cudaLaunchKernel(kernel, blocks, dim3(threads), pointers, 0, stream), "launching a kernel");
}

// Whole warps for `work` threads' worth of work.
constexpr int block_threads(int work, int most) { return work < most ? round_up(work, kWarpLanes) : most; }

__device__ __forceinline__ int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int thread_count() { return static_cast<int>(blockDim.x); }
__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarpLanes); }
__device__ __forceinline__ int warp_index() { return static_cast<int>(threadIdx.x / kWarpLanes); }

// Reads a table's entry in one go. Field by field, each branch on one field would delay the load of the next.
template <class T>
__device__ __forceinline__ T load_whole(const T* entry) {
  uint4 vectors[sizeof(T) / sizeof(uint4)];
#pragma unroll
  for (size_t i = 0; i < sizeof(T) / sizeof(uint4); ++i) {
    vectors[i] = load_constant(reinterpret_cast<const uint4*>(entry) + i);
  }
  T value;
  memcpy(&value, vectors, sizeof(T));
  return value;
}

// Consecutive columns of a row. Eight are 16 bytes of bf16.
template <int N>
struct alignas(16) Columns {
  float at[N];
};
inline constexpr int kVector = 8;

template <int N>
struct alignas(2 * N) Bf16Pairs {
  uint32_t at[N / 2];
};

template <int N>
__device__ __forceinline__ Columns<N> unpack_bf16(const Bf16Pairs<N>& pairs) {
  Columns<N> values;
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    values.at[2 * i] = __uint_as_float(pairs.at[i] << 16);
    values.at[2 * i + 1] = __uint_as_float(pairs.at[i] & 0xFFFF0000);
  }
  return values;
}

template <int N>
__device__ __forceinline__ Columns<N> load_bf16(const void* address) {
  return unpack_bf16(load<Bf16Pairs<N>>(address));
}

template <int N>
__device__ __forceinline__ void store_bf16(void* address, const Columns<N>& values) {
  Bf16Pairs<N> pairs;
#pragma unroll
  for (int i = 0; i < N / 2; ++i) pairs.at[i] = pack_bf16(values.at[2 * i], values.at[2 * i + 1]);
  store(address, pairs);
}

template <int N>
__device__ __forceinline__ void operator+=(Columns<N>& values, const Columns<N>& other) {
#pragma unroll
  for (int i = 0; i < N; ++i) values.at[i] += other.at[i];
}

template <int N>
__device__ __forceinline__ void operator*=(Columns<N>& values, const Columns<N>& other) {
#pragma unroll
  for (int i = 0; i < N; ++i) values.at[i] *= other.at[i];
}

template <int N>
__device__ __forceinline__ void operator*=(Columns<N>& values, float factor) {
#pragma unroll
  for (int i = 0; i < N; ++i) values.at[i] *= factor;
}

template <int N>
__device__ __forceinline__ float sum_of_squares(const Columns<N>& values, float centre) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) sum += (values.at[i] - centre) * (values.at[i] - centre);
  return sum;
}

struct Add {
  __device__ float operator()(float a, float b) const { return a + b; }
};

// Combines over each aligned group of `lanes`. `combine` is commutative, so they all get the same bits.
template <class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, int lanes, Combine combine) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    uint32_t words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (uint32_t& word : words) word = shuffle_xor(word, distance);
    T other;
    memcpy(&other, words, sizeof(T));
    value = combine(value, other);
  }
  return value;
}

// Every thread gets the result. It is also a barrier.
template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, T identity, Combine combine) {
  __shared__ T of_warp[kWarpLanes];
  value = warp_reduce(value, kWarpLanes, combine);
  block_barrier();  // the reduction before this one may still be reading
  if (lane_index() == 0) of_warp[warp_index()] = value;
  block_barrier();
  value = lane_index() < thread_count() / kWarpLanes ? of_warp[lane_index()] : identity;
  return warp_reduce(value, kWarpLanes, combine);
}

}  // namespace troupe::kernels::cuda
