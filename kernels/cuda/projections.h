#pragma once

#include <optional>

#include "kernels/cuda/launches.h"
#include "kernels/cuda/matmul.h"
#include "kernels/cuda/packed_products.h"
#include "kernels/cuda/resources.h"

namespace troupe::kernels::cuda {

// Linear layers and the head. A layer's low-rank update depends only on its input, so it runs on a second
// stream beside the base product, and the kernel that reads the result adds the two. Until then the layer's
// result is an open sum, of which there is at most one.
class Projections {
 public:
  Projections(const Capacity& capacity, PackedProducts& packed, int multiprocessors, cudaStream_t stream,
              bool overlap);

  // While setting up, for each width of activations.
  void make_room(int width);

  void start(const Step& step, const Linear& linear, const DeviceRows& in, DeviceRows& out);
  // How the next kernel must read `rows`. An open sum in other rows is first finished in place.
  RowSource read(const Step& step, const DeviceRows& rows);
  // Forgets the open sum of a step that failed halfway.
  void reset();
  // Finishes any open sum in place.
  void finish(const Step& step);
  void activate(const Step& step, Activation function, const DeviceRows& in, DeviceRows& out);

  // Leaves out the bias, the gain and the shift, which sample_rows applies.
  void compute_logits(const Step& step, const Linear& head, const Bf16* in, float* logits);

 private:
  struct OpenSum {
    DeviceRows* rows;
    RowSource source;
    std::optional<LoraArgs> shrunk;  // its expand is still to be launched
  };

  LoraArgs lora_args(const Step& step, const Parts& parts, const Bf16* in, int inputs) const;
  void order(cudaStream_t first, cudaStream_t then);
  bool can_fuse(const Step& step, const DeviceRows& in, const DeviceRows& out) const;

  const Capacity& capacity_;
  PackedProducts& packed_;
  int max_blocks_;
  cudaStream_t stream_;
  Stream own_stream_;
  cudaStream_t lora_stream_;
  Event handover_ = make_event();
  Matmul matmul_;
  DeviceArray<float> scratch_;
  DeviceArray<Bf16> delta_;
  int delta_width_ = 0;
  std::optional<OpenSum> open_;
};

}  // namespace troupe::kernels::cuda
