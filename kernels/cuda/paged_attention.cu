// FlashInfer's paged attention kernel, on our own lists of work (step_tables.cpp).
//
// It is launched without FlashInfer's dispatcher, which would compile four sizes of KV tile for each kernel.
// The sizes below are the dispatcher's choice for an H100, and fit the 99 KiB that any sm_80 or later gives.

#include <flashinfer/attention/default_prefill_params.cuh>
#include <flashinfer/attention/prefill.cuh>
#include <flashinfer/attention/variant_helper.cuh>

#include "kernels/cuda/handles.h"
#include "kernels/cuda/launches.h"

namespace troupe::kernels::cuda {
namespace {

namespace fi = flashinfer;

template <class Kv>
constexpr KvType kTypeOf = sizeof(Kv) == 1 ? KvType::fp8 : KvType::bf16;

template <class Kv>
struct Params : fi::BatchPrefillPagedParams<nv_bfloat16, Kv, nv_bfloat16, int32_t> {
  const SequenceSlice* slices = nullptr;
  float inverse_cap = 0;
};

// The kernel takes a slice's lengths from here alone, so its pages may lie anywhere in the plan's list.
// The window is tested only in the tiles of keys that are masked anyway, so it needs no kernels of its own.
template <bool kCapped>
struct Scores : fi::AttentionVariantBase {
  uint32_t qo_len;
  uint32_t kv_len;
  uint32_t window_left;
  static constexpr float sm_scale_log2 = 1;  // the queries carry the scale

  template <class Params>
  __device__ Scores(const Params& params, uint32_t slice, uint8_t*) {
    qo_len = params.slices[slice].token_count;
    kv_len = params.slices[slice].first_position + qo_len;
    window_left = params.window_left >= 0 ? params.window_left : kv_len;
  }

  REGISTER_LOGITS_TRANSFORM(params, score, slice, query, key, head, kv_head, {
    return kCapped ? params.logits_soft_cap * fi::math::tanh(score * params.inverse_cap) : score;
  })

