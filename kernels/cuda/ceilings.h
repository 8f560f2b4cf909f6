#pragma once

// What a GPU can do at best, for benchmarks. libtroupe_cuda.so exports it.

namespace troupe::kernels {

struct GpuCeilings {
  char name[256];
  double memory_bytes_per_second;  // of a copy within the device, counting both the read and the write
  double upload_bytes_per_second;  // from pinned memory
  double flops;                    // of a square bf16 product on random values
};

}  // namespace troupe::kernels

// `size` is the product's; the copy is of 16 such matrices. Failures are std::runtime_error.
extern "C" void troupe_cuda_measure_ceilings(int device, int size, troupe::kernels::GpuCeilings* ceilings);
