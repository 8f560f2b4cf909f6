#pragma once

#include <span>

#include "kernels/cpu/page_pool.h"
#include "kernels/cpu/simd.h"

namespace troupe::kernels::cpu {

// Chooses or scores one row's token. `logits` has room for whole strips, and is overwritten.
// `input` is the token that the row follows.
SampleResult sample_row(const Simd& simd, const SampleRow& row, std::span<const TokenAdjustment> adjustments,
                        std::span<const MaskWord> masks, TokenId input, float soft_cap, float* logits);

// The scores of a classifier, whose matrix is at the head's site.
std::vector<float> classify(const PackView& pack, int site, std::span<const float> state);

}  // namespace troupe::kernels::cpu
