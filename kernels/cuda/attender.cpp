#include "kernels/cuda/attender.h"

#include <numbers>

namespace troupe::kernels::cuda {

NormView view_of(const Norm& norm) {
  return {floats_of(norm.weight), floats_of(norm.bias), norm.epsilon, norm.site,
          norm.kind == NormKind::layer};
}

Attender::Attender(const Capacity& capacity, cudaStream_t stream)
    : layout_(capacity.layout),
      key_elements_(capacity.key_elements),
      page_stride_(capacity.page_elements),
      stream_(stream),
      queries_(allocate_zeros<Bf16>(capacity.head_elements(capacity.rows), stream)),
      partials_(allocate_zeros<Bf16>(capacity.head_elements(capacity.partials), stream)),
      log_sums_(allocate_zeros<float>(capacity.partials * layout_.heads, stream)),
      mean_squares_(allocate_zeros<float>(2 * capacity.rows, stream)) {
  if (layout_.size != layout_.padded_size)
    padded_out_ = allocate_zeros<Bf16>(capacity.head_elements(capacity.rows), stream);
  prepare_paged_attention(layout_.padded_size);
}

KvView Attender::kv_of(const Step& step, int layer) const {
  Bf16* keys = reinterpret_cast<Bf16*>(step.view.pool) + size_t{2} * layer * key_elements_;
  return {keys, keys + key_elements_, page_stride_};
}

float* Attender::measure(const Step& step, const RowSource& qkv, int shards) {
  measure_heads({step.view, qkv, layout_, 1.0F / static_cast<float>(shards), mean_squares_.get()},
                step.shape().rows, stream_);
  return mean_squares_.get();
}

void Attender::append(const Step& step, const Attention& attention, const RowSource& qkv) {
  const Rope rope = attention.rope.value_or(Rope{});
  const int group = attention.cache_group;
  append_heads(
      {.step = step.view,
       .qkv = qkv,
       .layout = layout_,
       .query_norm = view_of(attention.query_norm.value_or(Norm{})),
       .key_norm = view_of(attention.key_norm.value_or(Norm{})),
       .mean_squares = attention.joint_norms ? mean_squares_.get() : nullptr,
       .columns = attention.joint_norms.value_or(HeadColumns{}),
       .rope_size = rope.size,
       .frequencies = floats_of(rope.frequencies),
       .long_frequencies = floats_of(rope.long_frequencies),
       .rope_scale = rope.scale,
       .query_scale = attention.scale * std::numbers::log2e_v<float>,
       .query_growth = rope.query_growth,
       .growth_period = rope.growth_period,
       .queries = queries_.get(),
       .kv = kv_of(step, attention.layer),
       .kv_pages = group == 0 ? nullptr : step.arrays.later_kv_pages + (group - 1) * step.shape().rows},
      step.shape().rows, stream_);
}

void Attender::attend(const Step& step, const Attention& attention, const RowSource& qkv, DeviceRows& out) {
  append(step, attention, qkv);

  const StepShape& shape = step.shape();
  Bf16* result = padded_out_ ? padded_out_.get() : out.values.get();
  SliceArrays slices = step.arrays.slices;
  slices.slices += attention.cache_group * shape.slices;
  slices.first_page += attention.cache_group * (shape.slices + 1);
  const PagedAttentionArgs common{.layout = layout_,
                                  .queries = queries_.get(),
                                  .kv = kv_of(step, attention.layer),
                                  .pages = step.view.pages,
                                  .slices = slices,
                                  .slice_count = shape.slices,
                                  .work = step.arrays.work,
                                  .soft_cap = attention.soft_cap * std::numbers::log2e_v<float>,
                                  .window = attention.window,
                                  .out = result};
  if (shape.decode_blocks > 0) {
    PagedAttentionArgs args = common;
    args.blocks = shape.decode_blocks;
    if (shape.split_keys) {
      args.out = partials_.get();
      args.log_sums = log_sums_.get();
    }
    paged_attention(args, stream_);
    if (shape.split_keys)
      merge_partials({args.slices, layout_, args.out, args.log_sums, result}, shape.slices, stream_);
  }
  if (shape.prefill_blocks > 0) {
    PagedAttentionArgs args = common;
    const int skipped = shape.decode_blocks;
    args.work = {args.work.slice + skipped, args.work.tile + skipped, args.work.chunk + skipped,
                 args.work.valid + skipped};
    args.blocks = shape.prefill_blocks;
    args.prefill = true;
    paged_attention(args, stream_);
  }
  if (padded_out_) {
    gather_rows(
        {result, layout_.padded_size, nullptr, out.values.get(), layout_.size, shape.rows * layout_.heads},
        stream_);
  }
}

}  // namespace troupe::kernels::cuda
