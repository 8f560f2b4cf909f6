#pragma once

// Found in place of kernels/cuda/ptx.cuh. lanes.cpp has the operations that span threads.

#include <cuda_runtime.h>

#include <cstring>

#include "kernels/bf16.h"

namespace troupe::kernels::cuda {

template <class T>
void require_alignment(const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % alignof(T) != 0) emulator::fault("misaligned address");
}

template <class T>
T load(const void* address) {
  require_alignment<T>(address);
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
void store(void* address, const T& value) {
  require_alignment<T>(address);
  std::memcpy(address, &value, sizeof value);
}

inline uint4 load_constant(const void* address) { return load<uint4>(address); }

inline float fast_exp(float x) { return std::exp(x); }

inline uint32_t pack_bf16(float low, float high) {
  return to_bf16(low).bits | uint32_t{to_bf16(high).bits} << 16;
}

inline uint32_t fma_bf16_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    const auto of = [shift](uint32_t pair) { return __uint_as_float(pair >> shift << 16); };
    return of(a) * of(b) + of(c);  // the product of two bf16 values is exact
  };
  return pack_bf16(half(0), half(16));
}

inline uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t digits) {
  if ((digits & 0x8888) != 0) emulator::fault("prmt would spread a sign");
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (digits >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

void block_barrier();
uint32_t shuffle_xor(uint32_t value, int lanes);
void mma(float (&c)[4], uint4 a, uint2 b);

}  // namespace troupe::kernels::cuda
