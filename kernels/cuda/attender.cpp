#include "kernels/cuda/attender.h"

#include <numbers>

namespace troupe::kernels::cuda {

NormView view_of(const Norm& norm) {
  return {floats_of(norm.weight), floats_of(norm.bias), norm.epsilon, norm.site,
          norm.kind == NormKind::layer};
}

Attender::Attender(const Capacity& capacity, cudaStream_t stream)
    : capacity_(capacity),
      stream_(stream),
      queries_(allocate_zeros<Bf16>(capacity.head_elements(capacity.rows), stream)),
      partials_(allocate_zeros<Bf16>(capacity.head_elements(capacity.partials), stream)),
      log_sums_(allocate_zeros<float>(capacity.partials * capacity.layout.heads, stream)),
      row_log_sums_(allocate_zeros<float>(capacity.rows * capacity.layout.heads, stream)),
      mean_squares_(allocate_zeros<float>(2 * capacity.rows, stream)) {
  if (capacity.pads_heads())
    padded_out_ = allocate_zeros<Bf16>(capacity.head_elements(capacity.rows), stream);
  prepare_paged_attention(capacity.layout.padded_size, capacity.kv_type);
  if (capacity.global_layout.kv_heads > 0)
    prepare_paged_attention(capacity.global_layout.padded_size, capacity.kv_type);
}

KvView Attender::kv_of(const Step& step, const Attention& attention) const {
  const HeadLayout& layout = layout_of(attention);
  const size_t key_bytes =
      element_bytes(capacity_.kv_type) * layout.kv_heads * kPageTokens * layout.padded_size;
  std::byte* keys = step.view.pool + 2 * key_bytes * attention.layer;
  return {capacity_.kv_type, keys, keys + key_bytes, capacity_.page_elements};
}

const float* Attender::kv_scales_of(const Attention& attention) const {
  return capacity_.kv_type == KvType::fp8 ? floats_of(attention.kv_scales) : nullptr;
}

float* Attender::measure(const Step& step, const RowSource& qkv, int shards) {
  measure_heads({step.view, qkv, capacity_.layout, 1.0F / static_cast<float>(shards), mean_squares_.get()},
                step.shape().rows, stream_);
  return mean_squares_.get();
}

void Attender::append(const Step& step, const Attention& attention, const RowSource& qkv) {
  const Rope rope = attention.rope.value_or(Rope{});
  const int group = attention.cache_group;
  const HeadLayout& layout = layout_of(attention);
  append_heads(
      {.step = step.view,
       .qkv = qkv,
       .layout = layout,
       .query_norm = view_of(attention.query_norm.value_or(Norm{})),
       .key_norm = view_of(attention.key_norm.value_or(Norm{})),
       .value_norm = view_of(attention.value_norm.value_or(Norm{})),
       .kv_source = attention.kv_source,
       .first_column = attention.gated ? layout.heads * layout.size : 0,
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
       .kv = kv_of(step, attention),
       .kv_scales = kv_scales_of(attention),
       .kv_pages = group == 0 ? nullptr : step.arrays.later_kv_pages + (group - 1) * step.shape().rows},
      step.shape().rows, stream_);
}

void Attender::attend(const Step& step, const Attention& attention, const RowSource& qkv, DeviceRows& out) {
  append(step, attention, qkv);

  const StepShape& shape = step.shape();
  const HeadLayout& layout = layout_of(attention);
  const bool padded = layout.size != layout.padded_size;
  Bf16* result = padded ? padded_out_.get() : out.values.get();
  const int first_block = attention.global_heads ? shape.decode_blocks + shape.prefill_blocks : 0;
  const int decode_blocks = attention.global_heads ? shape.global_decode_blocks : shape.decode_blocks;
  const int prefill_blocks = attention.global_heads ? shape.global_prefill_blocks : shape.prefill_blocks;
  const auto work_from = [&work = step.arrays.work](int block) {
    return AttentionWork{work.slice + block, work.tile + block, work.chunk + block, work.valid + block};
  };
  SliceArrays slices = step.arrays.slices;
  slices.slices += (attention.cache_group + 1) * shape.slices;
  slices.first_page += attention.cache_group * (shape.slices + 1);
  const PagedAttentionArgs common{.layout = layout,
                                  .queries = queries_.get(),
                                  .kv = kv_of(step, attention),
                                  .pages = step.view.pages,
                                  .slices = slices,
                                  .slice_count = shape.slices,
                                  .work = work_from(first_block),
                                  .soft_cap = attention.soft_cap * std::numbers::log2e_v<float>,
                                  .window = attention.window,
                                  .out = result,
                                  .log_sums = attention.sinks ? row_log_sums_.get() : nullptr};
  if (decode_blocks > 0) {
    PagedAttentionArgs args = common;
    args.blocks = decode_blocks;
    args.split = shape.split_keys;
    if (args.split) {
      args.out = partials_.get();
      args.log_sums = log_sums_.get();
    }
    paged_attention(args, stream_);
    if (args.split)
      merge_partials({args.slices, layout, args.out, args.log_sums, result, common.log_sums}, shape.slices,
                     stream_);
  }
  if (prefill_blocks > 0) {
    PagedAttentionArgs args = common;
    args.work = work_from(first_block + decode_blocks);
    args.blocks = prefill_blocks;
    args.prefill = true;
    paged_attention(args, stream_);
  }
  if (attention.sinks || attention.gated || kv_scales_of(attention) != nullptr) {
    damp_heads({layout, floats_of(attention.sinks), common.log_sums, attention.gated ? qkv.rows : nullptr,
                qkv.width, kv_scales_of(attention), result},
               shape.rows, stream_);
  }
  if (padded) {
    gather_rows(
        {result, layout.padded_size, nullptr, out.values.get(), layout.size, shape.rows * layout.heads},
        stream_);
  }
}

}  // namespace troupe::kernels::cuda
