#pragma once

// All that the kernels ask of the hardware beyond plain C++. The tests put an emulation in its place.

#include <cuda_runtime.h>

#include <cstdint>

namespace troupe::kernels::cuda {

// One access of the whole T, at an address aligned to it.
template <class T>
__device__ __forceinline__ T load(const void* address) {
  return *static_cast<const T*>(address);
}

template <class T>
__device__ __forceinline__ void store(void* address, const T& value) {
  *static_cast<T*>(address) = value;
}

// 16 bytes that no running kernel writes.
__device__ __forceinline__ uint4 load_constant(const void* address) {
  return __ldg(static_cast<const uint4*>(address));
}

__device__ __forceinline__ void block_barrier() { __syncthreads(); }

// The whole warp calls this.
__device__ __forceinline__ uint32_t shuffle_xor(uint32_t value, int lanes) {
  return __shfl_xor_sync(0xFFFFFFFF, value, lanes);
}

__device__ __forceinline__ float fast_exp(float x) { return __expf(x); }

__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// a * b + c, rounded once
__device__ __forceinline__ uint32_t fma_bf16_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Byte i of the result is the one of these eight that hex digit i of `digits` names. Digits are below 8.
__device__ __forceinline__ uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t digits) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(digits));
  return bytes;
}

// c[16, 8] += a[16, 16] * b[16, 8], by the whole warp. With g = lane / 4 and t = lane % 4, a lane holds
//   a: the pairs at (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8)
//   b: the pairs at (2t, g), (2t + 8, g), which run down a column
//   c: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
__device__ __forceinline__ void mma(float (&c)[4], uint4 a, uint2 b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

}  // namespace troupe::kernels::cuda
