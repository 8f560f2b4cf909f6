#include "kernels/cuda/projections.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace troupe::kernels::cuda {
namespace {

// A few times what fits at once: enough that the hardware evens out items of unequal rank, and few enough
// that the empty ones of a recorded grid cost little.
constexpr int kBlocksPerMultiprocessor = 16;

bool any_part_has(const Step& step, std::span<const LinearPart> parts, int flags) {
  return std::ranges::any_of(parts, [&](const LinearPart& part) { return step.may_have(part.site, flags); });
}

LoraArgs with_tiles(LoraArgs args, const Step& step, TileUse use, int wave) {
  const TileLists::Wave& list = step.tables.lists[use].waves.at(wave);
  args.list = {step.arrays.tiles[use] + list.first, list.expected};
  return args;
}

}  // namespace

Projections::Projections(const Capacity& capacity, PackedProducts& packed, int multiprocessors,
                         cudaStream_t stream, bool overlap)
    : capacity_(capacity),
      packed_(packed),
      max_blocks_(kBlocksPerMultiprocessor * multiprocessors),
      stream_(stream),
      own_stream_(make_stream(Priority::high)),
      lora_stream_(overlap ? own_stream_.get() : stream),
      scratch_(allocate_zeros<float>(capacity.scratch_floats, stream)) {}

void Projections::make_room(int width) {
  if (width <= delta_width_) return;
  synchronize(stream_);
  delta_.reset();
  delta_ = allocate_zeros<Bf16>(static_cast<size_t>(capacity_.rows) * width, stream_);
  delta_width_ = width;
}

LoraArgs Projections::lora_args(const Step& step, const Parts& parts, const Bf16* in, int inputs) const {
  if (parts.count * ceil_div(inputs, kShrinkInputs) > capacity_.sums_per_rank) {
    throw std::runtime_error("a linear layer is wider than the model's shape says");
  }
  return {step.view, step.arrays.low_rank, {}, parts, in, inputs, scratch_.get(), max_blocks_};
}

// A wait is for the event as last recorded, so one event serves every handover.
void Projections::order(cudaStream_t first, cudaStream_t then) {
  if (first == then) return;
  record(handover_, first);
  check(cudaStreamWaitEvent(then, handover_.get(), 0), "ordering two streams");
}

void Projections::start(const Step& step, const Linear& linear, const DeviceRows& in, DeviceRows& out) {
  finish(step);
  const DeviceMatrix& weight = on_device(*linear.weight);
  OpenSum sum{&out, {out.values.get(), out.width, floats_of(linear.bias)}};
  if (any_part_has(step, linear.parts, kLowRank | kGainOrShift)) {
    for (const LinearPart& part : linear.parts) sum.source.parts.of[sum.source.parts.count++] = part;
  }

  if (step.shape().waves > 0 && any_part_has(step, linear.parts, kLowRank)) {
    const LoraArgs args = lora_args(step, sum.source.parts, in.values.get(), weight.inputs);
    order(stream_, lora_stream_);
    for (int wave = 0; wave < step.shape().waves; ++wave) {
      if (sum.shrunk) expand(*sum.shrunk, delta_.get(), out.width, lora_stream_);
      shrink(with_tiles(args, step, kShrink, wave), lora_stream_);
      sum.shrunk = with_tiles(args, step, kExpand, wave);
    }
  }
  if (weight.packed_bytes) {
    packed_.multiply(step, weight, in.values.get(), out, matmul_);
  } else {
    matmul_.run({step.shape().rows, weight.inputs, weight.outputs, out.width, CUDA_R_16BF}, in.values.get(),
                weight.values.get(), out.values.get(), stream_);
  }
  open_ = sum;
}

RowSource Projections::read(const Step& step, const DeviceRows& rows) {
  if (!open_ || open_->rows != &rows) {
    finish(step);
    return {rows.values.get(), rows.width};
  }
  OpenSum sum = *std::exchange(open_, std::nullopt);
  if (sum.shrunk) {
    expand(*sum.shrunk, delta_.get(), rows.width, lora_stream_);
    order(lora_stream_, stream_);
    sum.source.delta = delta_.get();
  }
  return sum.source;
}

void Projections::reset() {
  open_.reset();
  cudaStreamSynchronize(lora_stream_);
}

void Projections::finish(const Step& step) {
  if (!open_) return;
  DeviceRows& rows = *open_->rows;
  const RowSource source = read(step, rows);
  if (source.bias == nullptr && source.parts.count == 0) return;
  finish_rows({step.view, source, rows.values.get()}, step.shape().rows, stream_);
}

// Whether expand_and_activate can serve. Only a prefill gains by it: in a decode step the delta is small, and
// the expand does better beside the base product.
bool Projections::can_fuse(const Step& step, const DeviceRows& in, const DeviceRows& out) const {
  if (!open_ || open_->rows != &in || !open_->shrunk || in.width != 2 * out.width) return false;
  const Parts& parts = open_->source.parts;
  return step.shape().prefill_blocks > 0 && step.shape().waves == 1 &&
         step.tables.highest_rank <= kMostGatedRank &&
         (parts.count == 1 || (parts.count == 2 && parts.of[1].first_output == out.width));
}

void Projections::activate(const Step& step, Activation function, const DeviceRows& in, DeviceRows& out) {
  const std::optional<LoraArgs> fused =
      can_fuse(step, in, out) ? std::exchange(open_->shrunk, std::nullopt) : std::nullopt;
  ActivateArgs args{step.view, read(step, in), function, out.values.get(), out.width, fused.has_value()};
  if (fused) {
    Parts& parts = args.in.parts;
    if (!any_part_has(step, std::span(parts.of, parts.count), kGainOrShift)) parts.count = 0;
    order(lora_stream_, stream_);
    expand_and_activate(*fused, args, stream_);
    const auto in_tile = [](const TokenInfo& token) { return token.in_lora_tile || token.kv_page == kNone; };
    if (std::ranges::all_of(step.tables.tokens, in_tile)) return;
  }
  activate_rows(args, step.shape().rows, stream_);
}

void Projections::compute_logits(const Step& step, const Linear& head, const Bf16* in, float* logits) {
  const int stride = step.shape().logit_stride;
  const DeviceMatrix& weight = on_device(*head.weight);
  matmul_.run(
      {step.shape().sample_rows, weight.inputs, round_up(weight.outputs, kTileWidth), stride, CUDA_R_32F}, in,
      weight.values.get(), logits, stream_);

  const int site = head.parts.at(0).site;
  const LoraArgs args = lora_args(step, {{{site, 0, stride}}, 1}, in, weight.inputs);
  if (step.shape().head_rows) {
    multiply_replaced_rows(with_tiles(args, step, kHeadRows, 0), logits, stride, stream_);
  }
  if (!step.may_have(site, kLowRank)) return;
  for (int wave = 0; wave < step.shape().head_waves; ++wave) {
    shrink(with_tiles(args, step, kHeadShrink, wave), stream_);
    expand_into_logits(with_tiles(args, step, kHeadExpand, wave), logits, stride, stream_);
  }
}

}  // namespace troupe::kernels::cuda
