#pragma once
// What a request's grammar, min_tokens, allowed tokens and banned phrases leave to choose from.

#include <span>

#include "runtime/request/request.h"

namespace troupe {

// Whether they may rule out a token at this position.
bool rules_apply_at(const EngineRequest& request, int position);

// Sets the bits of the tokens that may follow the request's and then `drafted`. Its guide must be ready, and
// have drafted those. Throws an Error if the guide has failed, or no token is left.
void apply_rules(const EngineRequest& request, std::span<const TokenId> drafted, int vocab,
                 std::span<kernels::MaskWord> mask);

}  // namespace troupe
