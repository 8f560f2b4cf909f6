#pragma once

#include "kernels/cuda/launches.h"
#include "kernels/cuda/resources.h"

namespace troupe::kernels::cuda {

NormView view_of(const Norm& norm);

// A layer's attention: appends to the KV cache, attends, and merges what was split.
class Attender {
 public:
  Attender(const Capacity& capacity, cudaStream_t stream);

  // For joint norms, before attend(). The sum of what all `shards` return is two mean squares for each row.
  float* measure(const Step& step, const RowSource& qkv, int shards);
  void attend(const Step& step, const Attention& attention, const RowSource& qkv, DeviceRows& out);

 private:
  KvView kv_of(const Step& step, int layer) const;
  void append(const Step& step, const Attention& attention, const RowSource& qkv);

  HeadLayout layout_;
  uint32_t key_elements_;
  uint32_t page_stride_;
  cudaStream_t stream_;
  DeviceArray<Bf16> queries_;
  DeviceArray<Bf16> padded_out_;  // only if heads are padded
  DeviceArray<Bf16> partials_;
  DeviceArray<float> log_sums_;
  DeviceArray<float> mean_squares_;
};

}  // namespace troupe::kernels::cuda
