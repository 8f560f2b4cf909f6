#pragma once

// The inner loops, built once for each instruction set. They know nothing of threads, plans or pages.
//
// Each sum runs in an order that depends only on its length, so no result depends on how work is cut up.

#include <cstddef>
#include <span>
#include <vector>

#include "kernels/layers.h"
#include "kernels/packing.h"
#include "kernels/step.h"

namespace troupe::kernels::cpu {

// A base matrix is cut into strips of this many outputs, and rows of activations are padded to it.
inline constexpr int kStrip = kTileWidth;

struct Rows {
  float* data = nullptr;
  size_t stride = 0;
  int count = 0;

  float* operator[](size_t row) const { return data + row * stride; }
  Rows slice(int first, int rows) const { return {(*this)[first], stride, rows}; }
  Rows from_column(size_t column) const { return {data + column, stride, count}; }
};

// A strip of packed weights is a run of blocks: kStrip scales, then the codes of [kPackedBlock][kStrip]
// weights. FP8's lie in that order, and NF4's where byte shuffles of `lanes` floats bring them into it.
struct Nibble {
  int byte;
  int shift;
};

constexpr Nibble nf4_place(int weight, int lanes) {
  const int lane = weight % lanes;
  const int vector = weight / lanes;
  return {vector / 8 * 4 * lanes + lane / 4 * 16 + vector % 4 * (lanes < 4 ? lanes : 4) + lane % 4,
          vector / 4 % 2 * 4};
}

// One KV head of one layer in a page: the keys, then the values. In both, the halves of a 32-bit word
// belong to different vectors, so that one load and two bit operations give two vectors of floats.
constexpr size_t kv_block_elements(int head_size) { return size_t{2} * kPageTokens * head_size; }
constexpr size_t key_index(int token, int element) {
  return element * kPageTokens + token % (kPageTokens / 2) * 2 + token / (kPageTokens / 2);
}
constexpr size_t value_index(int token, int element, int head_size) {
  return (kPageTokens + token) * head_size + element % (head_size / 2) * 2 + element / (head_size / 2);
}

inline constexpr int kMaxQueries = 6;

// A few query heads, of consecutive tokens, that read the same KV head.
struct QueryGroup {
  struct Query {
    const float* in;
    float* out;
    int begin;  // it sees the positions [begin, end); neither falls from one query to the next
    int end;
  };

  std::array<Query, kMaxQueries> queries;
  int count;
  int head_size;
  float scale;
  float soft_cap;
  const Bf16* block;  // the KV head in page 0 of the pool
  size_t page_elements;
  const PageId* pages;
  float* scores;  // room for kMaxQueries rows of all the pages seen
};

// Widths are multiples of kStrip unless noted.
struct Simd {
  int64_t target;  // Highway's number for the instruction set
  // A strip is cut into panels of [inputs][lanes][2], which hold outputs i and lanes + i side by side.
  int lanes;

  // Copies rows, with no gaps, into the order in which the three products below read them.
  void (*interleave)(Rows in, int inputs, float* out);
  // out[:, :kStrip] = in * strip + bias, which may be null. Fetches the next strip into the cache meanwhile.
  void (*multiply_strip)(const float* in, int inputs, const Bf16* strip, const float* bias, Rows out);
  // The same with packed weights. Several rows share the strip, widened into `spare`.
  using PackedProduct = void(const float* in, int inputs, const uint8_t* strip, const float* bias, Rows out,
                             float* spare);
  PackedProduct* multiply_nf4;
  PackedProduct* multiply_fp8;
  // out[:, :kTileRanks] = scale * in * the kTileRanks rows in `tiles`, which lie at down_index
  void (*shrink)(Rows in, int inputs, const Bf16* tiles, float scale, Rows out);
  // out[:, :outputs] += in * `tiles`, which lie at up_index
  void (*expand)(Rows in, int rank, const Bf16* tiles, int outputs, Rows out);
  void (*attend)(const QueryGroup& group);
  // Writes one token of a KV block.
  void (*store_kv)(const float* key, const float* value, int head_size, int token, Bf16* block);

  // row = row * gain + shift; either may be null
  void (*scale_and_shift)(float* row, int width, const float* gain, const float* shift);
  // `bias` may be null.
  void (*normalize)(const float* in, int width, NormKind kind, float epsilon, const float* weight,
                    const float* bias, float* out);
  // Rotates elements i and half + i, for any `half`.
  void (*rotate)(float* head, int half, const float* cosines, const float* sines);
  // `up` may be null.
  void (*activate)(Activation function, const float* in, const float* up, int width, float* out);
  void (*soft_cap)(float* row, int width, float cap);
  // If the row holds NaN, the result is any of its values.
  float (*largest)(const float* row, int width);
  // out = exp((in - largest) * factor). Returns their sum, which is NaN if any is.
  float (*exponentiate)(const float* in, int width, float largest, float factor, float* out);
};

// Those that this processor can run, the fastest first.
std::vector<const Simd*> supported_simd();
const char* name_of(const Simd& simd);

}  // namespace troupe::kernels::cpu
