#include "kernels/cuda/packed_products.h"

#include <algorithm>
#include <stdexcept>

namespace troupe::kernels::cuda {
namespace {

// Widening moves about five bytes for each weight, which only many rows repay through cuBLASLt's speed.
constexpr int kLongPrefillRows = 512;

}  // namespace

PackedProducts::PackedProducts(const Capacity& capacity, cudaStream_t stream)
    : capacity_(capacity), stream_(stream) {
  if (capacity.widened_elements == 0) return;
  widened_ = allocate_zeros<Bf16>(capacity.widened_elements, stream);
  partial_sums_ = allocate_zeros<float>(kPartialSums, stream);
  if (capacity.reordered_elements > 0) reordered_ = allocate_zeros<Bf16>(capacity.reordered_elements, stream);
}

const Bf16* PackedProducts::reordered(const DeviceMatrix& weight, const Bf16* in, int rows,
                                      const Choice* choices, int pairs_per_input) {
  if (size_t{1} * rows * weight.packed.inputs > capacity_.reordered_elements)
    throw std::runtime_error("a matrix has more reordered inputs than the back end's options say");
  reorder_inputs({weight.input_order, choices, in, weight.inputs, pairs_per_input, weight.packed.inputs,
                  reordered_.get()},
                 rows, stream_);
  return reordered_.get();
}

void PackedProducts::multiply(const Step& step, const DeviceMatrix& weight, const Bf16* in, DeviceRows& out,
                              Matmul& matmul) {
  const int rows = step.shape().rows;
  if (weight.input_order != nullptr) in = reordered(weight, in, rows);
  if (rows <= kLongPrefillRows || step.shape().prefill_blocks == 0) {
    return multiply_packed({.weight = weight.packed,
                            .outputs = weight.outputs,
                            .in = in,
                            .rows = rows,
                            .out = out.values.get(),
                            .stride = out.width,
                            .partial_sums = partial_sums_.get()},
                           stream_);
  }
  const int inputs = weight.packed.inputs;
  const int slab = static_cast<int>(capacity_.widened_elements / inputs) / kSlabOutputs * kSlabOutputs;
  for (int first = 0; first < weight.outputs; first += slab) {
    const int outputs = std::min(slab, weight.outputs - first);
    widen(weight.packed, first, outputs, widened_.get(), stream_);
    matmul.run({rows, inputs, outputs, out.width, CUDA_R_16BF}, in, widened_.get(), out.values.get() + first,
               stream_);
  }
}

void PackedProducts::multiply_experts(const DeviceMatrix& weight, const ExpertProductArgs& product) {
  const Routing& routing = product.routing;
  PackedProductArgs args{.weight = weight.packed,
                         .outputs = product.outputs,
                         .in = product.in,
                         .rows = routing.rows,
                         .out = product.out,
                         .stride = product.outputs,
                         .routing = routing,
                         .pairs_per_input = product.pairs_per_input,
                         .bias = product.bias};
  if (weight.input_order != nullptr) {
    args.in = reordered(weight, args.in, routing.rows * routing.shape.chosen, routing.choices,
                        args.pairs_per_input);
    args.pairs_per_input = 1;
  }
  multiply_packed_experts(args, stream_);
}

}  // namespace troupe::kernels::cuda
