#pragma once

#include "kernels/cuda/launches.h"
#include "kernels/cuda/matmul.h"
#include "kernels/cuda/resources.h"

namespace troupe::kernels::cuda {

// Products with packed matrices, and the buffers that those need.
class PackedProducts {
 public:
  PackedProducts(const Capacity& capacity, cudaStream_t stream);

  void multiply(const Step& step, const DeviceMatrix& weight, const Bf16* in, DeviceRows& out,
                Matmul& matmul);
  void multiply_experts(const DeviceMatrix& weight, const ExpertProductArgs& product);

 private:
  // The rows, or the pairs with these choices, in the order of the weight's inputs.
  const Bf16* reordered(const DeviceMatrix& weight, const Bf16* in, int rows, const Choice* choices = nullptr,
                        int pairs_per_input = 1);

  const Capacity& capacity_;
  cudaStream_t stream_;
  DeviceArray<Bf16> widened_;
  DeviceArray<Bf16> reordered_;
  DeviceArray<float> partial_sums_;
};

}  // namespace troupe::kernels::cuda