  REGISTER_LOGITS_MASK(params, slice, query, key, head, kv_head,
                       { return key + qo_len + window_left >= kv_len + query; })
};

struct Kernel {
  const void* function;
  dim3 threads;
  int shared_bytes;
};

// FlashInfer's own entry doesn't bound the blocks per multiprocessor, and ptxas then spills registers to fit
// one more.
template <class Traits>
__global__ __launch_bounds__(Traits::NUM_THREADS, 1) void attention_kernel(
    const __grid_constant__ Params<typename Traits::DTypeKV> params) {
  extern __shared__ uint8_t shared[];
  fi::BatchPrefillWithPagedKVCacheDevice<Traits>(
      params, reinterpret_cast<typename Traits::SharedStoragePaged&>(shared));
}

template <class Kv, class Variant, uint32_t kHeadSize, uint32_t kQueries, uint32_t kKeyFragments>
Kernel make_kernel() {
  // At 512, two warps share the queries and two the keys.
  constexpr bool kHalved = kQueries == 32;
  using Traits = fi::KernelTraits<fi::MaskMode::kCausal, kQueries, kHalved ? 1 : fi::get_num_mma_q(kQueries),
                                  kKeyFragments, kHeadSize / 16, kHeadSize / 16,
                                  kHalved ? 2 : fi::get_num_warps_q(kQueries),
                                  kHalved ? 2 : fi::get_num_warps_kv(kQueries), fi::PosEncodingMode::kNone,
                                  nv_bfloat16, Kv, nv_bfloat16, float, int32_t, Variant>;
  constexpr int kSharedBytes = sizeof(typename Traits::SharedStoragePaged);
  static_assert(!Traits::IsInvalid() && kSharedBytes <= 99 * 1024);
  return {reinterpret_cast<const void*>(attention_kernel<Traits>),
          dim3(kWarpLanes, Traits::NUM_WARPS_Q, Traits::NUM_WARPS_KV), kSharedBytes};
}

template <class Kv, class Variant, uint32_t kHeadSize>
Kernel kernel_of_size(bool prefill) {
  return prefill ? make_kernel<Kv, Variant, kHeadSize, prefill_tile_queries(kHeadSize, kTypeOf<Kv>), 4>()
                 : make_kernel<Kv, Variant, kHeadSize, kDecodeTileQueries, 256 / kHeadSize>();
}

template <class Kv, class Variant>
Kernel kernel_of_variant(int padded_size, bool prefill) {
  if (padded_size == 64) return kernel_of_size<Kv, Variant, 64>(prefill);
  return padded_size == 128 ? kernel_of_size<Kv, Variant, 128>(prefill)
                            : kernel_of_size<Kv, Variant, 256>(prefill);
}

template <class Kv>
Kernel choose_kernel(int padded_size, bool prefill, bool capped) {
  if (padded_size == 512) {  // no family caps the scores of such heads
    return prefill ? make_kernel<Kv, Scores<false>, 512, prefill_tile_queries(512, kTypeOf<Kv>), 1>()
                   : make_kernel<Kv, Scores<false>, 512, kDecodeTileQueries, 1>();
  }
  return capped ? kernel_of_variant<Kv, Scores<true>>(padded_size, prefill)
                : kernel_of_variant<Kv, Scores<false>>(padded_size, prefill);
}

nv_bfloat16* as_native(Bf16* values) { return reinterpret_cast<nv_bfloat16*>(values); }

template <class Kv>
void launch_attention(const PagedAttentionArgs& args, cudaStream_t stream) {
  const HeadLayout& layout = args.layout;
  const int64_t strides[] = {args.kv.page_stride, kPageTokens * layout.padded_size, layout.padded_size};
  Params<Kv> params;
  params.paged_kv = fi::paged_kv_t<Kv, int32_t>(
      layout.kv_heads, kPageTokens, layout.padded_size, args.slice_count, fi::QKVLayout::kHND,
      reinterpret_cast<Kv*>(args.kv.keys), reinterpret_cast<Kv*>(args.kv.values), strides,
      const_cast<PageId*>(args.pages), args.slices.first_page, /*last_page_len=*/nullptr);
  params.slices = args.slices.slices;

  params.q = as_native(args.queries);
  params.q_indptr = args.slices.first_token;
  params.q_stride_n = layout.heads * layout.padded_size;
  params.q_stride_h = layout.padded_size;
  params.num_qo_heads = layout.heads;
  params.group_size = fi::uint_fastdiv(layout.heads / layout.kv_heads);

  params.window_left = args.window - 1;
  params.logits_soft_cap = args.soft_cap;
  params.inverse_cap = args.soft_cap != 0 ? 1 / args.soft_cap : 0;

  params.request_indices = args.work.slice;
  params.qo_tile_indices = args.work.tile;
  params.kv_tile_indices = args.work.chunk;
  params.block_valid_mask = reinterpret_cast<bool*>(args.work.valid);
  params.padded_batch_size = args.blocks;
  params.kv_chunk_size_ptr = args.slices.chunk_tokens;

  params.partition_kv = args.split;
  params.o = as_native(args.out);
  params.o_indptr = params.partition_kv ? args.slices.first_partial : args.slices.first_token;
  params.lse = args.log_sums;

  const Kernel kernel = choose_kernel<Kv>(layout.padded_size, args.prefill, args.soft_cap != 0);
  void* pointers[] = {&params};
  check(cudaLaunchKernel(kernel.function, dim3(args.blocks, 1, layout.kv_heads), kernel.threads, pointers,
                         kernel.shared_bytes, stream),
        "launching attention");
}

}  // namespace

void prepare_paged_attention(int padded_size, KvType type) {
  const auto choose = type == KvType::fp8 ? choose_kernel<__nv_fp8_e4m3> : choose_kernel<nv_bfloat16>;
  for (const bool prefill : {false, true}) {
    for (const bool capped : {false, true}) {
      const Kernel kernel = choose(padded_size, prefill, capped);
      check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 kernel.shared_bytes),
            "loading the attention kernel");
    }
  }
}

void paged_attention(const PagedAttentionArgs& args, cudaStream_t stream) {
  (args.kv.type == KvType::fp8 ? launch_attention<__nv_fp8_e4m3> : launch_attention<nv_bfloat16>)(args,
                                                                                                  stream);
}

}  // namespace troupe::kernels::cuda
