#pragma once

// One step's work and its result, as plain data. Making a plan touches no device.

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/pack_layout.h"

namespace troupe::kernels {

using TokenId = int32_t;
using PageId = int32_t;

inline constexpr int kPageTokens = 16;
inline constexpr int kMaxTopLogprobs = 100;
inline constexpr int kNoSegment = -1;
inline constexpr int kNoMask = -1;

// A mask has a bit for each token of its row's vocabulary, the lowest first. A set one allows the token.
using MaskWord = uint32_t;
constexpr int mask_words(int vocab) { return (vocab + 31) / 32; }

// A step is launched before the one before it is read, so an input may still be on the device.
// A negative token stands for the one chosen by that row of the previous step's `samples`.
constexpr TokenId pending_token(int sample_row) { return -1 - sample_row; }
constexpr int pending_row(TokenId token) { return -1 - token; }

// Consecutive tokens of one request. Their KV is written, and they attend to all before them.
struct SequenceSlice {
  int first_token = 0;  // in StepPlan::tokens
  int token_count = 0;
  int first_position = 0;
  int first_page = 0;  // in StepPlan::pages; they cover the positions up to its last token
  int page_count = 0;
  bool long_rope = false;
  int skipped_pages = 0;  // at the start, which have left the window and are not listed
  // In StepPlan::pages: where a recurrent state is read, unless this is position 0, and where it is written.
  int first_source_page = 0;
  int first_state_page = 0;
  // So many of the last tokens are a draft, and may be taken back. They leave a recurrent state as it is, and
  // each of the slice's tokens is computed as a decoded one would be.
  int draft_count = 0;

  constexpr int certain_count() const { return token_count - draft_count; }
};

// Consecutive tokens, of one or more whole slices, that use one adapter.
struct AdapterSegment {
  int first_token = 0;
  int token_count = 0;
  int first_page = 0;  // in StepPlan::pages; they hold the pack
  int page_count = 0;
  const PackDirectory* directory = nullptr;  // valid until the step has been submitted, with its masks
};

// What a request's history and its logit_bias say of one token.
struct TokenAdjustment {
  TokenId token = 0;
  int32_t seen = 0;       // 1 if it is in the prompt or the output
  int32_t generated = 0;  // times in the output
  float bias = 0;
};

// Applied in this order: the mask, bias, repetition, frequency and presence, temperature, top-k, top-p,
// min-p. Each filter sees the distribution that the one before left, and keeps ties with its last token.
struct Sampling {
  float temperature = 1;  // 0: the most likely token, the lowest id among equals
  int32_t top_k = 0;      // 0: all
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;  // divides a seen token's positive logit, multiplies a negative one
  float frequency_penalty = 0;   // times `generated`
  float presence_penalty = 0;    // if `generated` > 0
  uint64_t seed = 0;
};

// A token whose logits are wanted, to choose the next token or to score a known one.
struct SampleRow {
  int token = 0;  // in StepPlan::tokens
  int segment = kNoSegment;
  int vocab = 0;        // only ids below this exist for the row
  int position = 0;     // of the token to be chosen
  TokenId forced = -1;  // if not negative, the token to score in place of choosing
  int top_logprobs = 0;
  Sampling sampling;
  int first_adjustment = 0;  // in StepPlan::adjustments; a token appears once
  int adjustment_count = 0;
  // The row's input was pending when the adjustments were listed: count it as generated once more.
  bool count_input = false;
  int first_mask_word = kNoMask;  // in what Backend::apply_masks brings
  // Log-probabilities are of the distribution that the token is drawn from. At temperature 0 they follow
  // the mask and the adjustments alone.
  bool processed = false;
};

// A token whose last, normed hidden state is wanted: as it is, or through its adapter's score matrix.
struct PooledRow {
  int token = 0;  // in StepPlan::tokens
  int segment = kNoSegment;
  int labels = 0;  // of that matrix; 0: the state itself
};

// Slices, segments and samples are each in the order of their tokens. Tokens in no segment use the base.
struct StepPlan {
  std::vector<TokenId> tokens;
  std::vector<SequenceSlice> slices;
  std::vector<AdapterSegment> segments;
  std::vector<PageId> pages;
  std::vector<SampleRow> samples;  // may be empty
  std::vector<TokenAdjustment> adjustments;
  // The slices once more for each cache group after the first, with that group's pages.
  std::vector<SequenceSlice> later_slices;
  std::vector<PooledRow> pooled;  // they count as samples in a step's limits

  int cache_groups() const {
    return slices.empty() ? 1 : 1 + static_cast<int>(later_slices.size() / slices.size());
  }
  std::span<const SequenceSlice> slices_in(int group) const {
    return group == 0 ? std::span(slices)
                      : std::span(later_slices).subspan((group - 1) * slices.size(), slices.size());
  }
  // `page` counts from the sequence's start.
  PageId page_of(const SequenceSlice& slice, int page) const {
    return pages[slice.first_page + page - slice.skipped_pages];
  }

  bool awaits_masks() const {
    for (const SampleRow& row : samples) {
      if (row.first_mask_word != kNoMask) return true;
    }
    return false;
  }
};

struct TokenLogprob {
  TokenId token = 0;
  float logprob = 0;
};

// Unless the row is `processed`, log-probabilities are the model's own. If a row's logits hold NaN or
// +infinity, chosen.logprob is not finite, chosen.token is still below `vocab`, and no other row suffers.
struct SampleResult {
  TokenLogprob chosen;
  std::vector<TokenLogprob> top;  // `top_logprobs` of them, most likely first
  int rank = 0;                   // of a forced token: one more than the tokens that are likelier
  std::vector<float> values;      // a pooled row's state or scores; it has nothing else
};

}  // namespace troupe::kernels
