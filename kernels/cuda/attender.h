#pragma once

#include "kernels/cuda/launches.h"
#include "kernels/cuda/resources.h"

namespace troupe::kernels::cuda {

NormView view_of(const Norm& norm);

// A layer's attention: appends to the KV cache, attends, and merges what was split.
class Attender {
 public:
  Attender(const Capacity& capacity, cudaStream_t stream);

  // For joint norms, call this before attend(). Summed over all `shards`, the result holds each row's mean
  // square of its queries and of its keys.
  float* measure(const Step& step, const RowSource& qkv, int shards);
  // If the attention is gated, `qkv` is a finished sum.
  void attend(const Step& step, const Attention& attention, const RowSource& qkv, DeviceRows& out);

 private:
  const HeadLayout& layout_of(const Attention& attention) const {
    return attention.global_heads ? capacity_.global_layout : capacity_.layout;
  }
  KvView kv_of(const Step& step, const Attention& attention) const;
  const float* kv_scales_of(const Attention& attention) const;
  void append(const Step& step, const Attention& attention, const RowSource& qkv);

  const Capacity& capacity_;
  cudaStream_t stream_;
  DeviceArray<Bf16> queries_;
  DeviceArray<Bf16> padded_out_;  // only if heads are padded
  DeviceArray<Bf16> partials_;
  DeviceArray<float> log_sums_;
  DeviceArray<float> row_log_sums_;
  DeviceArray<float> mean_squares_;
};

}  // namespace troupe::kernels::cuda
