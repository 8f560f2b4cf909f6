// Plain loops in place of kernels/cuda/paged_attention.cu. Each block of the work list reads the keys and
// writes the rows that FlashInfer's would, so a wrong list gives a wrong answer here too.

#include <algorithm>
#include <vector>

#include "kernels/cuda/handles.h"
#include "kernels/cuda/launches.h"

namespace troupe::kernels::cuda {
namespace {

// FlashInfer's stand-in for -infinity.
constexpr float kMaskedScore = -5e4;

struct KeyRange {
  int first;
  int end;
};

float cached(const KvView& kv, const std::byte* first, size_t index) {
  if (kv.type == KvType::bf16) return to_float(reinterpret_cast<const Bf16*>(first)[index]);
  const auto code = static_cast<uint8_t>(first[index]);
  return (code & kFp8Nan) == kFp8Nan ? NAN : fp8_to_float(code);
}

void attend_one_head(const PagedAttentionArgs& args, int slice, int token, int head, KeyRange keys,
                     size_t out_row) {
  const HeadLayout& layout = args.layout;
  const int size = layout.padded_size;
  const Bf16* query =
      args.queries +
      (static_cast<size_t>(args.slices.first_token[slice] + token) * layout.heads + head) * size;
  const auto offset_of = [&](int key) {
    const int page = args.slices.first_page[slice] + key / kPageTokens;
    if (page >= args.slices.first_page[args.slice_count]) emulator::fault("a page lies past the list's end");
    const int kv_head = head / (layout.heads / layout.kv_heads);
    return static_cast<size_t>(args.pages[page]) * args.kv.page_stride +
           (kv_head * kPageTokens + key % kPageTokens) * size;
  };

  std::vector<float> scores;
  float largest = kMaskedScore;
  for (int key = keys.first; key < keys.end; ++key) {
    const size_t first = offset_of(key);
    float score = 0;
    for (int i = 0; i < size; ++i) score += to_float(query[i]) * cached(args.kv, args.kv.keys, first + i);
    if (args.soft_cap != 0) score = args.soft_cap * std::tanh(score / args.soft_cap);
    largest = std::fmax(largest, scores.emplace_back(score));
  }

  std::vector<float> sums(size);
  float total = scores.empty() ? 1 : 0;
  for (int key = keys.first; key < keys.end; ++key) {
    const float weight = to_float(to_bf16(std::exp2(scores[key - keys.first] - largest)));
    const size_t first = offset_of(key);
    for (int i = 0; i < size; ++i) sums[i] += weight * cached(args.kv, args.kv.values, first + i);
    total += weight;
  }
  const size_t out_head = out_row * layout.heads + head;
  for (int i = 0; i < size; ++i) args.out[out_head * size + i] = to_bf16(sums[i] / total);
  if (args.log_sums != nullptr) args.log_sums[out_head] = largest + std::log2(total);
}

void attend_one_block(const PagedAttentionArgs& args, int block) {
  const int index = args.work.slice[block];
  const SequenceSlice& slice = args.slices.slices[index];
  const int length = slice.first_position + slice.token_count;
  const int seen = args.window != 0 ? args.window : length;
  const int group = args.layout.heads / args.layout.kv_heads;
  const int tile_size =
      args.prefill ? prefill_tile_queries(args.layout.padded_size, args.kv.type) : kDecodeTileQueries;
  const int first_pair = args.work.tile[block] * tile_size;

  // Chunks count from the first key that the tile sees.
  const bool split = args.split;
  if (split && slice.token_count != 1) emulator::fault("a split slice has several tokens");
  KeyRange chunk{std::max(0, slice.first_position + first_pair / group + 1 - seen), length};
  if (split) {
    chunk.first += args.work.chunk[block] * *args.slices.chunk_tokens;
    chunk.end = std::min(length, chunk.first + *args.slices.chunk_tokens);
  }

  for (int pair = first_pair; pair < std::min(first_pair + tile_size, slice.token_count * group); ++pair) {
    const int token = pair / group;
    const int end = slice.first_position + token + 1;
    const int out_row = split ? args.slices.first_partial[index] + args.work.chunk[block]
                              : args.slices.first_token[index] + token;
    for (int kv_head = 0; kv_head < args.layout.kv_heads; ++kv_head) {
      attend_one_head(args, index, token, kv_head * group + pair % group,
                      {std::max(chunk.first, end - seen), std::min(chunk.end, end)}, out_row);
    }
  }
}

}  // namespace

void prepare_paged_attention(int, KvType) {}

void paged_attention(const PagedAttentionArgs& args, cudaStream_t stream) {
  const auto attend_all = [args] {
    for (int block = 0; block < args.blocks; ++block) {
      if (args.work.valid[block] != 0) attend_one_block(args, block);
    }
  };
  check(emulator::enqueue(stream, attend_all), "launching attention");
}

}  // namespace troupe::kernels::cuda
