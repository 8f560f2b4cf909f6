#pragma once

// What kernels are told of a step. Whatever changes between steps lies behind a pointer, so that a
// recorded graph serves any mix of adapters, ranks and lengths.

#include <cstddef>
#include <cstdint>

#include "kernels/layers.h"
#include "kernels/model_shape.h"
#include "kernels/packing.h"
#include "kernels/step.h"

namespace troupe::kernels::cuda {

inline constexpr int kWarpLanes = 32;
inline constexpr int kMaxParts = 3;
inline constexpr int kNone = -1;

inline constexpr int kLoraTileRows = 32;
inline constexpr int kShrinkRanks = 16;     // that one block computes
inline constexpr int kShrinkInputs = 1024;  // that one block sums over
inline constexpr int kMostGatedRank = 256;  // that expand_and_activate can hold in shared memory

constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }
constexpr int round_up(int count, int size) { return ceil_div(count, size) * size; }

// FlashInfer is built for four head sizes. Others are padded with zeros, in the pool too.
constexpr int padded_head_size(int size) {
  return size <= 64 ? 64 : size <= 128 ? 128 : size <= 256 ? 256 : 512;
}
// How many (token, query head) pairs a block of attention takes.
inline constexpr int kDecodeTileQueries = 16;
constexpr int prefill_tile_queries(int padded_size, KvType type) {
  // FlashInfer's own layout for 32 of the largest heads in FP8 needs more shared memory than some GPUs have.
  if (padded_size == 512) return type == KvType::fp8 ? kDecodeTileQueries : 32;
  return padded_size == 256 ? 64 : 128;
}

// The defaults are those of a row that only pads the batch.
struct TokenInfo {
  TokenId token = 0;
  int position = 0;
  PageId kv_page = kNone;
  int pack = kNone;  // where its adapter's pages begin in StepView::pages
  int slice = 0;
  bool in_lora_tile = false;
  bool long_rope = false;
};

struct SampleInfo {
  SampleRow row;  // a vocabulary of 0 pads the batch
  int pack = kNone;
};

struct Choosing {
  TokenLogprob chosen;
  int rank;
};

struct PooledInfo {
  PooledRow row;
  int pack = kNone;
  int first_value = 0;
};

// What any of the step's adapters does at a site. A clear flag saves reading their directories.
enum SiteFlag : uint8_t { kLowRank = 1, kGainOrShift = 2, kReplacedRows = 4 };

struct StepView {
  TokenInfo* tokens;
  const PageId* pages;
  const uint8_t* site_flags;
  std::byte* pool;
  uint32_t page_tiles;
};

// Where a matrix of a pack lies in the pool. Most lie within two pages, and so need no page table.
struct alignas(16) MatrixPlace {
  uint32_t offset;       // in tiles, from the start of its first page
  uint32_t first_page;   // the pool's tile at which that page begins
  uint32_t second_page;  // the same for the next page
  int pages;             // where its pages begin in StepView::pages
};

// One adapter's update at one site, which the host works out once a step from its SiteChange.
struct alignas(16) LowRank {
  MatrixPlace down;
  MatrixPlace up;
  int rank;
  float scale;
  int outputs;
};

// The updates of a site lie side by side, one for each adapter that has tiles.
struct LowRankTable {
  const LowRank* updates;
  const int* first_of_site;  // kNone if no adapter has an update there
};

// Up to kLoraTileRows consecutive rows that use one adapter. Not to be confused with a pack's tiles.
struct alignas(16) LoraTile {
  int first_row;
  int rows;
  int pack;
  int adapter;     // its place among a site's updates
  int max_rank;    // over the adapter's sites
  int scratch;     // where its partial sums begin: fp32 [part][split][row][max_rank]
  int first_rank;  // the shrink has a tile for each kShrinkRanks
  int list_size;   // 0 in a tile that only pads its list
};

struct TileList {
  const LoraTile* tiles;
  int expected;  // sizes the grid, and so many are safe to read; the list may be shorter or longer
};

struct Parts {
  LinearPart of[kMaxParts];
  int count;
};

// Activations that may still lack their bias, their low-rank update and their adapters' gain and shift.
struct RowSource {
  const Bf16* rows;
  int width;
  const float* bias;  // may be null
  const Bf16* delta;  // may be null
  Parts parts;        // none if no adapter has anything to add
};

struct NormView {
  const float* weight;  // null: no norm
  const float* bias;
  float epsilon;
  int site;
  bool centred;
};

// Packed weights lie in tiles of 16 outputs by one block of inputs; those of the same outputs, a stripe, are
// consecutive. Lane 4g + t has inputs 16t to 16t + 15 of outputs g and g + 8, its two halves.
struct PackedView {
  Packing packing;
  int group_bits;  // the logarithm of the packing's group
  int inputs;
  const std::byte* tiles;
  const std::byte* scales;  // these two lie at packed_scale_index
  const std::byte* zero_points;
  const float* factors;
};

inline constexpr int kPackedRows = 16;
inline constexpr int kLaneInputs = 16;
constexpr size_t packed_tile_bytes(int bits) { return kPackedRows * kPackedBlock * bits / 8; }
constexpr size_t packed_codes_at(int bits, int lane, int half) {
  return lane * 16 + half * (bits == 4 ? 8 : kWarpLanes * 16);
}
// Which of its word's codes an input has. Where one mask takes a pair from a word, they lie 16 bits apart.
constexpr int place_in_word(Codes codes, int input) {
  const int in_word = 32 / Packing{codes}.code_bits();
  const bool looked_up = codes == Codes::nf4 || codes == Codes::fp4 || codes == Codes::int8;
  return looked_up ? input % in_word : input % in_word / 2 + input % 2 * in_word / 2;
}
// `group` counts on from one stripe to the next. Outputs g and g + 8 are neighbours.
constexpr size_t packed_scale_index(size_t group, int output) {
  return group * kPackedRows + output % 8 * 2 + output / 8;
}

// The rows and outputs of one block's tile, in a packed product with many rows.
inline constexpr int kWideRows = 64;
inline constexpr int kWideOutputs = 256;
// A product with fewer tiles than this splits its inputs too, to fill the GPU with up to this many blocks.
inline constexpr int kMostSplitTiles = 256;
inline constexpr size_t kPartialSums = size_t{kMostSplitTiles} * kWideRows * kWideOutputs;

// One layer's keys and values. A page is [layer of its group][key, value][head][token][padded head size].
struct KvView {
  KvType type;
  std::byte* keys;  // in page 0
  std::byte* values;
  uint32_t page_stride;  // in elements
};

struct HeadLayout {
  int heads;
  int kv_heads;
  int size;
  int padded_size;
};

// One of the experts that a row chose.
struct alignas(8) Choice {
  int expert;  // kNone in a row that pads the batch
  float weight;
};

// For each block of attention: a slice, a tile of its queries and a chunk of its keys.
struct AttentionWork {
  int* slice;
  int* tile;
  int* chunk;
  uint8_t* valid;
};

// Arrays over slices. first_page and first_partial have one more entry, their end.
struct SliceArrays {
  const SequenceSlice* slices;
  int* first_token;
  int* first_page;
  int* first_partial;
  int* chunk_tokens;  // one number
};

}  // namespace troupe::kernels::cuda
