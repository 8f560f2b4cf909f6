#pragma once

#include "kernels/cuda/launches.h"
#include "kernels/cuda/packed_products.h"
#include "kernels/cuda/resources.h"

namespace troupe::kernels::cuda {

// A layer of experts. The routing stays on the device and no grid depends on it, so a graph replays it.
class ExpertMixer {
 public:
  ExpertMixer(const Capacity& capacity, PackedProducts& packed, cudaStream_t stream);

  // None of the three arrays may have an open sum: call Projections::finish first.
  void mix(const Step& step, const Experts& experts, const DeviceRows& scores, const DeviceRows& in,
           DeviceRows& out);

 private:
  void multiply(const Step& step, const Routing& routing, const Linear& linear, const Bf16* in,
                int pairs_per_input, Bf16* out);

  ExpertShape shape_;
  PackedProducts& packed_;
  cudaStream_t stream_;
  DeviceArray<Choice> choices_;
  DeviceArray<int> pairs_;
  DeviceArray<int> counts_;
  // These have a row for each pair.
  DeviceArray<Bf16> widened_;
  DeviceArray<Bf16> activated_;
  DeviceArray<Bf16> results_;
};

}  // namespace troupe::kernels::cuda
