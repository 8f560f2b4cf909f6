#pragma once

// The inner loops, built once for each instruction set. They know nothing of threads or plans.
//
// Each sum runs in an order that depends only on its length, so no result depends on how work is cut up.

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "kernels/layers.h"
#include "kernels/model_shape.h"
#include "kernels/packing.h"
#include "kernels/step.h"

namespace troupe::kernels::cpu {

// A base matrix is cut into strips of this many outputs, and rows of activations are padded to it.
inline constexpr int kStrip = kTileWidth;
// So many strips, cut into blocks of inputs, stay in a core's cache beside the next ones.
inline constexpr int kPanelStrips = 4;

struct Rows {
  float* data = nullptr;
  size_t stride = 0;
  int count = 0;

  float* operator[](size_t row) const { return data + row * stride; }
  Rows slice(int first, int rows) const { return {(*this)[first], stride, rows}; }
  Rows from_column(size_t column) const { return {data + column, stride, count}; }
};

// The rows that a product reads. An instruction set multiplies either floats or bf16 values.
struct Operands {
  const std::byte* data = nullptr;
  size_t stride_bytes = 0;
  int count = 0;

  Operands slice(int first, int rows) const { return {data + first * stride_bytes, stride_bytes, rows}; }
};

// Weights, keys, values and an adapter's `up` all lie as the matrix instructions read them: a 32-bit word
// holds one column's elements for two consecutive terms of the sum.
constexpr size_t paired_index(size_t term, size_t column, size_t columns) {
  return (term / 2 * columns + column) * 2 + term % 2;
}

// Instruction sets with 4 or 8 lanes have no quick look-up of floats, so they look up a table's values as
// integers.
constexpr bool looks_up_integers(int lanes) { return lanes == 4 || lanes == 8; }
constexpr bool decodes_to_integers(Packing packing, int lanes) {
  return packing.has_zero_points() || (packing.code_bits() == 4 && looks_up_integers(lanes));
}

// A strip of packed weights is a run of groups: kStrip scales, as many zero points if there are any, and then
// the codes of [group][kStrip] weights. This gives the bit, among those codes, at which one begins. The order
// is the one that vectors of `lanes` floats unpack fastest.
constexpr int code_place(Packing packing, int input, int column, int lanes) {
  const int lane = column % lanes;
  if (!decodes_to_integers(packing, lanes)) {
    const int weight = input * kStrip + column;
    const int vector = weight / lanes;
    return packing.codes == Codes::fp8 ? weight * 8 : (vector / 8 * lanes + lane) * 32 + vector % 8 * 4;
  }
  // A vector of integers has two inputs in each lane.
  const int vector = (input / 2 * kStrip + column) / lanes;
  if (packing.has_zero_points()) {
    const int in_half = 16 / packing.code_bits();
    return (vector / in_half * lanes + lane) * 32 + input % 2 * 16 + vector % in_half * packing.code_bits();
  }
  const int byte = vector / 4 * 4 * lanes + lane / 4 * 16 + vector % 2 * 8 + lane % 4 * 2 + input % 2;
  return byte * 8 + vector / 2 % 2 * 4;
}

// Codes that are decoded to integers are multiplied by activations in 16-bit integers. This header comes
// before each group of those.
struct IntegerGroup {
  float unit;  // what 1 stands for
  float sum;   // of the group's values
};
constexpr size_t integer_operand_bytes(size_t width, size_t group) {
  return width * sizeof(int16_t) + width / group * sizeof(IntegerGroup);
}

// out = start + in * weights, for some strips. A strip of bf16 weights lies at paired_index. So do the tiles
// of an adapter's `up` for kStrip outputs, with the ranks as the inputs.
struct Product {
  Operands in;
  int inputs;  // a multiple of kTileRanks, and whole groups of packed weights
  const std::byte* weights;
  int strips;
  size_t strip_bytes;  // from one strip to the next
  Rows start;          // may be empty for zeros, a bias with a stride of 0, or `out`
  Rows out;
  // The weights that come after these, to be fetched into the cache meanwhile. Null if they just go on.
  const std::byte* next;
};

// One KV head of one layer in a page: the keys, then the values.
constexpr size_t kv_block_elements(int head_size) { return size_t{2} * kPageTokens * head_size; }

// Attention runs over spans of keys at fixed positions, whose results are merged in order. Threads can
// then share a long stream without changing its answer.
inline constexpr int kSpanPages = 16;
inline constexpr int kSpanKeys = kSpanPages * kPageTokens;
inline constexpr int kMaxQueries = 48;  // whole groups of 6, 8 or 16 rows

// Query heads, of consecutive tokens, that read the same KV head within one span.
struct SpanQueries {
  // Counted from the first key of blocks[0]. A query with begin >= end sees nothing here.
  struct Seen {
    int begin;
    int end;
  };

