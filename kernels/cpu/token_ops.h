#pragma once

// Operations on one token's row.

#include "kernels/cpu/operands.h"

namespace troupe::kernels::cpu {

// Entry `id` of the table, with the changes of `pack`, which may be null.
void look_up(const Simd& simd, const Embedding& embedding, const PackView* pack, int id,
             std::span<float> row);

void apply_norm(const Simd& simd, const Norm& norm, const PackView* pack, const float* in, int width,
                float* out);

// An RMS norm on the columns from `first` on of a wider row, whose mean square is known.
void apply_part_of_norm(const Simd& simd, const Norm& norm, const PackView* pack, float mean_square,
                        int first, std::span<float> part);

// Calls body(i) for each of the step's tokens. `work` is one call's, as for ThreadPool::run.
template <class Body>
void for_each_token(const Step& step, size_t work, const Body& body) {
  const size_t tokens = step.tokens.size();
  const size_t each = tokens >= 8 * kPageTokens ? kPageTokens : 1;
  step.threads.run(divide_up(tokens, each), tokens * work, [&](size_t task) {
    for (size_t i = task * each; i < tokens && i < (task + 1) * each; ++i) body(i);
  });
}

}  // namespace troupe::kernels::cpu
