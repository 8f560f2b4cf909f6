#include "kernels/cuda/expert_mixer.h"

namespace troupe::kernels::cuda {

ExpertMixer::ExpertMixer(const Capacity& capacity, PackedProducts& packed, cudaStream_t stream)
    : shape_(capacity.experts),
      packed_(packed),
      stream_(stream),
      choices_(allocate_zeros<Choice>(capacity.pairs(), stream)),
      pairs_(allocate_zeros<int>(shape_.count * capacity.rows, stream)),
      counts_(allocate_zeros<int>(shape_.count, stream)),
      widened_(allocate_zeros<Bf16>(capacity.pairs() * 2 * shape_.width, stream)),
      activated_(allocate_zeros<Bf16>(capacity.pairs() * shape_.width, stream)),
      results_(allocate_zeros<Bf16>(capacity.pairs() * capacity.hidden, stream)) {}

void ExpertMixer::mix(const Step& step, const Experts& experts, const DeviceRows& scores,
                      const DeviceRows& in, DeviceRows& out) {
  const Routing routing{shape_, step.shape().rows, choices_.get(), pairs_.get(), counts_.get()};
  route_rows({step.view, routing, scores.values.get(), scores.width, experts.softmax_over_all,
              floats_of(experts.scales)},
             stream_);
  multiply(step, routing, experts.gate_and_up, in.values.get(), shape_.chosen, widened_.get());
  activate_experts(
      {routing, experts.activation, experts.limit, experts.sharpness, widened_.get(), activated_.get()},
      stream_);
  multiply(step, routing, experts.down, activated_.get(), 1, results_.get());
  const Bf16* shared_gates = experts.shared_gate ? scores.values.get() + *experts.shared_gate : nullptr;
  combine_experts({routing, results_.get(), shared_gates, scores.width, out.width, out.values.get()},
                  stream_);
}

void ExpertMixer::multiply(const Step& step, const Routing& routing, const Linear& linear, const Bf16* in,
                           int pairs_per_input, Bf16* out) {
  const DeviceMatrix& weight = on_device(*linear.weight);
  ExpertProductArgs args{.step = step.view,
                         .routing = routing,
                         .weights = weight.values.get(),
                         .bias = floats_of(linear.bias),
                         .inputs = weight.inputs,
                         .outputs = weight.outputs / shape_.count,
                         .in = in,
                         .pairs_per_input = pairs_per_input,
                         .out = out};
  for (const LinearPart& part : linear.parts) {
    if (step.may_have(part.site, kLowRank)) args.parts.of[args.parts.count++] = part;
  }
  if (weight.packed_bytes) {
    packed_.multiply_experts(weight, args);
  } else {
    multiply_experts(args, stream_);
  }
  if (args.parts.count > 0) update_experts(args, stream_);
}

}  // namespace troupe::kernels::cuda