  Operands queries;  // already scaled
  std::array<Seen, kMaxQueries> seen;
  std::span<const Bf16* const> blocks;
  int head_size;
  float soft_cap;
};

// What a query has gathered so far is a row: the weighted sum of the values, then these two numbers.
constexpr int largest_score_at(int head_size) { return head_size; }
constexpr int total_weight_at(int head_size) { return head_size + 1; }
constexpr size_t gathered_stride(int head_size) { return head_size + 16; }

// The columns of a recurrent head's matrix don't affect each other. They are kept in blocks of this many, as
// [key_size][columns].
inline constexpr int kStateColumns = 16;

// Consecutive tokens, for those columns. The queries are scaled.
struct DeltaTokens {
  Rows queries;
  Rows keys;
  Rows values;
  const float* decays;
  const float* strengths;
  int key_size;
  Rows out;

  DeltaTokens slice(int first, int count) const {
    return {queries.slice(first, count), keys.slice(first, count),
            values.slice(first, count),  decays + first,
            strengths + first,           key_size,
            out.slice(first, count)};
  }
};

// Widths are multiples of kStrip unless noted.
struct Simd {
  const char* name;
  int lanes;
  size_t operand_bytes;

  // Rows of any width. Floats stay where they are. Rounded rows go to `spare`, which may be `in` itself.
  Operands (*operands)(Rows in, int width, std::byte* spare, size_t spare_stride_bytes);
  void (*multiply)(const Product& product);
  // Leaves out the outputs' factors. `spare` has room for the product's weights as operands.
  void (*multiply_packed)(const Product& product, Packing packing, std::byte* spare);
  // Makes one row of the operands that those codes take. Null if they take the usual ones.
  void (*integer_operands)(const float* in, int width, int group, std::byte* out);
  // out[:, :kTileRanks] = scale * in * the kTileRanks rows in `tiles`, which lie at down_index
  void (*shrink)(Operands in, int inputs, const Bf16* tiles, float scale, Rows out);

  // Writes one token of a KV block. A page's tokens come in order, from one thread at a time.
  void (*store_kv)(const float* key, const float* value, int head_size, int token, Bf16* block);
  // The same for a block in FP8, and a copy of such a block in bf16.
  void (*store_fp8_kv)(const float* key, const float* value, int head_size, int token, uint8_t* block);
  void (*widen_kv)(const uint8_t* block, int head_size, Bf16* out);
  void (*attend_span)(const SpanQueries& span, Rows gathered);
  // Adds one query's row for a later span to its row for the earlier ones.
  void (*merge_spans)(const float* later, int head_size, float* earlier);

  // out = in * factor
  void (*scale)(const float* in, int width, float factor, float* out);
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
  // row *= sigmoid(gates)
  void (*apply_gates)(const float* gates, int width, float* row);
  // As Experts::limit describes.
  void (*activate_clamped)(const float* gate, const float* up, int width, float limit, float sharpness,
                           float* out);
  // sum += in * factor
  void (*add_scaled)(const float* in, int width, float factor, float* sum);
  // out = silu(the sum of each row of `taps` times its row of `inputs`)
  void (*convolve)(const std::array<const float*, kConvolutionTaps>& inputs, const float* taps,
                   size_t tap_stride, int width, float* out);
  void (*delta_rule)(const DeltaTokens& tokens, float* state);
  // If the row holds NaN, the result is any of its values.
  float (*largest)(const float* row, int width);
  // out = exp((in - largest) * factor). Returns their sum, which is NaN if any is.
  float (*exponentiate)(const float* in, int width, float largest, float factor, float* out);
};

// Those that this processor can run, the fastest first.
std::vector<const Simd*> supported_simd();

}  // namespace troupe::kernels::cpu
